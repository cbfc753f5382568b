"""Two gateways on one database."""

import asyncio
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from kvgrove.gateway.authentication import Authenticator, CallerRef
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.peers import PeerQueries
from kvgrove.gateway.refusal import Refusal
from kvgrove.protocol import NEVER_PURGED
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.directory.store import TenantStore
from tests.cluster.in_process import A, site
from tests.gateway.wiring import peers_of, wired


async def gateway_on(stack, url):
    database = await Database.open(url)
    stack.push_async_callback(database.close)
    store = TenantStore(database, Vault(bytes(32)))
    authenticator, peers = Authenticator(store, None), peers_of(store)
    gateway = wired(store, authenticator, peers=peers).gateway
    await stack.enter_async_context(peers.running())
    return SimpleNamespace(store=store, authenticator=authenticator, peers=peers, gateway=gateway)


def test_another_gateway_finds_lists_and_cancels_a_request(postgres):
    async def scenario():
        async with AsyncExitStack() as stack:
            url = postgres.new_database()
            owner, other = await gateway_on(stack, url), await gateway_on(stack, url)

            assert other.peers.membership.others == {owner.peers.id}
            tenant = await owner.store.tenants.create(SUPPLIED_ADMIN, "acme", {})
            await owner.authenticator.directory.catch_up()
            ref = CallerRef(owner.authenticator.directory, tenant.api_key)
            caller = owner.gateway.tracker.add(ref, "open", time.monotonic(), 0, NEVER_PURGED)
            record = RequestRecord(id="done", created=0, model="tiny", prompt_tokens=7)
            owner.gateway.telemetry.records.add(tenant.id, record)

            gateway = other.gateway
            there = PeerQueries(
                other.peers, gateway.telemetry.records, gateway.tracker, gateway.cache
            )
            assert await there.record(tenant.id, "done") == record
            assert await there.record("another tenant", "done") is None
            assert [each.tenant for each in (await there.open_requests()).data] == ["acme"]
            assert (await there.open_request("open")).stage == "reading"
            await there.cancel("open")
            with pytest.raises(Refusal, match="operator cancelled"):
                caller.raise_if_aborted()
            assert await there.open_request("open") is None

    asyncio.run(scenario())


def test_a_session_on_another_gateways_worker_is_closed_by_its_tenant_alone(tiny_model, tmp_path):
    async def scenario():
        async with (
            site(tiny_model, tmp_path, replicas=1) as owner,
            site(tiny_model, tmp_path, replicas=1) as other,
            owner.peers.running(),
            other.peers.running(),
        ):
            acme, rival = await owner.tenant("acme"), await owner.tenant("rival")
            await owner.complete(acme, A, "talk")
            while not (owner.peers.membership.others and other.peers.membership.others):
                await asyncio.sleep(0.05)

            await other.call("DELETE", "/v1/sessions/talk", tenant=rival, status=404)
            closed = await other.call("DELETE", "/v1/sessions/talk", tenant=acme)
            assert closed.json()["purged_tokens"] >= len(A)
            await owner.call("GET", "/v1/sessions/talk", tenant=acme, status=404)

    asyncio.run(scenario())
