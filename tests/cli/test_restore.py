"""A restore brings back nothing that the database it replaces knows to be gone."""

import asyncio
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy import delete, select

from kvgrove_tenants.cache.purges import CachePurgeRow, generation_of_all, record_purge
from kvgrove_tenants.crypto.api_keys import digest
from kvgrove_tenants.crypto.master_key import unlock
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.paging import PageQuery
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.admin_keys import NewAdminKey
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.directory.tenant_keys import KeyChanges, NewKey, Rotation
from kvgrove_tenants.peers.membership import GatewayRow
from kvgrove_tenants.quotas.tables import QuotaLeaseRow
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.responses.tables import ResponseRow
from kvgrove_tenants.usage.batches import store_entries
from kvgrove_tenants.usage.tables import UsageDayRow, UsageMonthRow, UsageRequestRow
from tests.tenants.usage.entries import entry

FILE = Path("kvgrove-data/kvgrove.db")
URL = f"sqlite:///{FILE}"
GONE = {"deleted", "revoked", "old secret", "viewer"}
USAGE = [select(row.__table__) for row in (UsageRequestRow, UsageDayRow, UsageMonthRow)]


def on_store(url, work, *arguments):
    async def run():
        database = await Database.connect(url)
        try:
            vault = await unlock(database, None, Path("kvgrove-data/master.key"))
            return await work(TenantStore(database, vault), *arguments)
        finally:
            await database.close()

    return asyncio.run(run())


async def rows(store, query):
    async with store.database.reading() as session:
        return set(await session.execute(query))


async def store_usage(store, entries):
    async with store.database.writing() as session:
        await store_entries(await session.connection(), entries)


def lease(gateway_id, tenant_id):
    return QuotaLeaseRow(
        scope=tenant_id, gateway_id=gateway_id, tenant_id=tenant_id, lease_json="{}"
    )


async def generation(store):
    async with store.database.reading() as session:
        return await generation_of_all(session)


async def populate(store):
    tenants = {
        name: await store.tenants.create(ROOT, name, {}) for name in ("acme", "deleted", "late")
    }
    keys = {
        name: await store.keys.create(ROOT, "acme", NewKey(name))
        for name in ("revoked", "old secret", "expiring", "narrowed")
    }
    viewer = await store.admin_keys.create(ROOT, NewAdminKey("viewer", ["read"]))
    acme = tenants["acme"].id
    await store_usage(store, [entry(tenant_id=acme)])
    sizes = dict.fromkeys(("stored_bytes", "reply_bytes", "output_bytes", "input_bytes"), 0)
    parts = dict.fromkeys(("sealed_reply", "sealed_output", "sealed_input"), b"")
    async with store.database.writing() as session:
        session.add(GatewayRow(id="long gone", heartbeat=0))
        session.add(lease("long gone", acme))
        for name in ("kept", "deleted"):
            session.add(ResponseRow(id=name, tenant_id=acme, expires_at=2**40, **sizes, **parts))
    secrets = {name: made.api_key for name, made in (tenants | keys | {"viewer": viewer}).items()}
    return SimpleNamespace(acme=acme, keys=keys, secrets=secrets)


async def withdraw(store, made):
    await store.tenants.delete(ROOT, "deleted")
    await store.tenants.update(ROOT, "late", {"suspended": True})
    await store.tenants.update(ROOT, "acme", {"requests_per_minute": 1})
    await store.keys.revoke(ROOT, "acme", made.keys["revoked"].id)
    rotated = await store.keys.rotate(ROOT, "acme", made.keys["old secret"].id, Rotation())
    made.secrets["new secret"] = rotated.api_key
    made.expires_at = int(time.time()) + 600
    expiry = KeyChanges(expires_at=made.expires_at)
    await store.keys.update(ROOT, "acme", made.keys["expiring"].id, expiry)
    await store.keys.update(ROOT, "acme", made.keys["narrowed"].id, KeyChanges(scopes=("usage",)))
    await store.admin_keys.revoke(ROOT, "viewer")
    await record_purge(store.log, ROOT, made.acme, {"tenant": "acme"})
    await store_usage(store, [entry(tenant_id=made.acme) for _ in range(3)])
    assert await ResponseStore(store.database).delete(made.acme, "deleted")
    async with store.database.writing() as session:
        await session.execute(delete(QuotaLeaseRow))
        session.add(lease("killed", made.acme))
    made.usage = [await rows(store, query) for query in USAGE]


async def refused(store, made):
    directory = TenantDirectory(store.database, store.vault)
    await directory.catch_up()
    return {name for name, key in made.secrets.items() if directory.holder(digest(key)) is None}


async def check_carried_over(store, made):
    assert await refused(store, made) == GONE
    assert (await store.tenants.get("late")).suspended
    assert (await store.tenants.get("acme")).requests_per_minute is None  # settings do go back
    keys = (await store.keys.page("acme", PageQuery())).data
    assert [key.expires_at for key in keys if key.name == "expiring"] == [made.expires_at]
    assert [key.scopes for key in keys if key.name == "narrowed"] == [["usage"]]
    assert await rows(store, select(CachePurgeRow.tenant_id)) == {(made.acme,)}
    assert await rows(store, select(ResponseRow.id)) == {("kept",)}
    assert await rows(store, select(GatewayRow.id)) == set()
    assert await rows(store, select(QuotaLeaseRow.gateway_id)) == {("killed",)}
    assert await generation(store) == ""  # other tenants keep their caches
    assert [await rows(store, query) for query in USAGE] == made.usage
    await store_usage(store, [entry(tenant_id=made.acme)])


