import random
from itertools import islice

import pytest

from kvgrove_radix.policies.adaptive import history
from kvgrove_radix.policies.adaptive.curves import BAND_ENDS, BANDS, worths_of
from kvgrove_radix.policies.adaptive.visit import Part, Visit
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.radix.driving import new_cache
from tests.radix.invariants import check_cache
from tests.radix.traffic import Traffic, block_cache, replay

SHAPES = {
    "zipf": lambda traffic: traffic.zipf(),
    "drifting": lambda traffic: traffic.zipf(drift=0.1),
    "sliding": lambda traffic: traffic.window(),
    "scanning": lambda traffic: traffic.phases(100, traffic.zipf(100), traffic.scan()),
}


def take(shape, requests):
    return list(islice(shape, requests))


def gain(requests, pages):
    adaptive, lru = (replay(block_cache(pages, name), requests) for name in ("adaptive", "lru"))
    return adaptive / lru


def trusts(cache):
    return cache.pool.policy.verdict.trusts_learning


@pytest.mark.parametrize("pages", [80, 250, 700])
@pytest.mark.parametrize("shape", SHAPES)
def test_it_keeps_the_hits_of_lru(shape, pages):
    assert gain(take(SHAPES[shape](Traffic(pages)), 600), pages) >= 0.97


@pytest.mark.parametrize("shape", [Traffic.agents, Traffic.documents])
def test_it_beats_lru_where_requests_show_what_will_return(shape):
    assert gain(take(shape(Traffic(7)), 700), 100) > 1.08


def test_it_falls_back_when_the_traffic_changes_and_returns_when_it_would_win():
    traffic, cache = Traffic(3), block_cache(100, "adaptive")
    # This teaches it to drop new pages first, which is the worst choice for a sliding set.
    lesson = traffic.mix(traffic.loop(90), traffic.scan())
    replay(cache, take(lesson, 400))
    assert trusts(cache)
    verdicts = []
    for request in take(traffic.window(10, 0.4), 100):
        replay(cache, [request])
        verdicts.append(trusts(cache))
    assert not all(verdicts)
    replay(cache, take(lesson, 300))
    assert trusts(cache)


def share_pool(requests, **shares):
    """Two tenants take turns. Returns the cache and the hits of each."""
    cache, hits = block_cache(100, "adaptive", **shares), {"a": 0, "b": 0}
    for pair in requests:
        for name, request in zip("ab", pair, strict=True):
            hits[name] += replay(cache, [request], name)
    return cache, hits


def test_a_tenant_that_never_reuses_neither_flushes_nor_misleads_another():
    traffic = Traffic(4)
    _, hits = share_pool(take(zip(traffic.loop(70), traffic.scan(), strict=True), 400))
    assert hits["a"] > 0.75 * 400 * 5


def test_a_reserve_is_kept_however_little_it_is_worth():
    traffic = Traffic(4)
    requests = take(zip(traffic.loop(120), traffic.scan(), strict=True), 300)
    cache, _ = share_pool(requests, b=Share(reserved_tokens=40))
    replay(cache, take(traffic.loop(120), 30))
    assert trusts(cache)
    assert cache.accounts["b"].used_pages == 40


def test_the_heavier_of_two_like_tenants_hits_more():
    requests = take(zip(Traffic(5).zipf(100), Traffic(5).zipf(100), strict=True), 400)
    cache, hits = share_pool(requests, b=Share(weight=8))
    assert trusts(cache)
    assert hits["b"] > 1.3 * hits["a"]


def test_it_learns_inside_a_cap_while_the_pool_has_room():
    cache = block_cache(1000, "adaptive", a=Share(max_tokens=100))
    assert replay(cache, take(Traffic(6).loop(120), 200)) > 300


def test_it_learns_after_taking_over_a_filled_cache():
    cache, loop = block_cache(100, "lru"), Traffic(6).loop(120)
    assert replay(cache, take(loop, 50)) == 0
    cache.configure(Rules("adaptive"))
    assert replay(cache, take(loop, 200)) > 300
    check_cache(cache, [])


def serve(cache, requests):
    """As the scheduler does: requests overlap, and replies grow by the page and are stored."""
    rng, running, hits = random.Random(0), [], 0
    for request in requests:
        prompt = [symbol for symbol in request for _ in range(24)]
        tokens = as_tokens(prompt + [rng.getrandbits(30)] * rng.randint(1, 50))
        handle = cache.acquire(cache.open(Namespace("a")), tokens[: len(prompt)])
        hits += handle.matched_tokens
        cache.publish(handle, tokens, len(prompt))
        running.append((handle, tokens))
        if len(running) == 2:
            handle, tokens = running.pop(0)
            for length in [*range(handle.asked_tokens, len(tokens), 16), len(tokens)]:
                assert cache.grow(handle, length) is None
                cache.publish(handle, tokens, length)
            cache.release(handle)
            cache.close(handle.request)
    check_cache(cache, [handle for handle, _ in running])
    return hits


def test_it_beats_lru_on_a_sample_of_real_pages(monkeypatch):
    monkeypatch.setattr(history, "SAMPLED_POOL_PAGES", 70)
    requests = take(Traffic(8).documents(), 600)
    adaptive, lru = (serve(new_cache(210, 16, policy=p), requests) for p in ("adaptive", "lru"))
    assert adaptive > 1.05 * lru


def test_what_it_remembers_is_bounded():
    cache, scan = block_cache(20, "adaptive"), Traffic(9).scan()
    for number in range(100):
        replay(cache, take(scan, 3), f"gone-{number}")
        cache.forget(f"gone-{number}")
    policy = cache.pool.policy
    assert 0 < sum(map(len, policy.history._tables)) == policy.history.pages <= 32 * 20
    assert len(policy._learners) < 10


def test_worth_is_the_best_rate_over_every_age_at_which_to_give_up():
    rng = random.Random(1)
    hazards = [rng.random() ** 4 for _ in range(BANDS)]
    edges = [0, *BAND_ENDS]
    for first, worth in enumerate(worths_of(hazards)):
        waiting, hits, held, rates = 1.0, 0.0, 0.0, []
        for band in range(first, BANDS):
            hits += waiting * hazards[band]
            held += waiting * (1 - hazards[band] / 2) * (edges[band + 1] - edges[band])
            waiting *= 1 - hazards[band]
            rates.append(hits / held)
        assert worth == pytest.approx(max(rates))


def test_a_shared_system_prompt_is_not_taken_for_a_conversation():
    visit = Visit.after(None, 0, 14)
    for _ in range(3):
        visit = Visit.after(visit, 10, 14)
    assert visit.turn == 0
    parts = [visit.stretch_before(depth).kind[0] for depth in (10, 11, 13, 14)]
    assert parts == [Part.BRANCH, Part.BODY, Part.BODY, Part.TAIL]
    assert Visit.after(visit, 13, 20).turn == 1
