import asyncio
import json

import pytest
from sqlalchemy import func, select, text, update

from kvgrove.gateway.refusal import Refusal
from kvgrove.server.service import first_start
from kvgrove_tenants.crypto.api_keys import digest
from kvgrove_tenants.db.audit import AuditQuery
from kvgrove_tenants.db.paging import PageQuery
from kvgrove_tenants.db.tables import IdempotencyRow, Row, TenantKeyRow, TenantRow
from kvgrove_tenants.directory import tenant_keys
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.admin_keys import NewAdminKey
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.directory.idempotency import RETRY_SECONDS
from kvgrove_tenants.directory.store import FirstKeys
from kvgrove_tenants.directory.tenant_keys import KeyChanges, NewKey, Rotation
from kvgrove_tenants.errors import (
    Conflict,
    InvalidField,
    InvalidName,
    NameTaken,
    NotFound,
    RetryDiffers,
    ScopeLacking,
    StoreError,
)


async def execute(store, statement):
    async with store.database.writing() as session:
        await session.execute(statement)


async def count(store, table):
    async with store.database.reading() as session:
        return await session.scalar(select(func.count()).select_from(table))


async def everything(store):
    async with store.database.reading() as session:
        return repr([(await session.execute(select(t))).all() for t in Row.metadata.sorted_tables])


