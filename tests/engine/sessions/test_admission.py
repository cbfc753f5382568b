"""Session admission, on the real scheduler and cache with a made-up clock."""

import math

import pytest

from kvgrove.bench.sessions import Turn, working_set_tokens
from kvgrove.bench.workloads import Request
from kvgrove.protocol import Urgency
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.state import StateSize
from tests.engine.sessions.agents import PAGE_TOKENS, Replay, script

AGENTS = script(sessions=16, requests=14, speedup=1000)
WORKING_SET = working_set_tokens(AGENTS)
OFF = {"session_wait_seconds": 0}


def one_off(count, tokens, prefix=(), pause_seconds=0.0):
    """One client that sends unrelated prompts."""
    prompts = ([*prefix, *[1000 + n] * tokens] for n in range(count))
    return [[Turn(pause_seconds, Request([], 4, prompt=each), "") for each in prompts]]


def parking(**options):
    replay = Replay(WORKING_SET / 2, **options).add(AGENTS)
    return replay.run(until=lambda: replay.scheduler.sessions.parked_sequences > 3)


@pytest.fixture(scope="module")
def ample():
    return Replay(2 * WORKING_SET).add(AGENTS).run()


@pytest.fixture(scope="module")
def thrashing():
    return Replay(WORKING_SET / 2, **OFF).add(AGENTS).run()


@pytest.mark.parametrize(
    ("policy", "has_header"), [("elastic", False), ("elastic", True), ("adaptive", False)]
)
def test_in_half_the_memory_sessions_take_turns_and_do_not_thrash(
    ample, thrashing, policy, has_header
):
    replay = Replay(WORKING_SET / 2, Rules(policy)).add(AGENTS, has_header=has_header).run()
    assert replay.amplification() < 1.5 < 2.5 < thrashing.amplification()
    assert replay.mean_session_seconds < 1.4 * ample.mean_session_seconds
    assert replay.now < thrashing.now


def test_a_session_of_a_model_with_state_is_as_large_as_its_pages_and_snapshots():
    state = StateSize(PAGE_TOKENS, recurrent_pages=40, chunk_tokens=512)
    replay = Replay(WORKING_SET, state=state).add(AGENTS).run()
    without = Replay(WORKING_SET, state=state, **OFF).add(AGENTS).run()
    assert replay.amplification() < 1.5 < 2 < without.amplification()


def test_with_ample_memory_every_step_is_as_without_admission(ample):
    assert ample.plans == Replay(2 * WORKING_SET, **OFF).add(AGENTS).run().plans


def test_a_prefix_that_sessions_share_counts_once():
    system = [7] * 6000
    agents = [
        [
            Turn(0.01, Request([], 4, prompt=[*system, *[100 + n] * (40 * turn)]), "")
            for turn in range(1, 6)
        ]
        for n in range(12)
    ]
    assert Replay(11_000).add(agents).run().parked_seconds() == 0


def test_one_off_traffic_is_scheduled_as_without_admission():
    (turns,) = one_off(120, 300, prefix=[7] * 500)
    clients = [turns[first::20] for first in range(20)]
    assert Replay(4000).add(clients).run().plans == Replay(4000, **OFF).add(clients).run().plans


def test_sessions_whose_pauses_cost_more_than_recomputing_are_not_parked():
    slow = script(sessions=8, requests=6, speedup=1)
    assert Replay(working_set_tokens(slow) / 2).add(slow).run().parked_seconds() == 0


def test_no_wait_is_longer_than_the_setting():
    replay = Replay(WORKING_SET / 4, session_wait_seconds=0.5).add(AGENTS).run()
    assert replay.parked_seconds() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("urgency", [Urgency(deadline_seconds=200), Urgency(priority=1)])
def test_a_near_deadline_or_a_higher_priority_is_never_parked(urgency):
    replay = parking().add(script(sessions=2, requests=4, sample=1), urgency=urgency).run()
    urgent = [each for each in replay.ended if each.urgency == urgency]
    assert [each.parked_seconds for each in urgent] == [0] * 8


def test_a_small_request_passes_the_sessions_that_wait():
    replay = parking().add(one_off(3, 100)).run()
    assert [each.parked_seconds for each in replay.ended if each.prompt_tokens == 100] == [0] * 3


def test_a_tenants_sessions_neither_park_nor_evict_a_tenant_inside_its_share():
    modest = script(sessions=2, requests=14, sample=1)
    replay = Replay(WORKING_SET / 2).add(AGENTS, "busy").add(modest, "modest").run()
    assert replay.parked_seconds("modest") == 0 < replay.parked_seconds("busy")
    assert replay.amplification("modest") < 1.05


@pytest.mark.parametrize(
    ("share", "fraction"), [(Share(weight=3), 3 / 4), (Share(max_tokens=WORKING_SET // 4), 1 / 4)]
)
def test_tenants_keep_sessions_resident_by_their_shares(share, fraction):
    replay = Replay(WORKING_SET, Rules(shares={"a": share}))
    replay.add(AGENTS, "a").add(script(sessions=16, requests=14, speedup=1000, sample=1), "b")
    replay.run(until=lambda: replay.session_seconds)
    pool_pages = replay.cache.accounts.capacity_pages
    assert replay.cache.accounts["a"].used_pages / pool_pages == pytest.approx(fraction, abs=0.08)
    assert replay.run().amplification() < 1.5


def test_a_parked_request_can_be_cancelled():
    scheduler = parking().scheduler
    (tenant,) = scheduler.sessions.tracker.tenants.values()
    for sequence in [*tenant.parked, *scheduler.waiting, *scheduler.running]:
        scheduler.end(sequence)
    assert (scheduler.sessions.parked_sequences, tenant.account.open_requests) == (0, 0)
    assert (scheduler.plan().chunks, scheduler.sessions.wakes_at) == ([], math.inf)


@pytest.mark.parametrize("purges", [False, True])
def test_all_that_was_learnt_goes_with_a_purge_or_with_time(purges):
    replay = parking()
    sessions = replay.scheduler.sessions
    (tenant,) = sessions.tracker.tenants.values()
    replay.run()
    assert sessions.resident_sessions > 0
    if purges:
        sessions.forget("0")
    else:
        replay.cache.advance(replay.now + 5000)
        replay.scheduler.plan()
    assert (sessions.tracker.tenants, tenant.resident_pages, tenant.outside_pages) == ({}, 0, 0)
