"""Purge generations, with a worker that a real actor keeps while gateways come and go. No Ray."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from unittest.mock import patch

import msgspec
import pytest

from kvgrove.cluster import supervisor
from kvgrove.cluster.ray import host
from kvgrove.protocol import Flush
from kvgrove.worker.loading import load_engine
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.cache import purges as cache_purges
from kvgrove_tenants.errors import StoreError
from tests.cluster.in_process import A, B, Launcher, Worker, chat, script, site, sited, until
from tests.serving import PATIENCE_SECONDS


class ActorLink:
    """A link that calls the actor directly. Once it is cut, nothing gets through."""

    def __init__(self, actor, link_id):
        self._actor, self._id = actor, link_id
        self._outbox, self._inbox = asyncio.Queue(), asyncio.Queue()
        self._tasks = [asyncio.create_task(self._push()), asyncio.create_task(self._pull())]

    def send(self, body):
        self._outbox.put_nowait(body)

    async def receive(self):
        return await self._inbox.get()

    def close(self):
        for task in self._tasks:
            task.cancel()
        self._inbox.put_nowait([])

    kill = close

    async def cause_of_death(self):
        await self._actor.detach(self._id)
        return "lost touch"

    async def _push(self):
        await self._outbox.get()  # the settings, which the actor has had
        while True:
            await self._actor.push(self._id, [await self._outbox.get()])

    async def _pull(self):
        while not isinstance(frames := await self._actor.pull(self._id), str):
            if frames:
                self._inbox.put_nowait(frames)
        self._inbox.put_nowait([])


class Cluster(Launcher):
    def __init__(self, **tiers):
        super().__init__()
        self.actors, self._links, self._tiers = {}, [], tiers

    async def start_worker(self, settings):
        settings = msgspec.structs.replace(settings, **self._tiers)
        worker = self.workers[settings.replica] = Worker(load_engine(settings))
        worker.send(msgspec.msgpack.encode(settings))
        return worker

    async def open(self, settings, dedicated):
        await until(lambda: not self.broken)
        actor = self.actors.setdefault(settings.replica, host.Host())
        link_id = await actor.attach(host.WorkerSpec(settings, {}, host.version("kvgrove")))
        self._links.append(ActorLink(actor, link_id))
        return self._links[-1], settings

    def release(self, name):
        del self.actors[name]
        self.workers.pop(name).kill()

    async def unused(self, known):
        others = [(name, actor) for name, actor in self.actors.items() if name not in known]
        return [name for name, actor in others if not await actor.gateways()]

    async def lose_touch(self):
        self.broken = True
        for link in self._links:
            link.close()
            await link.cause_of_death()

    def tenants(self):
        return self.workers["shared-0"].engine.stats(0).tenants


@pytest.fixture
def on_a_cluster(tiny_model, tmp_path, monkeypatch):
    """Runs a scenario with a cluster, and a function that starts a gateway on it."""

    def run(scenario, **tiers):
        cluster = Cluster(**tiers)
        monkeypatch.setattr(host, "start_worker", cluster.start_worker)

        @asynccontextmanager
        async def gateway():
            cluster.broken = False
            async with site(tiny_model, tmp_path, replicas=1, launcher=cluster) as s:
                yield s

        asyncio.run(asyncio.wait_for(scenario(cluster, gateway), PATIENCE_SECONDS))

    return run


async def cached(s, tenant, prompt, session=""):
    return (await s.complete(tenant, prompt, session))["cache"]["cached_tokens"]


@pytest.mark.parametrize("tier", ["pool", "host", "disk"])
def test_a_worker_that_missed_purges_follows_them_under_the_next_gateway(
    on_a_cluster, tmp_path, tier
):
    async def scenario(cluster, gateway):
        async with gateway() as s:
            purged, closing, deleted, kept = [await s.tenant(name) for name in "abcd"]
            for tenant in (purged, closing, deleted, kept):
                await s.complete(tenant, A, "talk")
            await s.complete(closing, B, "other talk")
            if tier != "pool":
                await s.complete(kept, [5] * 1020, cache_store=False)
                assert getattr(cluster.tenants()[deleted["id"]], f"{tier}_tokens") == 96
            await cluster.lose_touch()
            await s.call("DELETE", "/v1/cache", tenant=purged)
            await s.gateway.cache.purges.purge(None, closing["id"], "b", "talk", is_alone=True)
            await s.call("DELETE", "/admin/tenants/c")
            assert deleted["id"] in cluster.tenants()

        async with gateway() as s:
            engine = cluster.workers["shared-0"].engine
            engine.answer(Flush(0, PATIENCE_SECONDS))
            assert deleted["id"] not in cluster.tenants()
            report = cluster.tenants()[purged["id"]]
            assert report.cached_tokens == report.host_tokens == report.disk_tokens == 0
            if tier != "pool":
                assert engine.stats(0).tiers[tier].cached_tokens == 2 * 96
            assert len(list(tmp_path.glob("cache/*/*/*"))) == (2 if tier == "disk" else 0)
            assert await cached(s, purged, A) == await cached(s, closing, A) == 0
            assert min(await cached(s, closing, B), await cached(s, kept, A)) >= 96
            assert await cached(s, purged, A) == 99

    sizes = {} if tier == "pool" else {f"{tier}_cache_gb": 0.1}
    on_a_cluster(scenario, disk_cache_folder=str(tmp_path / "cache"), **sizes)


def test_a_worker_that_missed_a_purge_of_all_or_too_many_closes_keeps_nothing_of_them(
    on_a_cluster, monkeypatch
):
    monkeypatch.setattr(cache_purges, "REMEMBERED_SESSIONS", 2)

    async def scenario(cluster, gateway):
        async with gateway() as s:
            acme = await s.tenant("acme")
            await s.complete(acme, A, "talk")
            await s.complete(acme, B)
            await cluster.lose_touch()
            for session_id in ("talk", "y", "z"):
                await s.gateway.cache.purges.purge(None, acme["id"], "a", session_id, is_alone=True)
        async with gateway() as s:
            assert [await cached(s, acme, prompt) for prompt in (A, B)] == [0, 99]
            await cluster.lose_touch()
            await s.call("DELETE", "/admin/cache")
        async with gateway() as s:
            assert await cached(s, acme, B) == 0

    on_a_cluster(scenario)


def test_a_worker_that_missed_the_deletion_of_scripts_loses_their_prefixes_and_pins(on_a_cluster):
    async def scenario(cluster, gateway):
        async with gateway() as s:
            acme = await s.tenant("acme")
            await s.call("POST", "/admin/warmup", script("Shared", publish=True, pin=True))
            await s.call("POST", "/v1/warmup", script("Ours", pin=True), acme)
            await s.complete(acme, chat("Shared"))
            await cluster.lose_touch()
            await s.call("DELETE", "/admin/warmup/script")
            await s.call("DELETE", "/v1/warmup/script", tenant=acme)
            assert all(report.pinned_tokens for report in cluster.tenants().values())
        async with gateway():
            assert cluster.tenants()[OPERATOR.tenant_id].cached_tokens == 0
            assert cluster.tenants()[acme["id"]].pinned_tokens == 0

    on_a_cluster(scenario)


def test_a_dedicated_worker_whose_tenant_was_deleted_unseen_is_ended(on_a_cluster, monkeypatch):
    monkeypatch.setattr(supervisor, "STRAY_SECONDS", 0.01)

    async def scenario(cluster, gateway):
        async with gateway() as s:
            gone, kept = [await s.tenant(name, isolation="dedicated") for name in ("gone", "kept")]
            for tenant in (gone, kept):
                await s.complete(tenant, A)
            await cluster.lose_touch()
            await s.call("DELETE", "/admin/tenants/gone")
        assert len(cluster.actors) == 3
        async with gateway() as s:
            await until(lambda: f"dedicated-{gone['id']}" not in cluster.actors)
            assert await cached(s, kept, A) == 99

    on_a_cluster(scenario)


def test_gateways_on_one_worker_purge_once_and_one_that_lags_stores_nothing(on_a_cluster):
    async def scenario(cluster, gateway):
        async with gateway() as here, gateway() as there:
            purged, deleted = await here.tenant("purged"), await here.tenant("deleted")
            for tenant in (purged, deleted):
                await there.complete(tenant, A)
            lagging = there.authenticator.directory
            with patch.object(lagging, "catch_up", partial(asyncio.sleep, 0)):
                await asyncio.sleep(0)
                async with lagging._turn:  # a reading that had begun is over
                    pass
                await here.gateway.cache.purges.purge(None, purged["id"], "a", "", is_alone=False)
                await here.call("DELETE", "/admin/tenants/deleted")
                assert await cached(here, purged, B) == 0
                assert [await cached(there, each, A) for each in (purged, deleted) * 2] == [0] * 4
                assert deleted["id"] not in cluster.tenants()
            await lagging.catch_up()
            assert await cached(there, purged, B) == 99

    on_a_cluster(scenario)


@sited(replicas=1)
async def test_a_request_that_waits_for_a_worker_is_overtaken_only_by_its_own_sessions_close(s):
    acme = await s.tenant("acme")
    s.launcher.broken = True
    s.workers["shared-0"].kill()
    waiting = [s.start(acme, A, "closed"), s.start(acme, B, "open")]
    await until(lambda: sum(bool(each.stream) for each in s.gateway.tracker.callers.values()) == 2)
    await s.gateway.cache.purges.purge(None, acme["id"], "acme", "closed", is_alone=True)
    s.launcher.broken = False
    await asyncio.gather(*waiting)
    assert [each["id"] for each in (await s.get("/v1/sessions", acme))["data"]] == ["open"]
    assert [await cached(s, acme, prompt) for prompt in (A, B)] == [0, 99]


@contextmanager
def unwritable(s):
    with patch.object(s.store.log, "change", side_effect=StoreError("It is full.")):
        yield


@sited(replicas=1)
async def test_a_lone_gateway_purges_without_the_database_what_cannot_outlast_it(s):
    acme, persisted = await s.tenant("acme"), await s.tenant("persisted", persist_cache=True)
    for prompt, session in [(A, "first"), (B, "second")]:
        await s.complete(acme, prompt, session)
    with unwritable(s):
        await s.call("DELETE", "/v1/cache", tenant=persisted, status=503)
        closed = await s.call("DELETE", "/v1/sessions/first", tenant=acme)
    assert closed.json()["purged_tokens"] == 112
    assert await cached(s, acme, A, "first") == 0

    await s.call("DELETE", "/v1/sessions/second", tenant=acme)
    assert [await cached(s, acme, prompt) for prompt in (A, B)] == [99, 0]
    with unwritable(s):
        await s.call("DELETE", "/v1/cache", tenant=acme)
    assert await cached(s, acme, A) == 0
    await s.call("PATCH", "/admin/tenants/acme", {"weight": 2})
    assert await cached(s, acme, A) == 99
