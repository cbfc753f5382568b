"""Real engines on the event loop behind the fleet's seam, under a gateway with no socket."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial

import httpx
import msgspec

from kvgrove.cluster.dispatch import Route
from kvgrove.errors import StartError
from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.state import ServerState
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import Caching, Command, EngineSettings, Pulse, Ready, Submit
from kvgrove.server.wiring import reserves_for
from kvgrove.settings import Settings
from kvgrove.worker.core import WorkerCore
from kvgrove.worker.loading import load_engine
from kvgrove.worker.transfers import open_transfers
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.store import TenantStore
from tests.cluster.fleets import start_fleet
from tests.gateway.wiring import begin_serving, peers_of, wired
from tests.serving import PATIENCE_SECONDS

POISON = 299  # a prompt that begins with it kills its worker
POOL_TOKENS = 1024
A, B = list(range(10, 110)), list(range(110, 210))


def chat(system, text="Hello"):
    return [{"role": "system", "content": f"{system}. " * 12}, {"role": "user", "content": text}]


def script(system, **fields):
    """A warmup for `chat(system)`."""
    return {"name": "script", "prompts": [{"system": chat(system)[0]["content"], **fields}]}


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (value := condition()):
            await asyncio.sleep(0.002)
    return value


class Worker:
    """A Link. It takes commands, and steps while `steps_left` is not 0."""

    def __init__(self, engine, core=None, steps_left=-1):
        self.engine, self.pings = engine, 0
        self.submits, self.steps_left, self.silent = [], steps_left, False
        self.core, self._frames = core or WorkerCore(self.engine), asyncio.Queue()
        self._settings = None
        self._stepping = asyncio.create_task(self._step())

    def send(self, body):
        if self._stepping.cancelling() or self.silent:
            return
        if self._settings is None:
            self._settings = msgspec.msgpack.decode(body, type=EngineSettings)
            self.emit([Ready(self.engine.info)])
            return
        commands = msgspec.msgpack.decode(body, type=list[Command])
        self.pings += not commands
        self.submits += [each for each in commands if isinstance(each, Submit)]
        if any(each.prompt[0] == POISON for each in self.submits):
            self.kill()
        else:
            self.emit(self.core.handle(commands) if commands else [Pulse()])

    async def receive(self):
        return await self._frames.get()

    def reaching(self, source, files):
        return nullcontext(files)

    def kill(self):
        self._stepping.cancel()
        self._frames.put_nowait([])

    close = kill

    async def cause_of_death(self):
        return "was killed"

    def emit(self, events):
        if events:
            self._frames.put_nowait([msgspec.msgpack.encode(events)])

    async def _step(self):
        while True:
            await until(lambda: self.engine.has_work and self.steps_left)
            self.steps_left -= 1
            self.emit(self.core.step())
            await asyncio.sleep(0)


class Launcher:
    def __init__(self, steps_left=-1):
        self.steps_left = steps_left  # of each new worker
        self._cores = {}  # by engine
        self.workers = {}  # the latest, by name
        self.broken = False
        self.no_room = ""
        self.attach_to = None  # an engine that runs already

    async def open(self, settings, dedicated):
        if self.broken:
            raise StartError("The model is gone.")
        engine = self.attach_to or load_engine(settings)
        loop = asyncio.get_running_loop()

        def announce(event):
            loop.call_soon_threadsafe(worker.emit, [event])

        new_core = WorkerCore(engine, open_transfers(settings, engine, announce))
        core = self._cores.setdefault(engine, new_core)
        self.workers[settings.replica] = worker = Worker(engine, core, self.steps_left)
        return worker, settings

    def release(self, name):
        self.workers.pop(name, None)

    async def unused(self, known):
        return []

    def obstacle(self, info, dedicated, added):
        return self.no_room


class Site:
    """A gateway, with a client that is its admin unless it is given a tenant."""

    def __init__(self, wiring, authenticator, peers, launcher, http):
        self.gateway, self.store, self.warmups = wiring.gateway, wiring.store, wiring.warmups
        self.authenticator, self.peers = authenticator, peers
        self.launcher, self.http = launcher, http
        self.fleet, self.workers = self.gateway.state.fleet, launcher.workers

    async def call(self, method, path, body=None, tenant=None, status=None, headers=None):
        key = tenant["api_key"] if tenant else "admin"
        headers = {"Authorization": f"Bearer {key}", **(headers or {})}
        reply = await self.http.request(method, path, json=body, headers=headers)
        assert reply.status_code == status if status else reply.is_success, reply.text
        return reply

    async def get(self, path, tenant=None):
        return (await self.call("GET", path, tenant=tenant)).json()

    async def tenant(self, name, **fields):
        return (await self.call("POST", "/admin/tenants", {"name": name, **fields})).json()

    async def replicas(self):
        return {each["name"]: each for each in (await self.get("/admin/replicas"))["data"]}

    async def complete(self, tenant, prompt, session="", status=None, **fields):
        """The request's record, with its `reply`, or the last event of its stream."""
        body = {"model": "tiny", "temperature": 0, "ignore_eos": True, "max_tokens": 2, **fields}
        is_chat = isinstance(prompt[0], dict)
        path, field = ("chat/completions", "messages") if is_chat else ("completions", "prompt")
        headers = {"x-session-id": session} if session else {}
        reply = await self.call(
            "POST", f"/v1/{path}", body | {field: prompt}, tenant, status, headers
        )
        record = await self.get(f"/v1/requests/{reply.headers['x-request-id']}", tenant)
        events = re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)
        return record | {"reply": json.loads(events[-1] if events else reply.text)}

    def start(self, *args, **fields):
        return asyncio.create_task(self.complete(*args, **fields))

    async def order(self, name, order, status=200):
        return (await self.call("POST", f"/admin/replicas/{name}/{order}", status=status)).json()

    async def restarted(self, name):
        (replica,) = (each for each in self.fleet.replicas if each.name == name)
        await until(lambda: replica.restarts and replica.serving)

    async def billed(self, name):
        """A tenant's usage rows."""
        await self.gateway.metering.ledger.flush()
        rows = (await self.get("/admin/usage/requests"))["data"]
        return [row for row in rows if row["tenant_name"] == name]

    def first_page(self, tenant, prompt):
        self.fleet.plan_route(route := Route(), tenant["id"], Caching(), prompt)
        return route.chains[0][0]


