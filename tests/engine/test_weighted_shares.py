"""With nothing set but weights, no tenant keeps more than its share from one that wants it."""

import random
from collections import Counter
from itertools import count

import pytest

from kvgrove.engine.scheduling.pages import FairPageRules
from kvgrove.protocol import PromptLease, Urgency
from kvgrove_radix.accounting import needs
from kvgrove_radix.accounting.pool import RECENT_SECONDS
from kvgrove_radix.policies.elastic import ElasticPolicy
from kvgrove_radix.rules import NO_PIN_LIMIT, Rules, Share
from tests.engine.bookkeeping import PAGE_TOKENS, Worker, weights

OPERATOR = ""
_sessions = count()
FLOODS = {
    "plain": dict,
    "sessions": lambda: {"session_id": str(next(_sessions))},
    "one session": lambda: {"session_id": "s"},
    "markers": lambda: {"leases": (PromptLease(500, 86400),)},
}


def flood(worker, tenant, kind, requests=20, at_once=1):
    for _ in range(requests // at_once):
        for _ in range(at_once):
            worker.submit(tenant, 500, 2, **FLOODS[kind]())
        worker.drain()


# Cached pages


@pytest.mark.parametrize("kind", FLOODS)
@pytest.mark.parametrize("policy", ["elastic", "weighted_lru", "hard_partition", "adaptive"])
def test_leases_do_not_add_to_a_share(policy, kind):
    worker = Worker(weights(policy, b=100))
    prompt = worker.run("b", 1000).tokens[:1000]
    for _ in range(2):
        flood(worker, "a", kind)
        assert worker.run("b", prompt).cached_tokens == 999


@pytest.mark.parametrize("kind", ["plain", "sessions"])
@pytest.mark.parametrize("at_once", [1, 40])
@pytest.mark.parametrize(("weight", "tokens"), [(1, 3900), (100, 5900)])
def test_no_flood_takes_recent_pages_inside_a_share(weight, tokens, at_once, kind):
    worker = Worker(weights(b=weight), step_tokens=8192)
    prompt = worker.run("b", tokens).tokens[:tokens]
    flood(worker, "a", kind, 40, at_once)
    assert worker.run("b", prompt).cached_tokens == tokens - 1


def test_streams_that_grow_do_not_take_them_either():
    worker = Worker()
    prompt = worker.run("b", 3000).tokens[:3000]
    worker.top_up(30, "a", 10, 300)
    worker.drain()
    assert worker.run("b", prompt).cached_tokens == 2999


def test_tenants_that_all_want_more_get_the_pool_by_weight():
    worker = Worker(weights(a=1, b=3, c=4))
    for _ in range(15):
        for tenant, kind, requests in [
            ("a", "sessions", 8),
            ("b", "plain", 2),
            ("c", "markers", 1),
        ]:
            flood(worker, tenant, kind, requests)
    used = [worker.used_tokens(tenant) for tenant in "abc"]
    assert used == pytest.approx([1000, 3000, 4000], abs=512)


def test_a_share_that_is_unused_or_stale_is_lent():
    worker = Worker(weights(b=3))
    worker.run("b", 1000)
    flood(worker, "a", "plain", 60)
    assert (worker.used_tokens("a"), worker.used_tokens("b")) == (6992, 1008)
    worker.cache.advance(RECENT_SECONDS)
    flood(worker, "a", "plain", 4)
    assert worker.used_tokens("a") == 8000


def test_a_lease_inside_its_share_outlasts_others_traffic_and_its_tenants_own():
    worker = Worker()
    prompt = worker.run("b", 3000, session_id="s").tokens[:3000]
    worker.cache.advance(2 * RECENT_SECONDS)
    for tenant, kind in [("a", "sessions"), ("b", "plain"), ("a", "plain")]:
        flood(worker, tenant, kind)
    assert worker.run("b", prompt).cached_tokens == 2999


def test_cached_pages_of_many_tenants_leave_running_requests_a_quarter_of_the_pool():
    worker = Worker(step_tokens=8192)
    for tenant in range(100):
        worker.run(str(tenant), 80)
    worker.top_up(50, "a", 95, 2)
    worker.step()
    assert len(worker.scheduler.running) == 2000 // 96


# Running requests


def tenants_of(sequences):
    return {each.namespace.tenant_id for each in sequences}


def holding(worker, tenant, requests, tokens, **options):
    streams = [
        worker.submit(tenant, tokens // requests, 1000 // requests, **options)
        for _ in range(requests)
    ]
    worker.until(lambda: all(each.output_tokens for each in streams))
    return streams


@pytest.mark.parametrize("requests", [1, 4, 16])
@pytest.mark.parametrize("policy", ["elastic", "lru", "hard_partition"])
@pytest.mark.parametrize(("weight", "priority"), [(100, 0), (1, 0), (0.01, 1)])
def test_pages_go_by_share_and_priority(weight, priority, policy, requests):
    worker = Worker(weights(policy, b=weight))
    streams = holding(worker, "a", requests, 6080)
    newcomer = worker.submit("b", 2500, urgency=Urgency(priority))
    assert worker.until(lambda: newcomer.output_tokens) <= 6
    worker.drain()
    assert [each.output_tokens for each in streams] == [1000 // requests] * requests
    assert worker.forward_tokens < 6080 + 1000 + 2500 + 2500, "no more is recomputed than was taken"


@pytest.mark.parametrize(("weight", "priority"), [(0.1, 0), (100, -1)])
def test_a_tenant_over_its_share_or_of_lower_priority_preempts_nobody(weight, priority):
    worker = Worker(weights(b=weight))
    holding(worker, "a", 4, 6080)
    worker.submit("b", 2500, urgency=Urgency(priority))
    worker.drain()
    assert worker.scheduler.preemptions == 0


def test_a_request_that_waits_over_its_share_holds_up_no_tenant_under_its_own():
    worker = Worker()
    holding(worker, "a", 1, 3000)
    worker.submit("b", 6000)
    worker.step()
    newcomer = worker.submit("c", 500)
    assert worker.until(lambda: newcomer.output_tokens) <= 2


def test_a_stream_that_needs_a_page_preempts_the_tenant_that_is_over_its_share():
    worker = Worker()
    holding(worker, "a", 4, 6400)
    stream = worker.submit("b", 900, 500)
    worker.until(lambda: stream.output_tokens)
    assert worker.until(lambda: stream.ended) == 499
    assert worker.scheduler.preemptions


def test_running_requests_over_their_share_make_room_for_anothers_working_set():
    worker = Worker(weights(b=100))
    holding(worker, "a", 4, 6080)
    prompts = [worker.run("b", 1000).tokens[:1000] for _ in range(4)]
    assert [worker.run("b", each).cached_tokens for each in prompts] == [999] * 4


@pytest.mark.parametrize("rivals", [1, 3])
@pytest.mark.parametrize("priority", [0, 1])
def test_a_request_larger_than_its_share_finishes_without_thrashing(priority, rivals):
    worker = Worker(weights(b=100))
    large = worker.submit("a", 7000, 200)

    def rival():
        if worker.steps % 10 == 9:
            worker.top_up(rivals, "b", 2000, 1 + 10 * (rivals - 1), urgency=Urgency(priority))

    worker.until(lambda: large.ended, rival)
    assert large.output_tokens == 200
    assert large.forward_tokens < 3 * 7200


def test_a_guarantee_lets_others_in_again_before_a_long_reply_has_ended():
    worker = Worker(weights(b=100), step_tokens=512)
    large = worker.submit("a", 4500, 3000)
    waits = []
    while not large.ended:
        rival = worker.submit("b", 7000)
        waits.append(worker.until(lambda rival=rival: rival.ended))
    assert large.output_tokens == 3000
    assert 1000 < max(waits) < 1100


def test_equal_tenants_that_fill_the_pool_seldom_preempt_each_other():
    worker, rng = Worker(), random.Random(0)
    for _ in range(400):
        for tenant in "abc":
            worker.top_up(12, tenant, rng.randint(200, 1000), rng.randint(5, 60))
        worker.step()
    assert worker.scheduler.preemptions < 0.1 * worker.open[-1].id


def test_more_tenants_than_the_pool_has_room_for_take_turns_and_do_not_preempt():
    worker, rng = Worker(slots=256), random.Random(0)
    for _ in range(150):
        for tenant in sorted({str(each) for each in range(100)} - tenants_of(worker.open)):
            worker.submit(tenant, rng.randint(200, 600), rng.randint(10, 30))
        worker.step()
    assert worker.scheduler.preemptions < 0.05 * (worker.open[-1].id - len(worker.open))


@pytest.mark.parametrize("requests", [1, 16])
def test_a_tenant_that_fills_the_pool_yields_to_many_that_are_each_over_their_share(requests):
    worker = Worker(slots=256, step_tokens=2048)
    holding(worker, "a", requests, 7000)
    for tenant in range(100):
        worker.submit(str(tenant), 400, 50)
    for _ in range(10):
        worker.step()
    assert worker.cache.accounts["a"].fixed_pages * PAGE_TOKENS < 1000


@pytest.mark.parametrize(("tenants", "requests"), [(20, 10), (200, 1)])
def test_a_step_tries_few_of_the_tenants_that_lack_pages(monkeypatch, tenants, requests):
    worker, rng, tries = Worker(pool_tokens=32_000, slots=256), random.Random(0), []
    lacked_pages = FairPageRules.lacked_pages
    monkeypatch.setattr(
        FairPageRules, "lacked_pages", lambda *args: tries.append(lacked_pages(*args))
    )
    for _ in range(200):
        sent = Counter(each.namespace.tenant_id for each in worker.open)
        for tenant in map(str, range(tenants)):
            for _ in range(requests - sent[tenant]):
                worker.submit(tenant, rng.randint(200, 600), rng.randint(50, 100))
        worker.step()
    assert 0 < len(tries) < 4 * worker.steps


# Pins. The pool has 16,000 tokens, and so a pin budget of 8,000.


def pin(worker, tenant, tokens):
    return worker.run(tenant, tokens, 0, pin=str(next(_sessions))).pin_refusal


def pin_all(worker, tenant):
    while not pin(worker, tenant, 496):
        pass


def test_a_tenant_has_a_default_part_of_the_pin_budget():
    worker = Worker(pool_tokens=16_000)
    assert pin(worker, "a", 7920) == (7920, 2992)
    assert [pin(worker, tenant, 2992) for tenant in "ab"] == [None, None]
    assert pin(worker, OPERATOR, 2000) is None
    assert [worker.pinned_tokens(each) for each in ("a", "b", OPERATOR)] == [2992, 2992, 2000]


def test_the_pin_budget_is_shared_by_weight_with_tenants_that_come_later():
    worker = Worker(weights(late=2), pool_tokens=16_000)
    for tenant in ("a", "b", "c", "d", "late"):
        pin_all(worker, tenant)
    pinned = [worker.pinned_tokens(tenant) for tenant in ("a", "b", "c", "d", "late")]
    assert pinned == pytest.approx([1000, 1000, 1000, 1000, 2000], abs=512)
    assert sum(pinned) <= 6000
    assert pin(worker, OPERATOR, 2000) is None


def test_pins_under_a_tenants_own_limit_yield_to_nobody_but_leave_the_operator_room():
    shares = {"a": Share(max_pinned_tokens=8000), "b": Share(weight=100)}
    worker = Worker(Rules(shares=shares), pool_tokens=16_000)
    pin_all(worker, "a")
    assert pin(worker, "b", 496) == (496, 48)
    flood(worker, "b", "plain", 40)
    assert worker.pinned_tokens("a") == 5952
    assert pin(worker, OPERATOR, 2000) is None


@pytest.mark.parametrize(
    ("rules", "tokens"),
    [
        (Rules(shares={"a": Share(max_pinned_tokens=0)}), 0),
        (Rules(shares={"a": Share(max_pinned_tokens=1000)}), 992),
        (Rules(shares={"a": Share(max_tokens=1600)}), 800),
        (Rules(max_pinned_fraction=0.1), 592),
    ],
)
def test_a_lowered_limit_unpins(rules, tokens):
    worker = Worker(pool_tokens=16_000)
    pin_all(worker, "a")
    worker.cache.configure(rules)
    assert worker.pinned_tokens("a") == tokens


def test_a_tenant_with_no_pin_limit_may_take_the_budget_until_another_wants_its_share():
    shares = {"a": Share(max_pinned_tokens=NO_PIN_LIMIT)}
    worker = Worker(Rules(shares=shares), pool_tokens=16_000)
    pin_all(worker, "a")
    assert worker.pinned_tokens("a") == 5952
    assert pin(worker, "b", 2000) is None
    assert [worker.pinned_tokens(tenant) for tenant in "ab"] == [4000, 2000]


def test_a_smaller_pin_budget_is_shared_by_weight():
    shares = {name: Share(weight, max_pinned_tokens=2000) for name, weight in [("a", 1), ("b", 2)]}
    worker = Worker(Rules(shares=shares), pool_tokens=16_000)
    for tenant, tokens in [("a", 2000), ("b", 2000), ("c", 96)]:
        assert pin(worker, tenant, tokens) is None
    worker.cache.configure(Rules(shares=shares, max_pinned_fraction=0.2))
    assert [worker.pinned_tokens(tenant) for tenant in "abc"] == [768, 1536, 96]


@pytest.mark.parametrize(("weight", "kept_tokens"), [(1, 2976), (100, 992)])
@pytest.mark.parametrize("prompts", [1, 14])
def test_pins_count_within_the_weighted_share(prompts, weight, kept_tokens):
    worker = Worker(weights(b=weight), pool_tokens=16_000)
    pin_all(worker, "a")
    for _ in range(prompts):
        worker.run("b", 15_008 // prompts)
    assert worker.pinned_tokens("a") == kept_tokens
    assert bool(worker.stranded) == ((prompts, weight) == (1, 1))


# Everything at once

POOL_PAGES = 200
LONGEST_PAGES = 40  # of one request, with its reply
STEP_TOKENS = 2048
HABITS = ["flood", "sessions", "markers", "pins", "long"]


class MixedTraffic:
    """Each tenant switches between habits, some of which ask for far more than the pool."""

    def __init__(self, seed, seen):
        self.rng = rng = random.Random(seed)
        self.seen = seen
        self.weights = {name: rng.choice([1, 1, 3, 20]) for name in "abcde"[: rng.randint(2, 5)]}
        rules = weights(**self.weights)
        self.worker = Worker(rules, POOL_PAGES * PAGE_TOKENS, STEP_TOKENS, slots=1000)
        self.habits, self.sequences = {}, []
        self.history = {name: [self.worker.fresh(50)] for name in self.weights}
        self.steps_under = Counter()
        self.worker.cache.pool.subscribe_to_evictions(self.check_eviction)

    def send(self, tenant, habit):
        rng, worker = self.rng, self.worker
        tokens, output, caching = rng.randint(64, 300), rng.randint(1, 20), {}
        prompt = worker.fresh(tokens)
        if habit == "sessions":
            prompt = [*rng.choice(self.history[tenant])[:300], *prompt]
            caching = {"session_id": str(rng.randrange(30))}
        elif habit == "markers":
            caching = {"leases": (PromptLease(tokens, 86400),)}
        elif habit == "pins":
            output, caching = 0, {"pin": str(rng.randrange(8))}
        elif habit == "long":
            prompt, output = worker.fresh(rng.randint(200, 440)), rng.randint(100, 200)
        self.seen[habit] += bool(tenants_of(worker.scheduler.waiting) - {tenant})
        self.history[tenant].append(prompt)
        self.sequences.append(worker.submit(tenant, prompt, output, **caching))

    def first_time_tokens(self):
        return sum(each.computed_prompt_tokens + each.output_tokens for each in self.sequences)

    def run(self, steps):
        rng, worker = self.rng, self.worker
        for step in range(steps):
            for tenant in self.weights:
                if tenant not in self.habits or rng.random() < 0.02:
                    habit = rng.choice([*HABITS, "long"])
                    self.habits[tenant] = habit, rng.choice([0, 1, 25, 25])
                habit, most = self.habits[tenant]
                for _ in range(most - sum(s.namespace.tenant_id == tenant for s in worker.open)):
                    self.send(tenant, habit)
            worker.cache.advance(step)
            worker.step(self.check)
        assert not worker.stranded
        assert worker.forward_tokens < 1.25 * self.first_time_tokens(), "it thrashes"
        self.seen["preemption"] += worker.scheduler.preemptions

    def check(self, chunks):
        """Cached pages do not count for a tenant that waits: it needs running ones."""
        scheduler, accounts = self.worker.scheduler, self.worker.cache.accounts
        backlogged = tenants_of(scheduler.waiting)
        if sum(len(chunk.token_ids) for chunk in chunks) == STEP_TOKENS:
            backlogged = set()  # they wait for compute
        present = [name for name in self.weights if accounts[name].used_pages or name in backlogged]
        # Each running sequence is left a page to grow into.
        pool_pages = POOL_PAGES - len(scheduler.running)
        if (guaranteed := scheduler.page_rules.guaranteed) is not None:
            pool_pages -= len(guaranteed.tokens) // PAGE_TOKENS + 1
        for tenant, weight in self.weights.items():
            is_under = False
            if tenant in backlogged and len(present) > 1:
                share_pages = pool_pages * weight / sum(map(self.weights.get, present))
                is_under = accounts[tenant].fixed_pages < share_pages - LONGEST_PAGES
                self.seen["backlogged"] += 1
                self.seen["guarantee"] += guaranteed is not None
                self.seen["beside pins"] += any(accounts[each].pinned_pages for each in present)
            # A sequence is not preempted in the step that admits it, and a follower waits a step.
            self.steps_under[tenant] = self.steps_under[tenant] + 1 if is_under else 0
            assert self.steps_under[tenant] <= 2, f"{tenant} is under its share"

    def check_eviction(self, leaf, pages):
        """Every cached page is recent here, so it is safe from others inside its tenant's share."""
        accounts, scheduler = self.worker.cache.accounts, self.worker.scheduler
        present = [accounts[name] for name in self.weights if accounts[name].level]
        owner = accounts[leaf.namespace.tenant_id]
        (evictor,) = [each for each in present if each.wanted_pages]
        if evictor is owner:
            return
        self.seen["eviction"] += 1
        level = POOL_PAGES / sum(each.share.weight for each in present)
        if owner.used_pages - pages >= owner.pages_at(level) - LONGEST_PAGES:
            return
        # Only running requests go before a share: a tenant's first, and a quarter of the pool.
        held = {page for each in scheduler.running for page in each.handle.pages}
        may_run = evictor.handles == 1 or len(held) + evictor.wanted_pages <= POOL_PAGES / 4
        may_run |= scheduler.page_rules.guaranteed is not None
        assert may_run, "evicted under its share"
        richer = [each for each in present if each.level > level]
        assert not any(each.evictable_pages for each in richer), "evicted under its share"


def test_no_backlogged_tenant_is_under_its_share_by_more_than_one_request():
    seen = Counter()
    for seed in range(12):
        MixedTraffic(seed, seen).run(200)
    paths = [*HABITS, "preemption", "eviction", "beside pins"]
    assert min(seen[each] for each in paths) > 20, "the traffic misses a path"
    assert seen["guarantee"] < seen["backlogged"] / 5, "a guarantee is the exception"


@pytest.mark.parametrize(
    ("owner", "name", "fault", "finding"),
    [
        (FairPageRules, "victim_for", lambda *args: None, "is under its share"),
        (ElasticPolicy, "keeps_shares", False, "evicted under its share"),
        (needs, "_exceeds_share", lambda *args: False, "evicted under its share"),
    ],
    ids=["running requests never yield", "leases add to a share", "floods evict within shares"],
)
def test_the_mixed_traffic_finds_a_rule_that_is_missing(monkeypatch, owner, name, fault, finding):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=finding):
        test_no_backlogged_tenant_is_under_its_share_by_more_than_one_request()
