"""The stored values of the cache, and the rules that each gateway makes of them."""

import asyncio
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from sqlalchemy import update

from kvgrove.gateway.cache_admin.manager import share_of
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.state import LoadedModel, ServerState
from kvgrove.server.wiring import reserves_for
from kvgrove.settings import Settings, load_settings
from kvgrove_radix.rules import Rules, Share
from kvgrove_tenants.cache.values import CACHE_FIELDS
from kvgrove_tenants.cache.versions import CacheVersionRow
from kvgrove_tenants.db.audit import AuditQuery
from kvgrove_tenants.db.paging import PageQuery
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.errors import Conflict, InvalidField
from tests.gateway.wiring import wired

RESERVE, CAP = "cache_reserved_tokens", "cache_max_tokens"


@pytest.fixture
def start(start_gateway, database_url):
    """A gateway whose worker only keeps the rules that it is sent."""

    def start(pool_tokens=1000, settings=None):
        state, sent = ServerState(), []
        store, auth = start_gateway(database_url, reserves=reserves_for(Settings(), state))
        cache = wired(store, auth, settings, state=state).gateway.cache
        if pool_tokens:
            sizes = dict.fromkeys(
                ("capacity_tokens", "max_model_len", "context_tokens"), pool_tokens
            )
            info = SimpleNamespace(**sizes, state=None)
            fleet = SimpleNamespace(info=info, rules_of=lambda tenant_id: sent[-1])
            fleet.configure = lambda rules, tiers, log_position: sent.append(rules)
            fleet.sync_purges = lambda changes, log_position: None
            state.begin_warming(LoadedModel(fleet, Mock()))
            cache.start()
        return SimpleNamespace(**vars(store), directory=auth.directory, control=cache, sent=sent)

    return start


def test_a_share_has_the_defaults_of_a_tenant():
    fields = set(CACHE_FIELDS) - {"cache_max_pinned_tokens"}  # whose None, if set, is "unlimited"
    assert share_of({field: getattr(TenantConfig(), field) for field in fields}) == Share()


def test_changes_reach_this_worker_before_the_reply_and_others_at_their_next_poll(run, start):
    here, there = start(), start()
    run(here.plans.create(ROOT, "pro", {"weight": 2, CAP: 500}))
    a = run(here.tenants.create(ROOT, "a", {"plan": "pro", CAP: "unlimited"})).id
    b = run(here.tenants.create(ROOT, "b", {})).id

    run(here.plans.update(ROOT, "pro", {"weight": 3}))
    assert here.sent[-1].shares == {a: Share(weight=3)}
    run(here.cache.update(ROOT, {"policy": "lru", "tenants": {"b": {RESERVE: 64}}}))
    wanted = Rules("lru", shares={a: Share(weight=3), b: Share(reserved_tokens=64)})
    run(there.directory.catch_up())
    assert here.sent[-1] == there.sent[-1] == there.control.rules == start().sent[-1] == wanted
    run(there.tenants.delete(ROOT, "a"))
    assert there.sent[-1].shares.keys() == {b}


def test_rules_are_sent_only_for_a_change_and_before_a_new_tenants_first_request(run, start):
    gateway = start()
    run(gateway.tenants.create(ROOT, "plain", {}))
    run(gateway.tenants.update(ROOT, "plain", {"tokens_per_minute": 5}))
    assert len(gateway.sent) == 1
    capped = run(gateway.tenants.create(ROOT, "capped", {CAP: 100})).id
    limit = gateway.control.context_limit(gateway.directory.keyless_caller(capped))
    assert (limit.tokens, gateway.sent[-1].shares[capped].max_tokens) == (96, 100)


def test_rest_beats_the_start_until_it_is_reset(run, start, tmp_path):
    (tmp_path / "a.toml").write_text("session_branches = 3\neviction_policy = 'lru'")
    variables = {"KVGROVE_MAX_PINNED_FRACTION": "0.1"}
    settings = load_settings(
        {"eviction_policy": "weighted_lru"}, variables, str(tmp_path / "a.toml")
    )
    first = start(settings=settings)
    assert list(first.control.settings().sources.values()) == ["flag", "variable", "file"]
    run(first.cache.update(ROOT, {"policy": "elastic", "max_pinned_fraction": 0}))

    later = start(settings=settings)
    assert later.sent[-1] == Rules("elastic", max_pinned_fraction=0, session_branches=3)
    assert list(later.control.settings().sources.values()) == ["rest", "rest", "file"]
    run(later.cache.update(ROOT, {"policy": None}))
    assert later.sent[-1] == Rules("weighted_lru", max_pinned_fraction=0, session_branches=3)


def test_a_later_releases_settings_have_no_effect_and_are_kept(run, start):
    async def write(gateway):
        await gateway.cache.update(ROOT, {"policy": "lru"})
        async with gateway.database.writing() as session:
            stored = '{"policy": "psychic", "tiers": 2}'
            await session.execute(update(CacheVersionRow).values(settings_json=stored))

    run(write(start()))
    gateway = start()
    assert gateway.sent[-1] == Rules()
    run(gateway.cache.update(ROOT, {"policy": "lru"}))
    assert run(gateway.cache.page(PageQuery())).data[0].changes[0].before == {"policy": "psychic"}