def check_listed(said, made):
    for line in [
        "The tenant 'deleted' stays deleted.",
        "The tenant 'late' stays suspended.",
        f"The key 'revoked' of 'acme' ({made.keys['revoked'].id}) stays revoked.",
        f"The key 'old secret' of 'acme' ({made.keys['old secret'].id}) keeps its new secret.",
        f"The key 'narrowed' of 'acme' ({made.keys['narrowed'].id}) keeps its new scopes.",
        "The admin key 'viewer' stays revoked.",
        "The usage of 3 later requests stays counted.",
    ]:
        assert line in said.stdout.splitlines()
    assert not said.stderr


@pytest.fixture
def made(kvgrove):
    """`backup.db` has all that `populate` made, and `empty.db` is from before that."""
    on_store(URL, lambda store: store.tenants.create(ROOT, "first", {}))
    kvgrove("db", "backup", "empty.db")
    made = on_store(URL, populate)
    kvgrove("db", "backup", "backup.db")
    on_store(URL, withdraw, made)
    return made


def test_what_was_taken_away_stays_gone_and_is_listed(kvgrove, made):
    check_listed(kvgrove("db", "restore", "backup.db"), made)
    on_store(URL, check_carried_over, made)


def test_it_stays_gone_through_a_second_restore_of_the_same_backup(kvgrove, made):
    kvgrove("db", "restore", "backup.db")
    check_listed(kvgrove("db", "restore", "backup.db"), made)
    on_store(URL, check_carried_over, made)


def test_usage_that_is_carried_over_names_no_tenant_whose_erasure_was_under_way(kvgrove, made):
    async def come_and_go(store):
        tenant = await store.tenants.create(ROOT, "brief", {})
        await store_usage(store, [entry(tenant_id=tenant.id, tenant_name="brief", end_user="ada")])
        await store.tenants.delete(ROOT, "brief")

    on_store(URL, come_and_go)
    kvgrove("db", "restore", "backup.db")
    named = select(UsageRequestRow.tenant_name, UsageRequestRow.end_user)
    assert on_store(URL, rows, named) == {("acme", ""), ("", "")}


def test_a_database_of_the_previous_release_is_carried_over_without_a_warning(kvgrove, made):
    with closing(sqlite3.connect(FILE)) as connection:
        for table in ("quota_leases", "gateways", "topics"):
            connection.execute(f"DROP TABLE {table}")
    check_listed(kvgrove("db", "restore", "backup.db"), made)


def test_usage_that_has_gone_two_ways_is_not_mixed_and_deletes_no_response(kvgrove, made):
    kvgrove("db", "restore", "empty.db", "--as-is")
    on_store(URL, store_usage, [entry(tenant_id=made.acme) for _ in range(2)])
    assert "usage that the other lacks" in kvgrove("db", "restore", "backup.db").stderr
    assert len(on_store(URL, rows, USAGE[0])) == 1
    assert len(on_store(URL, rows, select(ResponseRow.id))) == 2


@pytest.mark.parametrize("replaced", ["ignored", "lost", "made anew"])
def test_without_the_old_database_the_cache_is_purged_and_the_command_warns(
    kvgrove, made, replaced
):
    if replaced != "ignored":
        FILE.unlink()
    if replaced == "made anew":
        on_store(URL, lambda store: store.tenants.create(ROOT, "default", {}))
    flags = ["--as-is"] if replaced == "ignored" else []
    said = kvgrove("db", "restore", "backup.db", *flags)
    assert "may work again" in said.stderr
    assert "The cache is purged" in said.stdout
    assert on_store(URL, generation) != ""


def test_it_stays_gone_through_the_restore_of_an_older_backup(kvgrove, made):
    kvgrove("db", "restore", "empty.db")
    kvgrove("db", "restore", "backup.db")
    assert on_store(URL, refused, made) == GONE | {"new secret"}
    assert on_store(URL, rows, select(ResponseRow.id)) >= {("kept",)}


def test_as_is_undoes_a_deletion_and_says_so(kvgrove, made):
    assert "may work again" in kvgrove("db", "restore", "backup.db", "--as-is").stderr
    assert on_store(URL, refused, made) == {"new secret"}


@pytest.mark.parametrize("replaced", ["older", "unrelated"])
def test_a_database_that_never_had_them_takes_nothing_from_the_backup(kvgrove, made, replaced):
    target = "sqlite:///target/kvgrove.db"
    if replaced == "older":
        kvgrove("db", "restore", "empty.db", "--database-url", target)
    else:
        on_store(target, lambda store: store.tenants.create(ROOT, "acme", {"suspended": True}))
    kvgrove("db", "restore", "backup.db", "--database-url", target)
    assert on_store(target, refused, made) == {"new secret"}
    assert len(on_store(target, rows, select(ResponseRow.id))) == 2
    assert len(on_store(target, rows, USAGE[0])) == 1


def test_a_damaged_database_gives_what_is_readable_and_the_rest_is_named(kvgrove, made):
    with closing(sqlite3.connect(FILE)) as connection:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'usage_days'"
        [(page,)] = connection.execute(query)
    with FILE.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert "The backup decides about usage" in kvgrove("db", "restore", "backup.db").stderr
    assert on_store(URL, refused, made) == GONE


def test_carry_over_does_the_same_after_pg_restore(kvgrove, postgres):
    old, new = postgres.new_database(), postgres.new_database()
    made = on_store(old, populate)
    postgres.run("pg_dump", "--format=custom", "--file=dump", old)
    on_store(old, withdraw, made)
    postgres.run("pg_restore", "--single-transaction", "--no-owner", f"--dbname={new}", "dump")
    check_listed(kvgrove("db", "carry-over", old, "--database-url", new), made)
    on_store(new, check_carried_over, made)
