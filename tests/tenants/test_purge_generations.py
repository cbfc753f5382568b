"""The purge generations that the database holds, also for a gateway that missed the changes."""

from functools import partial

import pytest

from kvgrove.gateway.cache_admin.purges import PurgeControl
from kvgrove.gateway.cache_admin.tiers import TierControl
from kvgrove.protocol import session_mark
from kvgrove.settings import Settings
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.cache import purges as cache_purges
from kvgrove_tenants.db.audit import AuditQuery
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ADMIN
from kvgrove_tenants.directory.directory import TenantDirectory


class Memory:
    """Stands for the explainer, the trace and the tokenised text."""

    def __init__(self):
        self.purges, self.forgotten = [], []

    def purged(self, tenant_id):
        self.purges.append(tenant_id)


def following(store, directory, memory):
    tiers, forget = TierControl(directory, has_disk=True), memory.forgotten.append
    control = PurgeControl(store, directory, tiers, [memory], forget, lambda _: None, Settings())
    control.start()
    directory.subscribe_to_cache_changes(lambda tenant_ids, new_ids: control.follow(tenant_ids))
    return control


@pytest.fixture
def control(gateway):
    store, auth = gateway
    return following(store, auth.directory, Memory())


@pytest.fixture
def purge(run, control):
    return lambda *arguments: run(control.purge(*arguments, is_alone=False))


def test_purges_change_the_generations_that_a_later_start_reads(
    run, gateway, control, purge, monkeypatch
):
    store, auth = gateway
    monkeypatch.setattr(cache_purges, "REMEMBERED_SESSIONS", 2)
    a, b = (run(store.tenants.create(ADMIN, name, {})).id for name in "ab")
    first = dict(control.generations)

    for session_id in "xyz":
        purge(None, a, "a", session_id)
    marks = tuple(map(partial(session_mark, auth.directory.cache_key(a)), "yz"))
    assert (control.current(a).closes, control.current(a).closed_sessions) == (3, marks)
    assert control.current(a).id == first[a].id

    purge(None, a, "a", "")
    second = dict(control.generations)
    assert (second[a].id != first[a].id, second[b]) == (True, first[b])
    purge(ADMIN, None, "", "")
    assert all(control.current(each).id != second[each].id for each in (a, b, OPERATOR.tenant_id))

    run(store.tenants.delete(ADMIN, "a"))
    run((directory := TenantDirectory(store.database, store.vault)).catch_up())
    assert following(store, directory, Memory()).generations == control.generations
    assert control.generations.keys() == {OPERATOR.tenant_id, b}


def test_a_gateway_that_was_never_asked_drops_what_it_remembers(run, gateway, purge):
    store, _ = gateway
    a, b, _ = (run(store.tenants.create(ADMIN, name, {})).id for name in "abc")
    run((directory := TenantDirectory(store.database, store.vault)).catch_up())
    following(store, directory, memory := Memory())
    purge(None, a, "a", "")
    purge(None, b, "b", "talk")
    run(directory.catch_up())
    assert (memory.purges, memory.forgotten) == ([a], [b])
    purge(ADMIN, None, "", "")
    run(directory.catch_up())
    assert memory.purges == [a, None]


def test_a_tenant_cannot_fill_the_audit_log_nor_push_out_anothers_entry(
    run, gateway, purge, monkeypatch
):
    store, _ = gateway
    monkeypatch.setattr(cache_purges, "KEPT_OWN_PURGES", 2)
    a, b = (run(store.tenants.create(ADMIN, name, {})).id for name in "ab")
    purge(ADMIN, a, "a", "")
    purge(None, b, "b", "")
    run((behind := TenantDirectory(store.database, store.vault)).catch_up())
    for session_id in "vwxyz":
        purge(None, a, "a", session_id)

    entries = run(store.log.page(AuditQuery())).data
    assert [(each.actor, each.target) for each in entries if each.action == "cache.purge"] == [
        *[("the tenant", "a")] * 2,
        ("the tenant", "b"),
        (ADMIN.name, "a"),
    ]
    assert entries[0].details["session_id"] == session_mark(behind.cache_key(a), "z").hex()
    run(behind.catch_up())
    assert behind.purges(a).closes == 5
