import asyncio
import uuid
from contextlib import contextmanager

import pytest
from sqlalchemy import Engine, delete, event, insert

from kvgrove.gateway.authentication import OUTAGE_GRACE_SECONDS
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.crypto import api_keys as keys
from kvgrove_tenants.db.tables import AuditRow, TenantKeyRow, TenantRow
from kvgrove_tenants.directory import directory
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.admin_keys import NewAdminKey
from kvgrove_tenants.errors import StoreError


@contextmanager
def selects():
    seen = []

    def note(_connection, _cursor, statement, *_):
        if statement.startswith("SELECT"):
            seen.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(Engine, "before_cursor_execute", note)


def at_once(coroutine):
    """The result of a coroutine that must not wait for anything."""
    with pytest.raises(StopIteration) as stop:
        coroutine.send(None)
    return stop.value.value


async def cause_of(check):
    with pytest.raises(Refusal) as refusal:
        await check
    return refusal.value.cause


async def next_refresh(auth):
    """A key that nobody has is refused only after a whole refresh."""
    while await cause_of(auth.tenant(keys.new_tenant_key())) != Cause.INVALID_KEY:
        await asyncio.sleep(0.05)


def test_another_gateway_follows_every_kind_of_change(run, start_gateway, database_url):
    (store, _), (_, other) = start_gateway(database_url), start_gateway(database_url)
    deleted = []
    other.directory.subscribe_to_deletions(deleted.append)
    run(store.plans.create(ROOT, "free", {"requests_per_minute": 1}))
    tenant = run(store.tenants.create(ROOT, "acme", {"plan": "free"}))
    admin_key = run(store.admin_keys.create(ROOT, NewAdminKey("viewer", ["read"]))).api_key
    assert run(other.admin(admin_key, "read")).name == "viewer"
    assert run(other.tenant(tenant.api_key)).config.requests_per_minute == 1

    run(store.plans.update(ROOT, "free", {"requests_per_minute": 2}))
    run(store.admin_keys.revoke(ROOT, "viewer"))
    run(next_refresh(other))
    assert at_once(other.tenant(tenant.api_key)).config.requests_per_minute == 2
    assert run(cause_of(other.admin(admin_key, "read"))) == Cause.INVALID_KEY

    run(store.tenants.delete(ROOT, "acme"))
    run(next_refresh(other))
    assert run(cause_of(other.tenant(tenant.api_key))) == Cause.INVALID_KEY
    assert deleted == [tenant.id]


def test_a_gateway_reloads_after_a_long_absence_or_a_restore(run, gateway, monkeypatch):
    store, _ = gateway
    monkeypatch.setattr(directory, "_MAX_ENTRIES", 3)
    follower = directory.TenantDirectory(store.database, store.vault)
    run(follower.catch_up())
    for names in ("a", "bcd"):
        for name in names:
            run(store.tenants.create(ROOT, name, {}))
        run(follower.catch_up())
    assert sorted(follower.tenant_names().values()) == list("abcd")

    async def restore():
        async with store.database.writing() as session:
            await session.execute(delete(TenantRow).where(TenantRow.name == "d"))
            await session.execute(delete(AuditRow).where(AuditRow.target == "d"))

    run(restore())
    run(store.tenants.create(ROOT, "e", {}))
    run(follower.catch_up())
    assert sorted(follower.tenant_names().values()) == list("abce")


def test_work_does_not_grow_with_tenants_or_wrong_keys(run, start_gateway, database_url):
    store, first = start_gateway(database_url)
    ids = [uuid.uuid4().hex for _ in range(10_000)]

    async def fill():
        await first.close()
        tenants = [
            {"id": i, "name": i, "own_json": "{}", "wrapped_data_key": store.vault.new_data_key(i)}
            for i in ids
        ]
        blank = {"name": "k", "hint": "", "quota_json": "{}", "retired_json": "{}"}
        async with store.database.writing() as session:
            await session.execute(insert(TenantRow), tenants)
            rows = [{"tenant_id": i, "digest": keys.digest(i), **blank} for i in ids]
            await session.execute(insert(TenantKeyRow), rows)
        await store.tenants.create(ROOT, "acme", {})

    async def flood():
        wrong = [keys.new_tenant_key() for _ in range(1000)] + ["wrong"] * 1000
        return await asyncio.gather(*(cause_of(auth.tenant(key)) for key in wrong))

    run(fill())
    store, auth = start_gateway(database_url)
    with selects() as seen:
        assert [at_once(auth.tenant(i)).tenant_id for i in ids[::50]] == ids[::50]
        assert seen == []
        assert set(run(flood())) == {Cause.INVALID_KEY}
        assert len(seen) < 100
        assert all("FROM audit" in statement for statement in seen)
        run(store.tenants.update(ROOT, ids[0], {"suspended": True}))
        unfiltered = [each for each in seen if "FROM" in each and "WHERE" not in each]
        small = ("FROM cache_versions", "FROM topics")
        assert all("LIMIT" in each and any(table in each for table in small) for each in unfiltered)
    assert at_once(auth.tenant(ids[0])).config.suspended


def test_a_route_with_no_scope_is_open_to_nobody(run, start_gateway, tmp_path):
    _, auth = start_gateway(f"sqlite:///{tmp_path}/kvgrove.db", "supplied")
    assert run(cause_of(auth.admin("supplied", None))) == Cause.SCOPE_LACKING


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_known_keys_outlast_an_outage_for_the_stated_time(
    run, start_gateway, postgres, clock, outage
):
    url = postgres.new_database()
    store, auth = start_gateway(url, "supplied", timeout_seconds=2)
    tenant = run(store.tenants.create(ROOT, "acme", {}))
    viewer = run(store.admin_keys.create(ROOT, NewAdminKey("viewer", ["read"])))

    with getattr(postgres, outage)():
        with pytest.raises(StoreError):
            run(store.tenants.create(ROOT, "lost", {}))
        assert run(cause_of(auth.tenant(keys.new_tenant_key()))) == Cause.STORE_FAILED
        while auth.failing_since is None:
            run(asyncio.sleep(0.05))
        assert run(cause_of(auth.tenant("wrong"))) == Cause.INVALID_KEY
        clock.now += OUTAGE_GRACE_SECONDS
        assert at_once(auth.tenant(tenant.api_key)).tenant_id == tenant.id
        assert at_once(auth.admin(viewer.api_key, "read")).name == "viewer"
        clock.now += 1
        assert run(cause_of(auth.tenant(tenant.api_key))) == Cause.STORE_FAILED
        assert at_once(auth.admin("supplied", "operate")) == ROOT

    run(next_refresh(auth))
    assert at_once(auth.tenant(tenant.api_key)).tenant_id == tenant.id
    later = run(start_gateway(url)[0].tenants.create(ROOT, "lost", {}))
    assert run(auth.tenant(later.api_key)).tenant_name == "lost"
