"""The quota side of gateways, in this process: real databases, rosters, ledgers and journals."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from sqlalchemy import select

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.config import Quota, TenantConfig
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.peers.membership import remove_gateways
from kvgrove_tenants.quotas.denial import Denial
from kvgrove_tenants.quotas.limiter import Quotas
from kvgrove_tenants.quotas.tables import QuotaLeaseRow
from kvgrove_tenants.usage.ledger import Ledger
from kvgrove_tenants.usage.scopes import month_of
from kvgrove_tenants.usage.tables import UsageMonthRow
from tests.tenants.usage.entries import crash, entry, until

NEW_YEAR = 1_798_761_600  # 2027-01-01 00:00 UTC
NO_LIMITS = Quota()


def caller(key="k", key_quota=NO_LIMITS, tenant="t", **config):
    return Caller(tenant, "acme", TenantConfig(**config), key, key_quota, b"")


class Request:
    """An admitted request, which takes its tokens as an account does."""

    def __init__(self, gateway, who, user, prompt, reservation):
        self.gateway, self.who, self.user, self.reservation = gateway, who, user, reservation
        self.tokens = prompt
        self.id = f"req_{uuid.uuid4().hex}"

    async def take(self, tokens):
        if (shortfall := self.reservation.shortfall(tokens)) is not None:
            await self.gateway.quotas.extend(self.reservation, shortfall)
        if is_taken := self.reservation.take(tokens):
            self.tokens += tokens
        return is_taken

    def entry(self):
        return entry(
            request_id=self.id,
            ended_at=self.gateway.group.now,
            tenant_id=self.who.tenant_id,
            key_id=self.who.key_id,
            end_user=self.user,
            quota_tokens=self.tokens,
        )

    def end(self):
        self.reservation.settle(self.tokens)
        self.gateway.ledger.record(self.entry(), self.reservation.levels())
        return self.tokens


class Gateway:
    def __init__(self, group, database, folder, options):
        self.group, self.database, self.folder = group, database, folder
        self.peers = PeerGroup(database, bytes(32))
        clocks = {"clock": lambda: group.now, "monotonic_clock": lambda: group.now}
        self.ledger = Ledger(database, folder, self.peers.id, **clocks, **options)
        self.quotas = Quotas(self.ledger, self.peers)
        self.opened = AsyncExitStack()

    async def admit(self, who, prompt=1, output=1, user=""):
        _, reservation = await self.quotas.reserve(lambda: who, user, lambda _: prompt, output)
        return Request(self, who, user, prompt, reservation)

    async def denial(self, *request, **fields):
        with pytest.raises(Denial) as caught:
            await self.admit(*request, **fields)
        return caught.value

    async def serve(self, who, prompt=1, output=1, user=""):
        """A whole request. Returns its tokens, or 0 if it is denied."""
        try:
            request = await self.admit(who, prompt, output, user)
        except Denial:
            return 0
        for _ in range(output):
            if not await request.take(1):
                break
        return request.end()

    async def serve_until_denied(self, *request, **fields):
        """Returns each request's tokens."""
        served = []
        while tokens := await self.serve(*request, **fields):
            served.append(tokens)
        return served

    async def stop(self):
        self.group.running.remove(self)
        try:
            await self.ledger.close()
        finally:
            await self.opened.aclose()

    async def kill(self):
        """As `kill -9`, once the others have noticed the silence."""
        self.group.running.remove(self)
        await crash(self.ledger)
        await self.opened.aclose()


class Group:
    """Time stands still unless a test moves `now`."""

    def __init__(self, url, folder, database):
        self.now = NEW_YEAR - 100_000.0
        self.running = []
        self.database = database
        self._url, self._folder = url, folder

    async def start(self, folder="data", **options):
        database = await Database.connect(self._url)
        gateway = Gateway(self, database, self._folder / folder, options)
        gateway.opened.push_async_callback(database.close)
        await gateway.opened.enter_async_context(gateway.peers.running())
        await gateway.ledger.start()
        self.running.append(gateway)
        for each in self.running:
            await until(lambda: len(each.peers.membership.others) == len(self.running) - 1)  # noqa: B023
            each.quotas.maintain()
            await each.ledger.renew_leases()
        return gateway

    async def drop(self, gateway):
        """As when the others take a live gateway for dead."""
        async with self.database.writing() as session:
            await remove_gateways(session, [gateway.peers.id])

    async def billed(self, scope="tenant:t"):
        """This month's stored total."""
        async with self.database.reading() as session:
            row = await session.get(UsageMonthRow, {"scope": scope, "month": month_of(self.now)})
            return row.quota_tokens if row else 0

    async def leased_scopes(self):
        async with self.database.reading() as session:
            return set(await session.scalars(select(QuotaLeaseRow.scope)))


def with_group(url, folder, scenario):
    @asynccontextmanager
    async def opened():
        group = Group(url, folder, await Database.open(url))
        try:
            yield group
        finally:
            for gateway in list(group.running):
                await gateway.stop()
            await group.database.close()

    async def run():
        async with asyncio.timeout(240), opened() as group:
            await scenario(group)

    asyncio.run(run())


def on_both_databases(scenario):
    """Runs an asynchronous test with a `Group`."""

    def test(database_url, tmp_path):
        with_group(database_url, tmp_path, scenario)

    return test


def on_sqlite(scenario):
    def test(tmp_path):
        with_group(f"sqlite:///{tmp_path / 'kvgrove.db'}", tmp_path, scenario)

    return test


def with_outages(scenario):
    """The scenario also gets the PostgreSQL server."""

    def test(postgres, tmp_path):
        with_group(postgres.new_database(), tmp_path, lambda group: scenario(group, postgres))

    return test