def test_a_refused_change_leaves_nothing(run, start):
    gateway = start()
    run(gateway.tenants.create(ROOT, "a", {}))
    log = run(gateway.log.page(AuditQuery()))
    for more, refusal in [
        ({"tenants": {"a": {"weight": 2}, "nobody\0": {}}}, InvalidField),
        ({"tenants": {"a": {RESERVE: 1001}}}, InvalidField),
        ({"tenants": {"a": {"weight": 2}}, "if_version": 1}, Conflict),
    ]:
        with pytest.raises(refusal):
            run(gateway.cache.update(ROOT, {"policy": "lru", **more}))
    run(gateway.cache.update(ROOT, {"policy": None, "if_version": 0}))
    assert (start().sent, run(gateway.log.page(AuditQuery()))) == ([Rules()], log)
    assert run(gateway.cache.page(PageQuery())).data == []


def test_a_revert_brings_back_the_rules_of_any_version(run, start):
    gateway, rng = start(), random.Random(4)
    run(gateway.plans.create(ROOT, "p", {}))
    run(gateway.tenants.create(ROOT, "a", {"plan": "p"}))
    run(gateway.tenants.create(ROOT, "b", {"weight": 7}))
    run(gateway.tenants.update(ROOT, "a", {"tokens_per_minute": 5}))
    history = {0: gateway.control.rules}
    for step in range(24):
        values = {rng.choice(["weight", RESERVE, "max_sessions"]): rng.choice([None, 2, 300])}
        version = rng.choice(list(history))
        if step % 4 == 0:
            run(gateway.tenants.update(ROOT, "b", values))
        elif step % 4 == 1:
            run(gateway.plans.update(ROOT, "p", values))
        elif step % 4 == 2:
            changes = {"policy": rng.choice([None, "lru"]), "tenants": {"a": values}}
            run(gateway.cache.update(ROOT, changes))
        else:
            run(gateway.cache.revert(ROOT, version))
            assert gateway.control.rules == history[version]
        rules = gateway.control.rules
        assert history.setdefault(gateway.directory.cache_version, rules) == rules

    assert len(history) > 12
    run(gateway.tenants.delete(ROOT, "b"))
    run(gateway.cache.revert(ROOT, 0))
    assert gateway.sent[-1] == Rules()
    assert run(gateway.tenants.get("a")).own == {"tokens_per_minute": 5}
    first = run(gateway.cache.page(PageQuery(limit=5)))
    rest = run(gateway.cache.page(PageQuery(cursor=first.next_cursor)))
    versions = [each.version for each in first.data + rest.data]
    assert versions == list(range(gateway.directory.cache_version, 0, -1))


def test_every_way_to_raise_reserves_is_checked_against_pool_and_cap(run, start):
    gateway = start()
    tenants, plans = gateway.tenants, gateway.plans
    run(plans.create(ROOT, "p", {RESERVE: 300}))
    for name, values in {"a": {"plan": "p"}, "b": {"plan": "p", CAP: 400}, "c": {}}.items():
        run(tenants.create(ROOT, name, values))
    run(tenants.create(ROOT, "d", {"plan": "p", RESERVE: 0}))
    run(tenants.update(ROOT, "c", {RESERVE: 400}))
    run(tenants.update(ROOT, "c", {RESERVE: None}))
    run(tenants.create(ROOT, "e", {RESERVE: 250}))

    for change, problem in [
        (tenants.create(ROOT, "f", {RESERVE: 151}), "1001 .* 1000 tokens: 850 .* adds 151"),
        (tenants.create(ROOT, "f", {"plan": "p"}), "up to 1150"),
        (tenants.update(ROOT, "c", {"plan": "p"}), "up to 1150"),
        (tenants.update(ROOT, "d", {RESERVE: None}), "up to 1150"),
        (plans.update(ROOT, "p", {RESERVE: 376}), "up to 1002"),
        (gateway.cache.revert(ROOT, 1), "up to 1250"),
        (tenants.create(ROOT, "f", {RESERVE: 2, CAP: 1}), "tenant 'f' would be 2"),
        (tenants.update(ROOT, "a", {CAP: 299}), "tenant 'a' would be 300"),
        (plans.update(ROOT, "p", {RESERVE: 401}), "tenant 'b' would be 401"),
        (plans.create(ROOT, "q", {RESERVE: 2, CAP: 1}), "plan 'q' would be 2"),
    ]:
        with pytest.raises(InvalidField, match=problem):
            run(change)
    run(gateway.cache.update(ROOT, {"tenants": {"a": {RESERVE: 700}, "e": {RESERVE: None}}}))


def test_of_changes_that_fit_only_alone_one_is_made(run, start):
    gateways = [start(), start()]

    async def together():
        calls = [gateways[n % 2].tenants.create(ROOT, str(n), {RESERVE: 600}) for n in range(4)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(each, InvalidField) for each in run(together())) == 3


def test_a_smaller_pool_warns_and_takes_only_changes_that_add_nothing(run, start, caplog):
    run(start().tenants.create(ROOT, "a", {RESERVE: 1000}))
    smaller = start(400)
    assert "reserve 1000 tokens, and the KV pool holds 400. Each gets 40%" in caplog.text
    run(smaller.tenants.update(ROOT, "a", {RESERVE: 800, "weight": 2}))
    run(smaller.tenants.create(ROOT, "b", {}))
    with pytest.raises(InvalidField, match="up to 801"):
        run(smaller.tenants.update(ROOT, "b", {RESERVE: 1}))

    loading = start(None)
    run(loading.tenants.create(ROOT, "c", {"weight": 2}))
    with pytest.raises(Refusal) as refused:
        run(loading.tenants.update(ROOT, "c", {RESERVE: 1}))
    assert refused.value.cause is Cause.LOADING
