import io

import msgspec
import pytest

from kvgrove.simulation.answer import Question
from kvgrove.simulation.report import simulate
from kvgrove.simulation.traces.files import read_trace, trace_lines
from kvgrove.simulation.traces.lines import numbered_lines
from kvgrove.simulation.traces.server import ModelState, Server
from kvgrove.simulation.traces.setting import Setting, TenantSetting, difference
from kvgrove.simulation.traces.trace import Extend, Purge, Unpin
from kvgrove_radix.rules import Rules, Share
from kvgrove_tenants.cache.values import CACHE_FIELDS, SETTINGS, CacheChanges
from tests.simulation.traces import neighbours, request, span, token_trace


def ask(events, rules, capacity=128, **question):
    trace = token_trace(*events, capacity_tokens=capacity, rules=rules)
    everything = {"ceiling": True, "curve": True, "recommendation": True}
    return simulate(trace, Question(**{"capacity_tokens": capacity, **everything, **question}))


def test_now_then_the_ceiling_and_the_curve():
    setting = Setting(policy="elastic", tenants={"quiet": TenantSetting(cache_reserved_tokens=40)})
    result = ask(neighbours(), Rules("lru"), setting=setting)
    quiet = result.tenants["quiet"]
    assert (quiet.hit_rate_now, quiet.hit_rate, quiet.hit_rate_optimal) == (0, 160 / 198, 160 / 198)
    assert (quiet.prefill_amplification_now, quiet.prefill_amplification) == (198 / 38, 1)
    assert (result.policy, result.requests, result.hit_rate) == ("elastic", 54, 160 / 1734)
    curve = ask(neighbours(), Rules("lru")).curve
    assert [(point.capacity_tokens, point.tenants["quiet"] > 0) for point in curve] == [
        (32, False),
        (64, False),
        (128, False),
        (256, False),
        (512, True),
    ]


def test_the_recommendation_saves_the_quiet_tenant_and_replays_as_it_says():
    advice = ask(neighbours(), Rules("lru")).recommendation
    assert advice.tenants["quiet"] == 160 / 198
    msgspec.convert(msgspec.to_builtins(advice.setting), CacheChanges)
    assert ask(neighbours(), Rules("lru"), setting=advice.setting).hit_rate == advice.hit_rate


def test_a_search_that_is_out_of_time_says_so():
    trace = token_trace(*neighbours(), capacity_tokens=128, rules=Rules("lru"))
    result = simulate(trace, Question(capacity_tokens=128, recommendation=True), lambda: False)
    assert result.recommendation.setting == Setting()
    assert "in the time allowed" in result.notes[0]


def test_nothing_is_recommended_when_nothing_is_better():
    result = ask(neighbours(), Rules("lru"), capacity=4096)
    assert result.recommendation.setting == Setting()
    assert result.recommendation.hit_rate == result.hit_rate_now > 0


def test_a_recommendation_gives_up_no_reserve_however_much_that_would_gain():
    loop = [request(span(100 * (turn % 3), 32)) for turn in range(12)]
    rules = Rules("hard_partition", shares={"absent": Share(reserved_tokens=96)})
    result = ask(loop, rules, setting=Setting(policy="lru"))
    assert (result.hit_rate_now, result.hit_rate) == (0, 9 * 31 / 384)
    assert result.recommendation.setting == Setting(policy="elastic")


def test_a_setting_that_patch_would_refuse_is_not_recommended_however_well_it_does():
    quiet = TenantSetting(cache_reserved_tokens=48, cache_max_tokens=40)
    setting = Setting(policy="elastic", tenants={"quiet": quiet})
    result = ask(neighbours(), Rules("lru"), setting=setting)
    assert result.hit_rate > result.hit_rate_now
    assert result.recommendation.setting.tenants.get("quiet") != quiet


def test_a_longer_ttl_is_recommended_for_sessions_that_come_back_late():
    turns = [request(span(0, 20 + turn), session="s", at=100 * turn) for turn in range(4)]
    advice = ask(turns, Rules(shares={"a": Share(session_ttl_seconds=60)})).recommendation
    assert advice.setting == Setting(tenants={"a": TenantSetting(session_ttl_seconds=240)})


def test_an_empty_trace_has_an_answer():
    result = ask([], Rules())
    assert (result.hit_rate, result.tenants, result.recommendation.setting) == (0, {}, Setting())
    assert result.notes == ["The trace has no requests, so every hit rate is 0."]


def test_what_a_server_would_refuse_is_noted():
    tenants = {"a": TenantSetting(cache_reserved_tokens=200, cache_max_tokens=8)}
    refused, oversold, above_cap = ask(
        [request(span(0, 9))], Rules(), setting=Setting(tenants=tenants)
    ).notes
    assert "limit: 1." in refused
    assert "200 tokens, and the pool holds 128" in oversold
    assert "above its cap" in above_cap


def test_a_setting_has_the_fields_that_patch_has():
    beyond_the_pool = ("max_lease_seconds", "cache_max_tier_tokens", "persist_cache")
    assert {*TenantSetting.__struct_fields__, *beyond_the_pool} == set(CACHE_FIELDS)
    assert set(Setting.__struct_fields__) == {*SETTINGS, "tenants"}


FULL = Rules("lru", Share(), {"a": Share(2.0, 8, 64, 16, 5.0, 6.0, 7)}, 0.25, 3)


@pytest.mark.parametrize(
    ("before", "after"), [(Rules(), FULL), (FULL, Rules(shares={"a": Share()}))]
)
def test_a_difference_leads_from_one_set_of_rules_to_the_other(before, after):
    assert difference(before, after).applied_to(before) == after


def test_a_trace_is_read_back_as_it_was_written():
    facts = {"salt": "x", "session": "s", "pin": "p", "store": False, "counted": False}
    trace = token_trace(
        request(span(0, 9), [9], at=1.5, leases=((4, 2.0),), cached_tokens=0, **facts),
        request(span(0, 9), [9], running_seconds=0.25, uncomputed_tokens=1, snapshots=(4,)),
        Purge(),
        Purge(tenant="a", session="s"),
        Unpin(tenant="", pin="p"),
        Extend(tenant="a", session="s", seconds=3),
        capacity_tokens=64,
        rules=FULL,
        server=Server(
            replicas=2, cache_max_tier_tokens={"a": 8}, state=ModelState(recurrent_pages=1)
        ),
    )
    data = b"".join(trace_lines(trace))
    assert data.count(b'"type":"block"') == 1
    assert read_trace(numbered_lines(io.BytesIO(data))) == trace
