"""What the database tells the tiers, also on a gateway that missed the changes."""

import pytest

from kvgrove.intake.tier_control import TierControl
from kvgrove.protocol import session_mark
from kvgrove_tenants import cache_purges
from kvgrove_tenants.admin_keys import SUPPLIED_ADMIN as ADMIN
from kvgrove_tenants.audit import AuditQuery
from kvgrove_tenants.directory import Directory


@pytest.fixture
def control(gateway):
    store, auth = gateway
    control = TierControl(store, auth.directory, has_disk=False)
    auth.directory.on_cache_change = lambda tenant_ids, new_ids: control.update(tenant_ids)
    return control


def test_purges_change_the_terms_that_a_later_start_reads(run, gateway, control, monkeypatch):
    store, _ = gateway
    monkeypatch.setattr(cache_purges, "REMEMBERED_SESSIONS", 2)
    run(store.plans.create(ADMIN, "gold", {"persist_cache": True}))
    a, b = (run(store.tenants.create(ADMIN, name, {"plan": "gold"})).id for name in "ab")
    first = dict(control.terms)
    assert len({first[a].key, first[b].key, b""}) == 3

    for session_id in "xyz":
        run(control.record_purge(None, a, "a", session_id))
    marks = tuple(session_mark(first[a].key, each) for each in "yz")
    assert (control.terms[a].closes, control.terms[a].closed_sessions) == (3, marks)
    assert control.terms[a].generation == first[a].generation

    run(control.record_purge(None, a, "a", ""))
    second = dict(control.terms)
    assert (second[a].generation != first[a].generation, second[b]) == (True, first[b])
    run(control.record_purge(ADMIN, None, "", ""))
    assert all(control.terms[each].generation != second[each].generation for each in (a, b))

    run(store.tenants.delete(ADMIN, "a"))
    run((directory := Directory(store.database, store.vault)).catch_up())
    (later := TierControl(store, directory, has_disk=True)).update([a, b])
    assert later.terms == control.terms == {b: control.terms[b]}


def test_without_a_disk_or_persistence_a_tenants_purge_needs_no_database(run, gateway, control):
    store, _ = gateway
    tenant_id = run(store.tenants.create(ADMIN, "a", {"cache_max_tier_tokens": 7})).id
    for session_id in ("", "s"):
        run(control.record_purge(None, tenant_id, "a", session_id))
    assert "cache.purge" not in {entry.action for entry in run(store.log.page(AuditQuery())).data}
    assert (control.terms[tenant_id].key, control.terms[tenant_id].max_tokens) == (b"", 7)


def test_a_tenant_cannot_fill_the_audit_log_nor_push_out_anothers_entry(
    run, gateway, control, monkeypatch
):
    store, _ = gateway
    monkeypatch.setattr(cache_purges, "KEPT_OWN_PURGES", 2)
    a, b = (run(store.tenants.create(ADMIN, name, {"persist_cache": True})).id for name in "ab")
    run(control.record_purge(ADMIN, a, "a", ""))
    run(control.record_purge(None, b, "b", ""))
    run((behind := Directory(store.database, store.vault)).catch_up())
    for session_id in "vwxyz":
        run(control.record_purge(None, a, "a", session_id))

    entries = run(store.log.page(AuditQuery())).data
    assert [(each.actor, each.target) for each in entries if each.action == "cache.purge"] == [
        *[("the tenant", "a")] * 2,
        ("the tenant", "b"),
        (ADMIN.name, "a"),
    ]
    assert entries[0].details["session_id"] == session_mark(control.terms[a].key, "z").hex()
    run(behind.catch_up())
    assert behind.disk_secrets(a)[1].closes == 5
