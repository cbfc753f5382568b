"""Changes reach every process, and a gateway asks for none while nothing happens."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

import pytest
from sqlalchemy import event

from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.dialects import inotify, sqlite
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers import membership
from kvgrove_tenants.peers.changes import publish
from kvgrove_tenants.peers.rpc import Method
from tests.tenants.peers.gateways import gateway, until

# How a gateway that does not notify deletes a tenant's keys.
REVOKE = [
    "INSERT INTO audit (nonce, created_at, actor, action, target, details_json, subject_id) "
    "SELECT 'nonce', 0, 'old', 'key.revoke', name, '{}', id FROM tenants",
    "DELETE FROM tenant_keys",
]


@asynccontextmanager
async def another_process(url):
    """It uses the store, and is no gateway."""
    database = await Database.open(url)
    try:
        yield TenantStore(database, Vault(bytes(32)))
    finally:
        await database.close()


async def until_quiet(database, seconds):
    """Returns once it has run no statement for that long."""
    statements = [None]
    engine = database._engine.sync_engine
    event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    async with asyncio.timeout(30):
        while statements:
            statements.clear()
            await asyncio.sleep(seconds)


def test_a_lone_gateway_is_silent_yet_sees_a_change_and_a_newcomer(database_url, monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(membership, "MISSED_HEARTBEATS", 1000)
    monkeypatch.setattr(sqlite, "_STAT_SECONDS", 0.1)

    async def scenario():
        async with gateway(database_url) as alone, another_process(database_url) as other:
            await until_quiet(alone.database, 1.1)
            tenant = await other.tenants.create(ROOT, "acme", {})
            await until(lambda: alone.knows(tenant.api_key))
            async with gateway(database_url) as newcomer:
                assert newcomer.peers.membership.others == {alone.peers.id}
                await until(lambda: alone.peers.membership.others == {newcomer.peers.id})
            await until(lambda: not alone.peers.membership.others)
            await until_quiet(alone.database, 0.4)

    asyncio.run(scenario())


def test_a_subscriber_hears_of_commits_to_its_topic_until_it_succeeds(database_url, monkeypatch):
    monkeypatch.setattr(sqlite, "_STAT_SECONDS", 3600)  # only a notification can wake it
    calls = []

    async def fails_once():
        calls.append("wanted")
        if calls.count("wanted") == 1:
            raise StoreError("not now")

    async def unwanted():
        calls.append("rolled back")

    async def roll_back(database):
        async with database.writing() as session:
            await publish(session, "rolled back")
            raise ZeroDivisionError

    async def scenario():
        async with gateway(database_url) as one, another_process(database_url) as other:
            one.peers.changes.subscribe("wanted", fails_once)
            one.peers.changes.subscribe("rolled back", unwanted)
            await until_quiet(one.database, 0.2)
            with pytest.raises(ZeroDivisionError):
                await roll_back(other.database)
            async with other.database.writing() as session:
                await publish(session, "wanted")
            await until(lambda: len(calls) == 2)
            assert calls == ["wanted", "wanted"]

    asyncio.run(scenario())


@pytest.mark.parametrize("has_inotify", [True, False])
def test_sqlite_shows_the_change_of_a_writer_that_does_not_notify(
    tmp_path, monkeypatch, has_inotify
):
    @contextmanager
    def unavailable(path, on_touch):
        yield False

    if not has_inotify:
        monkeypatch.setattr(inotify, "watching", unavailable)

    async def scenario():
        async with gateway(f"sqlite:///{tmp_path}/kvgrove.db") as one:
            tenant = await one.store.tenants.create(ROOT, "acme", {})
            await until_quiet(one.database, 0.2)
            with closing(sqlite3.connect(tmp_path / "kvgrove.db")) as connection, connection:
                for statement in REVOKE:
                    connection.execute(statement)
            await until(lambda: not one.knows(tenant.api_key))

    asyncio.run(scenario())


@pytest.mark.parametrize("loses_connections", [False, True])
def test_postgresql_shows_a_revocation_also_if_its_notification_is_lost(
    postgres, loses_connections
):
    url = postgres.new_database()
    hang_up = (
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
        "WHERE application_name = 'kvgrove' AND datname = current_database()"
    )

    async def scenario():
        async with gateway(url) as one:
            tenant = await one.store.tenants.create(ROOT, "acme", {})
            await until(lambda: one.peers.changes.listening)
            await until_quiet(one.database, 0.2)
            # These block the event loop, so the gateway cannot reconnect in between.
            if loses_connections:
                assert "t" in postgres.sql(url, hang_up)
            postgres.sql(url, ";".join(REVOKE))
            await until(lambda: not one.knows(tenant.api_key))
            await until(lambda: one.peers.changes.listening)

    asyncio.run(scenario())


def test_everything_works_through_pgbouncer_in_transaction_mode(postgres):
    double = Method[int, int]("double", int, int)

    async def doubled(number):
        return 2 * number

    async def scenario(url):
        async with gateway(url) as one, gateway(url) as two:
            names = [f"tenant-{number}" for number in range(8)]
            tenants = await asyncio.gather(*(one.store.tenants.create(ROOT, n, {}) for n in names))
            await until(lambda: all(two.knows(tenant.api_key) for tenant in tenants))
            await one.store.tenants.delete(ROOT, names[0])
            await until(lambda: not two.knows(tenants[0].api_key))
            two.peers.rpc.handle(double, doubled)
            await until(lambda: one.peers.membership.others)
            assert await one.peers.rpc.call(double, 21) == ([42], 0)
            assert not one.peers.changes.listening

    with postgres.behind_pgbouncer() as pooled:
        asyncio.run(scenario(pooled(postgres.new_database())))