async def together(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def test_own_values_beat_the_plan_and_null_gives_them_up(run, gateway):
    store, auth = gateway
    run(store.plans.create(ROOT, "free", {"requests_per_minute": 5, "tokens_per_minute": 100}))
    key = run(store.tenants.create(ROOT, "acme", {"plan": "free", "tokens_per_minute": 0})).api_key

    def limits_after(change):
        run(change)
        config, shown = run(auth.tenant(key)).config, run(store.tenants.get("acme"))
        assert shown.tokens_per_minute == config.tokens_per_minute
        return config.requests_per_minute, config.tokens_per_minute

    def patch(**changes):
        return store.tenants.update(ROOT, "acme", changes)

    assert limits_after(patch()) == (5, 0)
    edit = {"requests_per_minute": 7, "tokens_per_minute": 200}
    assert limits_after(store.plans.update(ROOT, "free", edit)) == (7, 0)
    assert limits_after(patch(tokens_per_minute="unlimited")) == (7, None)
    assert limits_after(patch(tokens_per_minute=None)) == (7, 200)
    with pytest.raises(Conflict, match="1 tenant, such as 'acme'"):
        run(store.plans.delete(ROOT, "free"))
    assert limits_after(patch(plan=None)) == (None, None)
    run(store.plans.delete(ROOT, "free"))
    with pytest.raises(InvalidField, match="none named 'free'"):
        run(patch(plan="free", suspended=True))
    assert run(store.tenants.get("acme")).own == {}


def test_settings_of_a_later_release_have_no_effect_and_survive_a_change(run, gateway):
    store, auth = gateway
    key = run(store.tenants.create(ROOT, "acme", {})).api_key
    later = {
        "colour": [1],
        "on_overflow": "summarise",
        "end_user_quota": {"requests_per_minute": 3, "images_per_day": 1},
    }
    run(execute(store, update(TenantRow).values(own_json=json.dumps(later))))
    run(execute(store, update(TenantKeyRow).values(quota_json='{"images_per_day":1}')))

    assert run(store.tenants.update(ROOT, "acme", {"input_price": 2})).own == {
        **later,
        "input_price": 2,
    }
    caller = run(auth.tenant(key))
    assert (caller.config.on_overflow, caller.key_quota) == ("clamp", Quota())
    assert caller.config.end_user_quota == Quota(requests_per_minute=3)


def test_awkward_text_is_kept_or_refused(run, gateway):
    store, _ = gateway
    metadata = {"a\0": "\0 ' \\u0000 %s 😀", "big": 10**30}
    run(store.tenants.create(ROOT, "x'; --%", {"metadata": metadata}))
    assert run(store.tenants.get("x'; --%")).metadata == metadata

    for name in ["", " a", "a/b", "a\nb", "a\0", "..", "\ud800", "x" * 129]:
        with pytest.raises(InvalidName):
            run(store.tenants.create(ROOT, name, {}))
        for lookup in (store.tenant_id, store.plans.get):
            with pytest.raises(NotFound):
                run(lookup(name))
        with pytest.raises(NotFound):
            run(store.keys.revoke(ROOT, "x'; --%", name))
    run(store.audit(ROOT, "request.cancel", "\0" * 500, {"note": "\0"}))
    (entry,) = run(store.log.page(AuditQuery(target="\0" * 500))).data
    assert entry.details == {"note": "\0"}
    for cursor in ("00", "zz", "ff", (b"9" * 30).hex(), b"abc".hex()):
        with pytest.raises(InvalidField, match="cursor"):
            run(store.log.page(AuditQuery(cursor=cursor)))


def test_paging_sees_each_tenant_once_while_others_come_and_go(run, gateway):
    store, _ = gateway
    names = ["a", "B", "a b", "a-b", "ab", "é", "你好"]
    for name in names:
        run(store.tenants.create(ROOT, name, {}))
    seen, cursor = [], ""
    while cursor is not None:
        page = run(store.tenants.page(PageQuery(limit=2, cursor=cursor)))
        seen += [tenant.name for tenant in page.data]
        run(store.tenants.delete(ROOT, seen[-1]))
        cursor = page.next_cursor
        assert page.has_more == (cursor is not None)
    assert sorted(seen) == sorted(names)


def test_one_of_many_creations_on_two_gateways_gets_the_name(run, start_gateway, database_url):
    stores = [start_gateway(database_url)[0] for _ in range(2)]
    results = run(together(store.tenants.create(ROOT, "acme", {}) for store in stores * 5))
    assert sum(isinstance(result, NameTaken) for result in results) == 9
    assert run(count(stores[0], TenantKeyRow)) == 1


def test_retries_get_the_same_working_key(run, start_gateway, database_url, clock):
    (store, auth), (other, _) = start_gateway(database_url), start_gateway(database_url)
    values = {"metadata": {"a": 1, "b": 2}, "suspended": False}
    reordered = {"suspended": False, "metadata": {"b": 2, "a": 1}}
    first, *rest = run(
        together(
            each.tenants.create(ROOT, "acme", body, "signup-1")
            for each, body in [(store, values), (other, reordered)] * 4
        )
    )
    assert rest == [first] * 7
    assert run(auth.tenant(first.api_key)).tenant_id == first.id
    assert len(run(store.log.page(AuditQuery())).data) == 2

    for name, body in [("acme", {}), ("other", values)]:
        with pytest.raises(RetryDiffers):
            run(store.tenants.create(ROOT, name, body, "signup-1"))
    stranger = run(store.admin_keys.create(ROOT, NewAdminKey("stranger", ["provision"])))
    stranger = run(auth.admin(stranger.api_key, "provision"))
    with pytest.raises(NameTaken):
        run(store.tenants.create(stranger, "acme", values, "signup-1"))

    run(store.keys.revoke(ROOT, "acme", run(auth.tenant(first.api_key)).key_id))
    with pytest.raises(Conflict, match="rotated or revoked"):
        run(store.tenants.create(ROOT, "acme", values, "signup-1"))
    clock.now += RETRY_SECONDS
    assert run(store.tenants.create(ROOT, "other", {}, "signup-1")).api_key != first.api_key


def test_deleting_a_tenant_takes_its_keys_and_frees_only_its_name(run, gateway):
    store, auth = gateway
    deleted = []
    auth.directory.subscribe_to_deletions(deleted.append)
    old = run(store.tenants.create(ROOT, "acme", {}, "signup"))
    old_caller = run(auth.tenant(old.api_key))
    run(store.tenants.update(ROOT, "acme", {"suspended": True}))
    run(store.tenants.delete(ROOT, "acme"))

    assert [run(count(store, t)) for t in (TenantRow, TenantKeyRow, IdempotencyRow)] == [0, 0, 0]
    assert deleted == [old.id]
    new = run(auth.tenant(run(store.tenants.create(ROOT, "acme", {}, "signup")).api_key))
    assert new.tenant_id != old.id
    assert new.end_user_hash_key != old_caller.end_user_hash_key
    with pytest.raises(Refusal, match="not valid"):
        run(auth.tenant(old.api_key))


def test_a_rotated_key_keeps_its_identity_and_old_secrets_end_on_time(run, gateway, clock):
    store, auth = gateway
    run(store.tenants.create(ROOT, "acme", {}))
    quota = Quota(monthly_token_budget=9)
    first = run(store.keys.create(ROOT, "acme", NewKey("ci", clock.now + 1000, quota)))

    def rotate(**options):
        return run(store.keys.rotate(ROOT, "acme", first.id, Rotation(**options)))

    def working(*keys):
        results = run(together(auth.tenant(key.api_key) for key in keys))
        return [not isinstance(result, Refusal) for result in results]

    second, third = rotate(grace_seconds=60), rotate(grace_seconds=5000, expires_at=None)
    callers = [run(auth.tenant(key.api_key)) for key in (first, second, third)]
    assert callers == [callers[0]] * 3
    assert (callers[0].key_id, callers[0].key_quota) == (first.id, quota)
    clock.now += 59
    assert working(first, second, third) == [True, True, True]
    clock.now += 1
    assert working(first, second, third) == [False, True, True]
    clock.now += 940
    assert working(first, second, third) == [False, False, True]
    fourth, fifth = rotate(grace_seconds=60), rotate()
    assert working(third, fourth, fifth) == [False, False, True]

    for _ in range(tenant_keys.MAX_RETIRED_SECRETS):
        last = rotate(grace_seconds=60)
    with pytest.raises(Conflict, match="grace"):
        rotate(grace_seconds=60)
    run(store.keys.revoke(ROOT, "acme", first.id))
    assert working(fifth, last) == [False, False]


def test_a_key_expires_and_belongs_to_one_tenant(run, gateway, clock, monkeypatch):
    store, auth = gateway
    for name in ("acme", "other"):
        run(store.tenants.create(ROOT, name, {}))
    with pytest.raises(InvalidField, match="future"):
        run(store.keys.create(ROOT, "acme", NewKey(expires_at=clock.now)))
    key = run(store.keys.create(ROOT, "acme", NewKey(expires_at=clock.now + 1)))
    clock.now += 1
    with pytest.raises(Refusal, match="expired at 2027-01-15 08:00:01 UTC"):
        run(auth.tenant(key.api_key))
    with pytest.raises(InvalidField, match="future"):
        run(store.keys.rotate(ROOT, "acme", key.id, Rotation()))
    with pytest.raises(NotFound):
        run(store.keys.update(ROOT, "other", key.id, KeyChanges(expires_at=None)))
    run(store.keys.update(ROOT, "acme", key.id, KeyChanges(expires_at=None)))
    assert run(auth.tenant(key.api_key)).key_id == key.id
    monkeypatch.setattr(tenant_keys, "MAX_KEYS", 2)
    with pytest.raises(Conflict, match="2 keys"):
        run(store.keys.create(ROOT, "acme", NewKey()))


def test_an_admin_key_reaches_no_further_than_its_scopes(run, gateway):
    store, auth = gateway
    root = run(auth.admin(run(first_start(store, None)).admin_key, "operate"))
    signup = run(store.admin_keys.create(root, NewAdminKey("signup", ["provision"])))
    signup = run(auth.admin(signup.api_key, "read"))

    with pytest.raises(ScopeLacking, match="operate"):
        run(store.admin_keys.create(signup, NewAdminKey("more", ["operate"])))
    with pytest.raises(ScopeLacking, match="operate"):
        run(store.admin_keys.revoke(signup, "admin", even_last=True))
    for actor in (ROOT.name, "first start", "kvgrove db", "the tenant"):
        with pytest.raises(NameTaken, match="reserved"):
            run(store.admin_keys.create(signup, NewAdminKey(actor, ["read"])))

    run(store.admin_keys.create(root, NewAdminKey("spare", ["operate", "provision"])))
    results = run(together(store.admin_keys.revoke(root, name) for name in ("admin", "spare")))
    assert [type(result) for result in results] == [type(None), Conflict]
    run(store.admin_keys.create(root, NewAdminKey("admin", ["read"])))
    run(store.admin_keys.revoke(root, "spare", even_last=True))
    again = run(first_start(store, None))
    assert run(auth.admin(again.admin_key, "operate")).name.startswith("admin-")
    assert again.tenant_key is None


def test_simultaneous_first_starts_make_one_set_of_keys(run, start_gateway, database_url):
    gateways = [start_gateway(database_url, "supplied\n") for _ in range(2)]
    assert run(first_start(gateways[0][0], "supplied")) == FirstKeys()
    results = run(together(first_start(store, None) for store, _ in gateways * 2))
    (made,) = [keys for keys in results if keys != FirstKeys()]

    auth = gateways[0][1]
    assert run(auth.tenant(made.tenant_key)).tenant_name == "default"
    assert run(auth.admin(made.admin_key, "operate")).name == "admin"
    assert run(auth.admin("supplied", "operate")) == ROOT


def test_every_change_is_logged_and_no_secret_is_stored(run, gateway, clock):
    store, _ = gateway
    run(store.plans.create(ROOT, "free", {}))
    run(store.plans.update(ROOT, "free", {"output_price": 1}))
    tenant = run(store.tenants.create(ROOT, "acme", {"plan": "free"}, "idempotency-secret"))
    for _ in range(2):
        run(store.tenants.update(ROOT, "acme", {"suspended": True}))
    key = run(store.keys.create(ROOT, "acme", NewKey()))
    run(store.keys.update(ROOT, "acme", key.id, KeyChanges(name="ci")))
    rotated = run(store.keys.rotate(ROOT, "acme", key.id, Rotation(60)))
    admin = run(store.admin_keys.create(ROOT, NewAdminKey("viewer", ["read"])))
    stored = run(everything(store))
    run(store.admin_keys.revoke(ROOT, "viewer"))
    run(store.keys.revoke(ROOT, "acme", key.id))
    logged = run(store.log.page(AuditQuery())).data[::-1]  # a deletion blanks the tenant's entries
    run(store.tenants.delete(ROOT, "acme"))
    run(store.plans.delete(ROOT, "free"))

    page = run(store.log.page(AuditQuery(limit=5)))
    entries = (page.data + run(store.log.page(AuditQuery(cursor=page.next_cursor))).data)[::-1]
    assert " ".join(entry.action for entry in entries) == (
        "plan.create plan.update tenant.create key.create tenant.update key.create key.update "
        "key.rotate admin_key.create admin_key.revoke key.revoke tenant.delete plan.delete"
    )
    before = {"id": tenant.id, "plan": "free"}
    assert logged[4].details == {"before": before, "after": {**before, "suspended": True}}
    assert {(entry.actor, entry.created_at) for entry in entries} == {(ROOT.name, clock.now)}
    assert "idempotency-secret" not in stored
    for secret in (each.api_key for each in (tenant, key, rotated, admin)):
        assert digest(secret) in stored
        assert secret[-12:] not in stored + repr(logged)
        assert digest(secret) not in repr(logged)


def test_a_change_that_cannot_be_logged_is_not_made(run, gateway):
    store, _ = gateway
    run(store.tenants.create(ROOT, "acme", {}))
    run(execute(store, text("ALTER TABLE audit RENAME TO lost")))
    for change in (store.tenants.delete(ROOT, "acme"), first_start(store, None)):
        with pytest.raises(StoreError, match="audit"):
            run(change)
    assert run(store.tenants.get("acme")).name == "acme"
    assert run(store.admin_keys.page(PageQuery())).data == []
