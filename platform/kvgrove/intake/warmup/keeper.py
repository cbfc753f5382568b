"""Keeps this server's workers in step with the scripts, whichever gateway changed them."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from kvgrove.cluster.replica import Replica
from kvgrove.errors import StartError
from kvgrove.intake.gateway import Gateway
from kvgrove.intake.refusal import Cause, Refusal, shown
from kvgrove.intake.standing import Standing
from kvgrove.intake.warmup.placement import Placement, Progress, naming
from kvgrove.intake.warmup.prefix import ReadChat
from kvgrove.intake.warmup.runner import Run, Runner
from kvgrove.intake.warmup.script import WarmupScript, as_json
from kvgrove.intake.warmup.sources import Draft, Sources
from kvgrove.intake.warmup.state import PromptState, ScriptState
from kvgrove_tenants.callers import Admin
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.warmups import ScriptKey, WarmupStore

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# Tenants' own scripts hold up a start for no longer. The rest then run beside the traffic.
_TENANTS_START_SECONDS = 60
_OPEN_CHANGES = 8  # of one owner


class Warmups:
    """One owner's scripts change one at a time."""

    def __init__(
        self, gateway: Gateway, read_chat: ReadChat, files: Sequence[WarmupScript]
    ) -> None:
        """Raises StartError for a file's message or tool that no request could have."""
        self._directory = gateway.authenticator.directory
        self._runner = Runner(gateway, read_chat)
        self._store = WarmupStore(gateway.store.log, gateway.store.vault)
        self._sources = Sources(self._store, self._directory, files)
        self._placed: dict[ScriptKey, Placement] = {}
        self._outdated: dict[ScriptKey, None] = {}  # in the order in which they will run
        self._seen: tuple[str, int] | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: dict[asyncio.Task[object], str | None] = {}  # each with the owner that asked
        for script in files:
            for index, prompt in enumerate(script.prompts):
                try:
                    with naming(PromptState(index=index, tenant=None)):
                        self._runner.check(prompt)
                except Refusal as refusal:
                    raise StartError(_line(script.name, refusal.message)) from None

    async def start(self, say: Callable[[str], object]) -> None:
        """Warm the first workers. Raises StartError if a `--warmup` file fails."""

        def report(name: str, prompt: PromptState) -> None:
            if prompt.state == "warm":
                say(_line(name, prompt.summary()))

        await self._look()
        for key in [key for key in self._outdated if not key.owner_id]:
            await self._update(key, partial(report, key.name))
            state = self._placed[key].state if key in self._placed else None
            if state and state.source == "file" and state.state == "failed":
                failed = next(each for each in state.prompts if each.state == "failed")
                raise StartError(_line(key.name, failed.summary()))
            if state and state.source == "stored" and key in self._sources.files:
                say(_line(key.name, "is stored as well. The file counts once that is deleted."))
        caught_up = asyncio.Event()
        self._tasks[asyncio.create_task(self._follow(caught_up))] = None
        with suppress(TimeoutError):
            await asyncio.wait_for(caught_up.wait(), _TENANTS_START_SECONDS)

    async def repeat(self, replica: Replica, tenant_id: str | None) -> None:
        """Give a replica what is warm on the others, all of it or one tenant's, as overhead."""
        await self._repeat(replica, tenant_id, of_operator=True)
        rest = asyncio.create_task(self._repeat(replica, tenant_id, of_operator=False))
        self._tasks[rest] = None
        rest.add_done_callback(self._forget)
        await asyncio.wait([rest], timeout=_TENANTS_START_SECONDS)

    async def _repeat(self, replica: Replica, tenant_id: str | None, of_operator: bool) -> None:
        client = replica.client
        seen: dict[int, Run] = {}  # by identity, which holding them keeps unique
        while runs := [
            (key, run)
            for key, placed in self._placed.items()
            if of_operator != bool(key.owner_id)
            for run in placed.warm
            if id(run) not in seen and tenant_id in (None, run.caller.tenant_id)
        ]:
            for key, run in runs:
                seen[id(run)] = run
                if replica.connected is not client:
                    return
                if not self._runner.is_home(run, replica):
                    continue
                try:
                    await self._runner.copy(run, replica)
                except Refusal as refusal:
                    if refusal.cause is not Cause.CANCELLED:  # as for a deleted tenant
                        line = _line(key.name, f"on {replica.name}: {refusal.message}")
                        logger.warning("%s", line)
                placed = self._placed.get(key)
                if run.state.pin and (placed is None or run.pin not in placed.pinned):
                    await self._runner.unpin(run.pin)  # its script has changed meanwhile

    async def close(self) -> None:
        tasks, self._tasks = list(self._tasks), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def states(self, owner_id: str) -> list[ScriptState]:
        keys = sorted(key for key in self._placed if key.owner_id == owner_id)
        return [self._placed[key].state for key in keys]

    def state(self, key: ScriptKey) -> ScriptState:
        if key not in self._placed:
            raise _not_found(key)
        return self._placed[key].state

    def put(
        self, script: WarmupScript, sender: Admin | Standing, progress: Progress
    ) -> asyncio.Task[ScriptState]:
        """Run it and then store it. If that fails, the script of this name stays as it was.

        The task goes on whether or not anybody waits for it.
        """
        owner_id = "" if isinstance(sender, Admin) else sender.require().tenant_id
        if sum(each == owner_id for each in self._tasks.values()) >= _OPEN_CHANGES:
            problem = f"{_OPEN_CHANGES} of your warmup scripts are still to run. Try again shortly."
            raise Refusal(Cause.QUEUE_FULL, problem)
        key = ScriptKey(owner_id, script.name)
        task = asyncio.create_task(self._put(key, script, sender, progress))
        self._tasks[task] = owner_id
        task.add_done_callback(self._forget)
        return task

    async def delete(self, key: ScriptKey, admin: Admin | None) -> None:
        """Its pins end, and its pages stay cached like any others."""
        async with self._turn(key):
            if not await self._store.delete(key, admin):
                if key not in self._sources.files:
                    raise _not_found(key)
                raise Refusal(
                    Cause.CONFLICT,
                    f"The script {key.name!r} comes from --warmup. Start without the flag instead.",
                )
            await self._bring_up_to_date(key, lambda _: None)

    async def _put(
        self, key: ScriptKey, script: WarmupScript, sender: Admin | Standing, progress: Progress
    ) -> ScriptState:
        admin, payer = (sender, None) if isinstance(sender, Admin) else (None, sender)
        async with self._turn(key):
            await self._store.check_room(key)
            draft, parts = self._sources.addressed(key, script)
            data = await asyncio.to_thread(lambda: {to: as_json(parts[to]) for to in parts})
            old = self._placed.get(key) or self._empty(key)
            was_placed, new = key in self._placed, self._place(key, draft)
            try:
                await new.replace(old, draft.tasks, payer, progress)
                new.version = await self._store.put(key, data, admin)
            except Exception:
                self._placed[key] = old
                if not was_placed:
                    del self._placed[key]
                await new.give_back(old)
                raise
            new.state.created_at = int(time.time())
            return new.state

    async def _follow(self, caught_up: asyncio.Event) -> None:
        # The test is for a cancellation that a database driver turned into an error.
        while asyncio.current_task() in self._tasks:
            try:
                await self._look()
                for key in list(self._outdated):
                    if not self._turn(key).locked():
                        await self._update(key, lambda _: None)
            except (StoreError, Refusal):
                pass  # the database or the worker is down, which others report
            except Exception:
                logger.exception("Could not follow the warmup scripts.")
            caught_up.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def _look(self) -> None:
        """One query, unless a script or a tenant has changed."""
        now = await self._store.mark(), self._directory.revision
        if now == self._seen:
            return
        versions = await self._sources.versions()
        for key in [*(self._placed.keys() - versions.keys()), *versions]:
            placed = self._placed.setdefault(key, self._empty(key))
            if not self._is_current(placed, versions.get(key)):
                self._outdated[key] = None
        self._seen = now

    async def _update(self, key: ScriptKey, progress: Progress) -> None:
        async with self._turn(key):
            # A fault of the server's own is logged once, and not met again twice a second.
            del self._outdated[key]
            try:
                await self._bring_up_to_date(key, progress)
            except StoreError:
                self._outdated[key] = None
                raise

    async def _bring_up_to_date(self, key: ScriptKey, progress: Progress) -> None:
        draft = await self._sources.load(key)
        old = self._placed.get(key) or self._empty(key)
        if draft is None:
            self._placed.pop(key, None)
            await old.keep_pins(())
        elif not self._is_current(old, draft.version):
            new = self._place(key, draft)
            new.pinned = old.pinned
            await new.rerun(draft.tasks, progress)
            for prompt in new.state.prompts:
                if prompt.error is not None:
                    logger.warning("%s", _line(key.name, prompt.summary()))

    def _place(self, key: ScriptKey, draft: Draft) -> Placement:
        modes = {task.tenant_id: self._mode(task.tenant_id) for task in draft.tasks}
        draft.state.state = "running"
        placed = self._placed[key] = Placement(self._runner, key, draft.state, draft.version, modes)
        return placed

    def _empty(self, key: ScriptKey) -> Placement:
        return Placement(self._runner, key, ScriptState(name=key.name))

    def _is_current(self, placed: Placement, version: str | None) -> bool:
        modes = placed.modes.items()
        return placed.version == version and all(self._mode(each) == mode for each, mode in modes)

    def _mode(self, tenant_id: str) -> object:
        """The tenant's settings that decide which entry its requests look for."""
        terms = self._directory.tenant_terms(tenant_id)
        return None if terms is None else (terms.canonical_tools, terms.tool_response_reuse)

    def _turn(self, key: ScriptKey) -> asyncio.Lock:
        return self._turns.setdefault(key.owner_id, asyncio.Lock())

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._tasks.pop(task, None)
        if not task.cancelled():
            task.exception()  # its sender may have left, and asyncio would then log a refusal


def _line(name: str, text: str) -> str:
    return f"Warmup {name!r} {text}"


def _not_found(key: ScriptKey) -> Refusal:
    return Refusal(Cause.NOT_FOUND, f"There is no warmup script named {shown(key.name)}.")