def sited(**options):
    """Runs an asynchronous test with a `Site`."""

    def decorate(test):
        def run(tiny_model, tmp_path):
            async def scenario():
                async with (
                    asyncio.timeout(PATIENCE_SECONDS),
                    site(tiny_model, tmp_path, **options) as s,
                ):
                    await test(s)

            asyncio.run(scenario())

        return run

    return decorate


@asynccontextmanager
async def site(
    model,
    folder,
    replicas=2,
    policy="cache_aware",
    hang_seconds=3600,
    launcher=None,
    engine=None,
    **settings,
):
    """`engine` has settings for the workers, and the other keywords are the gateway's."""
    async with AsyncExitStack() as stack:
        database = await Database.open(f"sqlite:///{folder}/kvgrove.db")
        stack.push_async_callback(database.close)
        settings.setdefault("max_session_wait_seconds", 0)  # routes must not depend on real pauses
        settings, state = Settings(served_model_name=("tiny",), **settings), ServerState()
        store = TenantStore(database, Vault(bytes(32)), reserves=reserves_for(settings, state))
        authenticator = Authenticator(store, "admin")
        await authenticator.start()
        stack.push_async_callback(authenticator.close)
        launcher = launcher or Launcher()
        # The engines share this process, whose threads are not theirs to divide.
        stack.callback(_restore_threads())
        sizes = {"replicas": replicas, "kv_cache_tokens": POOL_TOKENS, "hang_seconds": hang_seconds}
        sizes["max_session_wait_seconds"] = settings.max_session_wait_seconds
        sizes |= engine or {}
        fleet = await start_fleet(model, launcher, policy, device="cpu", dtype="float32", **sizes)
        stack.push_async_callback(fleet.close)
        peers = peers_of(store)
        wiring = wired(store, authenticator, settings, state=state, peers=peers)
        stack.push_async_callback(wiring.warmups.close)
        await begin_serving(wiring, fleet, Renderer(model))
        await wiring.warmups.start(print)
        transport = httpx.ASGITransport(wiring.app)
        http = httpx.AsyncClient(transport=transport, base_url="http://gateway")
        yield Site(wiring, authenticator, peers, launcher, await stack.enter_async_context(http))


def _restore_threads():
    import torch

    return partial(torch.set_num_threads, torch.get_num_threads())
