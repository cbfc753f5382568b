"""The choices of a prompt compute it once, and no option makes overhead exceed billed work."""

import pytest

from kvgrove.protocol import Caching, Urgency
from kvgrove_radix.cache import NoPrefixCache, PrefixCache
from kvgrove_radix.rules import Rules, Share
from tests.engine.bookkeeping import Worker
from tests.engine.driving import Driver
from tests.radix.invariants import check_cache


def choices(worker, prompt, output=1, n=128, **caching):
    return [worker.submit("a", prompt, output, group="request", **caching) for _ in range(n)]


def free_tokens(worker):
    check_cache(worker.cache, [])
    return worker.cache.pool.allocator.free_pages * 16


@pytest.mark.parametrize("prompt_tokens", [10, 1000])
@pytest.mark.parametrize("slots", [1, 8, 128])
@pytest.mark.parametrize(("kind", "store"), [(PrefixCache, False), (NoPrefixCache, True)])
def test_choices_that_store_nothing_share_the_prompt(kind, store, slots, prompt_tokens):
    worker = Worker(slots=slots, kind=kind)
    choices(worker, worker.fresh(prompt_tokens), 3, store=store)
    worker.drain()
    assert worker.forward_tokens == prompt_tokens + 127 + 128 * 2
    assert free_tokens(worker) == 8000


@pytest.mark.parametrize("prompt_tokens", [1, 40])
def test_choices_with_no_output_compute_the_prompt_once(tiny_model, prompt_tokens):
    driver = Driver(tiny_model)
    prompts, caching = [[5] * prompt_tokens] * 128, Caching(group="request")
    replies = driver.batch(prompts, caching=caching, max_tokens=0)
    assert {reply.finish.reason for reply in replies} == {"length"}
    assert replies[0].finish.computed_tokens == prompt_tokens
    assert driver.engine.stats(0).forward_tokens == prompt_tokens


def test_they_read_the_cache_and_no_other_request_reads_theirs():
    worker = Worker(slots=8)
    prefix = worker.run("a", 320).tokens[:320].tolist()
    prompt = prefix + worker.fresh(680)
    first, *_ = choices(worker, prompt, 20, store=False)
    worker.until(lambda: first.output_tokens)
    other = worker.run("a", prompt, store=False, urgency=Urgency(priority=1))
    assert (first.cached_tokens, other.cached_tokens) == (320, 320)
    worker.drain()
    assert free_tokens(worker) == 8000 - 320


@pytest.mark.parametrize(
    "share",
    [Share(max_tokens=1024), Share(max_idle_seconds=0.001), Share(session_ttl_seconds=0.001)],
)
@pytest.mark.parametrize("store", [False, True])
def test_a_tenants_limits_do_not_drop_the_prompt_between_choices(store, share):
    worker = Worker(Rules(shares={"a": share}), slots=2)
    choices(worker, worker.fresh(1000), store=store, session_id="s")
    worker.drain(lambda: worker.cache.advance(worker.steps))
    assert worker.forward_tokens == 1000 + 127


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("what", ["tenant", "session"])
def test_purges_at_every_step_cost_the_prompt_once_more_at_most(what, store):
    worker = Worker(slots=4)
    prefix = worker.run("a", 64).tokens[:64].tolist()
    choices(worker, prefix + worker.fresh(936), store=store, session_id="s")

    def purge():
        if what == "tenant" and worker.steps > 2:
            worker.cache.purge("a")
        elif session := worker.steps > 2 and worker.cache.leases.find("a", "s"):
            worker.cache.leases.close(session, "purged")

    worker.drain(purge)
    assert worker.forward_tokens <= 2 * 1000 + 127
    assert free_tokens(worker) == 8000 - 64 * (what == "session")


def test_the_others_go_on_from_a_choice_that_is_cancelled():
    worker = Worker()
    first, *_ = choices(worker, worker.fresh(1000), store=False)
    worker.step()
    worker.end(first)
    worker.drain()
    assert worker.forward_tokens == 1000 + 126


@pytest.mark.parametrize(("kind", "store"), [(PrefixCache, False), (NoPrefixCache, True)])
def test_a_request_that_stores_nothing_resumes_after_a_preemption(kind, store):
    worker = Worker(slots=1, kind=kind)
    stream = worker.submit("a", 3000, 50, store=store)
    while not stream.ended:
        worker.step()
        worker.run("a", 1, urgency=Urgency(priority=1), store=store)
    assert worker.scheduler.preemptions > 40
    assert stream.forward_tokens == 3000 + 49
    assert free_tokens(worker) == 8000


@pytest.mark.parametrize(("prompt_tokens", "output", "n"), [(1000, 100, 48), (16, 400, 24)])
@pytest.mark.parametrize("store", [False, True])
def test_choices_that_outgrow_the_pool_recompute_less_than_they_write(
    store, prompt_tokens, output, n
):
    worker = Worker(pool_tokens=3200)
    choices(worker, worker.fresh(prompt_tokens), output, n, store=store)
    worker.drain()
    assert worker.scheduler.preemptions
    assert worker.forward_tokens < 2 * (prompt_tokens + n * output)
