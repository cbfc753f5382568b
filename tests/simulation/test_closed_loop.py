"""Conversations, speeds, preemption, tiers and replicas in a replay."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from msgspec import structs

from kvgrove.simulation.replay import Replay, Traffic, replay, replay_unbounded
from kvgrove.simulation.speed import Speed, fit_speed
from kvgrove.simulation.traces.server import ModelState, Server
from kvgrove.simulation.traces.trace import Purge
from kvgrove.simulation.turns import find_turns
from kvgrove_radix.rules import Rules
from tests.simulation.traces import request, span, token_trace

LRU = Rules("lru")
SPEED = Speed(step_seconds=0.01, token_seconds=0.001)


def conversation(number, turns=4, first_tokens=64, **facts):
    """A turn takes a second, adds 8 tokens to a reply of 8, and follows a pause of 2 seconds."""
    for turn in range(turns):
        tokens = span(10_000 * number, first_tokens + 16 * turn + 8)
        yield request(tokens[:-8], tokens[-8:], at=3 * turn, running_seconds=1, **facts)


def together(*conversations, **server):
    events = sorted((each for turns in conversations for each in turns), key=lambda e: e.at_seconds)
    return token_trace(*events, server=Server(**server))


def run(trace, capacity_tokens, speed=SPEED):
    replaying = Replay(replace(Traffic.of(trace), speed=speed), capacity_tokens, LRU)
    return replaying.run().total, replaying.served


def followed(*events):
    """For each event, the index of the one that it follows. They overlap a long request."""
    turns = find_turns(token_trace(request([1], tenant="other", running_seconds=99), *events))[1:]
    return [turn.follows and turns.index(turn.follows) for turn in turns]


def test_a_turn_follows_the_ended_one_whose_prompt_it_extends():
    system = span(0, 40)
    first = request([*system, *span(100, 20)], at=1, running_seconds=1)
    retold = request([*system, *span(100, 16), *span(200, 20)], at=3)
    assert followed(first, retold) == [None, 0]
    assert followed(first, structs.replace(retold, at_seconds=1.5)) == [None, None]
    assert followed(first, structs.replace(retold, tenant="b")) == [None, None]
    assert followed(first, structs.replace(first, at_seconds=3)) == [None, None]
    assert followed(first, request([*system, *span(300, 40)], at=3)) == [None, None]


def test_a_session_orders_its_turns_and_its_end_whatever_their_prompts():
    turns = [request(span(100 * at, 9), at=at, session="s") for at in (1, 2)]
    assert followed(*turns, Purge(at_seconds=3, tenant="a", session="s")) == [None, 0, 1]


@pytest.mark.parametrize("step_seconds", [0.01, 1.0])
def test_a_turn_comes_its_recorded_pause_after_the_simulated_reply(step_seconds):
    _, served = run(together(conversation(0), conversation(1)), 4096, Speed(step_seconds, 0.0))
    own = [each for each in served if each.request.symbols()[0] == 0]
    assert [each.hit_tokens for each in own] == [0, 72, 88, 104]
    for earlier, turn in pairwise(own):
        assert earlier.ended_at_seconds - earlier.sent_at_seconds == pytest.approx(9 * step_seconds)
        assert turn.sent_at_seconds - earlier.ended_at_seconds == pytest.approx(2)


def test_requests_that_were_sent_one_at_a_time_stay_so_on_a_slower_server():
    events = [request(span(100 * at, 9), [0] * 9, at=at, running_seconds=0.9) for at in range(4)]
    _, served = run(token_trace(*events), 4096, Speed(1.0, 0.0))
    assert [each.sent_at_seconds for each in served] == pytest.approx([0, 10.1, 20.2, 30.3])


def test_the_speed_that_made_a_trace_is_found_from_it_despite_a_stall():
    chance = random.Random(0)
    events = [
        request(
            span(1000 * number, chance.randint(10, 400)),
            [0] * chance.randint(1, 200),
            at=number,
            running_seconds=2,
        )
        for number in range(60)
    ]
    _, served = run(token_trace(*events), 10**6)
    recorded = [
        structs.replace(each.request, running_seconds=each.ended_at_seconds - each.sent_at_seconds)
        for each in served
    ]
    recorded.append(request([1], at=1000, running_seconds=60))
    assert fit_speed(token_trace(*recorded)) == pytest.approx(SPEED, rel=0.1)


def test_what_a_preemption_loses_is_amplification_though_no_hit_is_lost():
    events = [request(span(100 * i, 12), span(50, 40), running_seconds=1) for i in range(2)]
    trace = token_trace(*events)
    (ample, _), (tight, _) = run(trace, 128), run(trace, 64)
    least = replay_unbounded(trace).total
    assert ample.hit_tokens == tight.hit_tokens == 0
    assert ample.amplification_over(least) == 1 < tight.amplification_over(least)


def test_a_tier_gives_back_whole_pages_within_its_tenants_limit():
    def hit_tokens(**server):
        return run(together(*map(conversation, range(6)), **server), 128)[0].hit_tokens

    everything = 6 * (72 + 88 + 104)
    assert hit_tokens(host_cache_tokens=4096) == everything > hit_tokens()
    assert hit_tokens(host_cache_tokens=128, disk_cache_tokens=4096) == everything
    assert hit_tokens(host_cache_tokens=4096, cache_max_tier_tokens={"a": 0}) < everything


def test_the_router_keeps_each_conversation_on_its_replica():
    def amplification(**server):
        trace = together(*map(conversation, range(4)), replicas=3, **server)
        return run(trace, 256)[0].amplification_over(replay_unbounded(trace).total)

    assert amplification() == 1 < amplification(routing_policy="round_robin")


def test_every_replica_gets_what_is_published():
    published = request(span(0, 32), tenant="", counted=False)
    asking = [request(span(0, 40), tenant=name, at=1) for name in "abc"]
    server = Server(replicas=3, routing_policy="round_robin")
    _, served = run(token_trace(published, *asking, server=server), 256)
    assert sorted((each.replica, each.hit_tokens) for each in served) == [(0, 32), (1, 32), (2, 32)]


def test_a_long_trace_takes_longer_strides_and_hits_the_same(monkeypatch):
    traffic = Traffic.of(together(*map(conversation, range(4))))
    exact = replay(traffic, 4096, LRU)
    assert traffic.stride == 1
    monkeypatch.setattr("kvgrove.simulation.replay._CHUNKS", 1)
    monkeypatch.setattr("kvgrove.simulation.replay._CHUNKS_PER_EVENT", 2)
    assert traffic.stride == 5
    assert replay(traffic, 4096, LRU) == exact


def test_the_router_passes_over_a_longer_match_that_has_no_snapshot():
    def hit_tokens(state):
        system = span(0, 16)
        longer = request([*system, *span(100, 48)], running_seconds=1)
        marked = request([*system, *span(200, 400)], snapshots=(16,), running_seconds=1)
        asking = request([*system, *span(100, 24), 999], at=9, running_seconds=1)
        server = Server(replicas=2, state=state)
        return run(token_trace(longer, marked, asking, server=server), 4096)[1][-1].hit_tokens

    assert (hit_tokens(None), hit_tokens(ModelState(recurrent_pages=2))) == (40, 16)


@pytest.mark.parametrize(("other_output_tokens", "hit_tokens"), [(1, 40), (400, 20)])
def test_a_history_prefill_runs_only_if_its_replica_is_idle(other_output_tokens, hit_tokens):
    history = request(span(0, 40), at=1.1, running_seconds=0.1, background=True, counted=False)
    events = [
        request(span(0, 20), [999], running_seconds=1),
        request([1], [0] * other_output_tokens, tenant="b", running_seconds=1),
        history,
        request(span(0, 50), at=9, running_seconds=1),
    ]
    assert run(token_trace(*events), 4096)[1][-1].hit_tokens == hit_tokens


def test_sessions_that_wait_their_turn_compute_less_and_end_sooner():
    def replayed(wait_seconds):
        conversations = [conversation(each, turns=12, first_tokens=800) for each in range(8)]
        trace = together(*conversations, max_session_wait_seconds=wait_seconds)
        traffic = replace(Traffic.of(trace), speed=Speed(0.01, 0.005))
        replaying = Replay(traffic, 4096, Rules())
        amplification = replaying.run().total.amplification_over(replay_unbounded(trace).total)
        assert len(replaying.served) == 8 * 12
        return amplification, replaying.served[-1].ended_at_seconds

    (thrashing, thrashing_seconds), (in_turn, in_turn_seconds) = replayed(0), replayed(300)
    assert in_turn < thrashing / 2
    assert in_turn_seconds < thrashing_seconds
