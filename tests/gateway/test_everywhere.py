"""Two gateways on one database."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.caller_ref import Standing
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.refusal import Refusal
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.ticket import Ticket
from kvgrove.settings import Settings
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.usage.ledger import Ledger
from tests.cluster.in_process import A, site


async def gateway_on(stack, url):
    database = await Database.open(url)
    stack.push_async_callback(database.close)
    store = TenantStore(database, Vault(bytes(32)))
    gateway = Gateway(store, Authenticator(store, None), Ledger(database), Settings())
    await stack.enter_async_context(gateway.peers.running())
    return gateway


def test_another_gateway_finds_lists_and_cancels_a_request(postgres):
    async def scenario():
        async with AsyncExitStack() as stack:
            url = postgres.new_database()
            owner, other = await gateway_on(stack, url), await gateway_on(stack, url)

            assert other.peers.roster.others == {owner.peers.id}
            tenant = await owner.store.tenants.create(SUPPLIED_ADMIN, "acme", {})
            await owner.authenticator.directory.catch_up()
            standing = Standing(owner.authenticator.directory, tenant.api_key)
            ticket = Ticket("open", standing, time.monotonic(), None, lambda _: None)
            owner.tickets["open"] = ticket
            record = RequestRecord(id="done", created=0, model="tiny", prompt_tokens=7)
            owner.records.add(tenant.id, record)

            there = other.everywhere
            assert await there.record(tenant.id, "done") == record
            assert await there.record("another tenant", "done") is None
            assert [each.tenant for each in (await there.open_requests()).data] == ["acme"]
            assert (await there.open_request("open")).stage == "reading"
            await there.cancel("open")
            with pytest.raises(Refusal, match="operator cancelled"):
                ticket.raise_if_aborted()
            assert await there.open_request("open") is None

    asyncio.run(scenario())


def test_a_session_on_another_gateways_worker_is_closed_by_its_tenant_alone(tiny_model, tmp_path):
    async def scenario():
        async with (
            site(tiny_model, tmp_path, replicas=1) as owner,
            site(tiny_model, tmp_path, replicas=1) as other,
            owner.gateway.peers.running(),
            other.gateway.peers.running(),
        ):
            acme, rival = await owner.tenant("acme"), await owner.tenant("rival")
            await owner.complete(acme, A, "talk")
            while not (owner.gateway.peers.roster.others and other.gateway.peers.roster.others):
                await asyncio.sleep(0.05)

            await other.call("DELETE", "/v1/sessions/talk", tenant=rival, status=404)
            closed = await other.call("DELETE", "/v1/sessions/talk", tenant=acme)
            assert closed.json()["purged_tokens"] >= len(A)
            await owner.call("GET", "/v1/sessions/talk", tenant=acme, status=404)

    asyncio.run(scenario())
