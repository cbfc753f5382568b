"""The promises about shares, through the scheduler, while an admin changes everything."""

import random
from collections import Counter

import pytest

from kvgrove.protocol import PromptLease
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import OPERATOR, Namespace
from tests.engine.fake_model import STATES, FakeEngine
from tests.radix.driving import A, B, C, cached, held_pages

RESERVING = ("hard_partition", "elastic", "adaptive")
SEEDS = 25


class Traffic:
    """It keeps its own idea of reserves and limits, from the rules alone."""

    def __init__(self, seed, page_tokens, seen, state=None):
        self.rng = rng = random.Random(seed)
        self.size, self.pages, self.seen = page_tokens, rng.randint(8, 24), seen
        self.pages *= 3 if state else 1
        step_tokens = rng.choice([3, 8, 64])
        self.engine = FakeEngine(
            self.pages, page_tokens, step_tokens, slots=99, overlaps=seed % 2, state=state
        )
        self.cache = self.engine.cache
        self.history, self.granted, self.pins, self.purged = [], {}, {}, {}
        self.now = 0.0
        # With a limit of their own, tenants' pins yield to nothing but a change of the rules.
        self.pin_limit = self.pages * page_tokens if seed % 3 else None
        self.engine.on_read = self.check_read
        self.cache.pool._evict = self.watched(self.cache.pool._evict)
        self.change_rules()

    def change_rules(self):
        rng, shares, left = self.rng, {}, self.pages
        for name in rng.sample("abc", 3):
            reserve = rng.choice([0, rng.randint(0, left * 2 // 3)])
            if left - reserve < 6 * self.cache.accounts.overshoot_pages:
                reserve = 0  # the margins that snapshots need would not fit
            left -= reserve
            shares[name] = Share(
                weight=rng.choice([1, 1, 3, 10]),
                reserved_tokens=reserve * self.size,
                max_tokens=rng.choice([None, None, rng.randint(reserve, self.pages) * self.size]),
                max_pinned_tokens=self.pin_limit,
                max_idle_seconds=rng.choice([None, None, 5]),
                session_ttl_seconds=rng.choice([3, 1000]),
                max_sessions=rng.choice([0, 2, 9]),
            )
        self.rules = Rules(rng.choice(list(POLICIES)), shares=shares, session_branches=3)
        pins = self.cache.leases.pins
        before = {(owner, name): pins[owner].get(name) for owner, name in self.pins}
        self.cache.configure(self.rules)
        for (owner, name), lease in before.items():
            if owner and pins[owner].get(name) is not lease:
                del self.pins[owner, name]
                self.seen["pin shortened"] += 1
        for each, _ in self.engine.live.values():
            self.granted[each] = max(self.granted[each], self.limit(each.namespace.tenant_id))

    def reserve(self, name):
        keeps = self.rules.policy in RESERVING
        return self.rules.share_of(name).reserved_tokens // self.size if keeps else 0

    def limit(self, name):
        if self.rules.policy != "hard_partition":
            return self.cap(name)
        remainder = self.pages - sum(map(self.partition, "abc"))
        return self.partition(name) or min(self.cap(name), remainder)

    def cap(self, name):
        tokens = self.rules.share_of(name).max_tokens
        return self.pages if tokens is None else tokens // self.size

    def partition(self, name):
        margin = self.cache.accounts.overshoot_pages
        return self.reserve(name) and min(self.reserve(name) + margin, self.cap(name))

    def watched(self, evict):
        def checked(leaf, pages, evictor):
            owner, state = self.cache.pool.account_of(leaf), leaf.state
            evict(leaf, pages, evictor)
            if owner is not evictor:
                assert owner.used_pages >= self.reserve(owner.tenant_id)
                self.seen[f"took {state.name} from another"] += 1

        return checked

    def check_read(self, reader, writer):
        assert reader.id < self.purged.get(writer, reader.id + 1), "a purged page came back"
        if not writer.caching.store and reader is not writer:
            assert reader.caching.group == writer.caching.group != "", "unstored KV was read"
            self.seen["read unstored"] += 1
        self.seen["read published"] += writer.namespace != reader.namespace

    def submit(self):
        rng = self.rng
        namespace = rng.choice([A, A, B, B, C, Namespace("a", "salt"), OPERATOR])
        if (most_tokens := self.cache._longest_tokens(self.limit(namespace.tenant_id))) < 2:
            return
        total = rng.randint(2, most_tokens)
        prompt = rng.choice(self.history).tokens.tolist() if self.history else []
        del prompt[rng.choice([0, rng.randint(0, len(prompt)), len(prompt)]) :]
        prompt += rng.choices([0, 1], k=rng.randint(1, 4 * self.size))
        del prompt[total - 1 :]
        max_tokens, caching = rng.randint(1, min(total - len(prompt), 3 * self.size)), {}
        if namespace == OPERATOR or rng.random() < 0.1:
            max_tokens, caching = 0, {"pin": rng.choice(["", "x", "y"])}
        elif rng.random() < 0.6:
            lease = PromptLease(rng.randint(1, len(prompt)), rng.choice([2, 1000]))
            caching = {
                "session_id": rng.choice(["", "s", "t", "u"]),
                "store": rng.random() < 0.7,
                "leases": rng.choice([(), (lease,)]),
            }
        if self.engine.size:
            named = rng.sample(range(1, len(prompt) + 1), min(rng.randint(0, 2), len(prompt)))
            caching["snapshots"] = tuple(sorted(named))
        choices = rng.choice([1, 1, 1, 3]) if max_tokens else 1
        caching["group"] = str(len(self.history)) if choices > 1 else ""
        for _ in range(choices):
            self.history.append(self.engine.submit(prompt, max_tokens, namespace, **caching))
            self.granted[self.history[-1]] = self.limit(namespace.tenant_id)

    def administer(self):
        rng, leases = self.rng, self.cache.leases
        name, draw = rng.choice("abc"), rng.random()
        if draw < 0.06:
            self.change_rules()
        elif draw < 0.08:
            everyone = rng.random() < 0.3
            self.cache.purge(None if everyone else name)
            if not self.cache.accounts[name].pinned_pages:
                for sequence in self.history:
                    if sequence.namespace.tenant_id == name:
                        self.purged.setdefault(sequence, len(self.history))
        elif draw < 0.12 and (session := leases.find(name, rng.choice("stu"))):
            leases.close(session, "purged")
        elif draw < 0.14 and self.pins:
            key = rng.choice(list(self.pins))
            del self.pins[key]
            leases.unpin(*key)
        elif draw < 0.18 and self.engine.live:
            self.end(rng.choice(list(self.engine.live.values()))[0])

    def end(self, sequence):
        if not sequence.caching.pin:
            self.engine.cancel(sequence)

    def step(self):
        warming = [each for each, _ in self.engine.live.values() if each.caching.pin]
        self.now += 200 if self.rng.random() < 0.03 else 0.25
        self.cache.advance(self.now)
        plan = self.engine.step()
        self.seen["resumed"] += len(plan.loads)
        for each in warming:
            if each.reached_tokens == each.prompt_tokens and each.stores and not each.pin_refusal:
                self.pins[each.namespace.tenant_id, each.caching.pin] = each
            self.seen["pin refused"] += bool(each.pin_refusal)
        self.check()

    def check(self):
        for (owner, _), each in self.pins.items():
            if owner and self.pin_limit is None:
                continue
            whole_pages = each.prompt_tokens // self.size * self.size
            assert cached(self.cache, each.tokens, each.namespace) >= whole_pages
            self.seen["pin"] += 1
        for name in "abc":
            account = self.cache.accounts[name]
            running = (s for s in self.engine.scheduler.running if s.namespace.tenant_id == name)
            most = max([self.limit(name), *map(self.granted.get, running)])
            if account.used_pages > self.limit(name):
                assert account.evictable_pages == 0
                assert account.used_pages - account.pinned_pages <= most
                assert most > self.limit(name)
            assert account.pinned_pages <= self.limit(name) // 2

    def run(self):
        for _ in range(120):
            while len(self.engine.live) < 6 and self.rng.random() < 0.45:
                self.submit()
            self.administer()
            self.step()
        while self.engine.live:
            self.step()
        self.seen["stranded"] += len(self.engine.stranded)
        self.seen["preemption"] += self.engine.scheduler.preemptions
        for account in self.cache.accounts.by_tenant.values():
            self.seen.update(account.removed_pages)
        assert held_pages(self.cache) == 0

        for name in ("a", "b", "c", OPERATOR.tenant_id):
            self.cache.leases.unpin(name, "x")
            self.cache.leases.unpin(name, "y")
        self.cache.forget("a")
        self.cache.purge(None)
        self.engine.check()
        assert self.cache.pool.allocator.free_pages == self.pages


@pytest.mark.parametrize("page_tokens", [1, 2, 4])
def test_reserves_caps_and_pins_hold_while_the_rules_change(page_tokens):
    seen = Counter()
    for seed in range(SEEDS):
        Traffic(seed, page_tokens, seen).run()
    expected = {"took IDLE from another", "took LEASED from another", "read published", "pin"}
    expected |= {"pin refused", "stranded", "preemption", "evicted", "expired", "purged"}
    expected |= {"pin shortened", "read unstored"}
    assert expected <= set(+seen), "the traffic no longer reaches every path"


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_they_hold_with_snapshots_too(state, monkeypatch):
    monkeypatch.setattr("kvgrove_radix.placement.TAIL_GAP_TOKENS", 4)
    monkeypatch.setattr("kvgrove_radix.placement._MINOR_RATIO", 1)
    seen = Counter()
    for seed in range(SEEDS // 3):
        Traffic(seed, 1 + seed % 3, seen, state).run()
    expected = {"took IDLE from another", "took LEASED from another", "read published", "pin"}
    expected |= {"resumed", "preemption", "evicted", "expired", "purged", "read unstored"}
    assert expected <= set(+seen), "the traffic no longer reaches every path"


def engine_with(policy, pages=20, **shares):
    engine = FakeEngine(pages, page_tokens=4, step_tokens=100)
    engine.cache.configure(Rules(policy, shares=shares))
    return engine


def test_a_tenant_inside_its_reserve_preempts_a_borrower_before_losing_its_own_pages():
    engine = engine_with("elastic", a=Share(reserved_tokens=40))
    engine.submit(range(16))
    engine.drain()
    borrower = engine.submit(range(100, 150), 10, B)
    engine.step()
    owner = engine.submit(range(200, 220))
    engine.step()

    assert (owner.output_tokens, borrower.handle) == (1, None)
    assert cached(engine.cache, range(16)) == 16
    engine.drain()
    assert borrower in engine.stranded, "beside the used reserve, 44 tokens are all that fit"


def test_tenants_that_wait_at_their_caps_hold_up_nobody():
    engine = engine_with("elastic", 40, a=Share(max_tokens=24), b=Share(max_tokens=24))
    for index in range(200):
        engine.submit([index] * 10, 10, (A, B)[index % 2])
    engine.step()
    other = engine.submit(range(10), 1, C)
    engine.step()
    assert other.output_tokens == 1


def test_a_lowered_cap_lets_open_requests_finish():
    engine = engine_with("elastic")
    sequences = [engine.submit([index] * 16, 8) for index in range(2)]
    engine.step()
    sequences.append(engine.submit([9] * 16, 8))
    engine.cache.configure(Rules(shares={"a": Share(max_tokens=8)}))
    engine.drain()
    assert [each.output_tokens for each in sequences] == [8, 8, 8]
    assert (engine.scheduler.preemptions, engine.cache.accounts["a"].used_pages) == (0, 2)


def test_requests_still_run_when_sessions_and_pins_would_cover_the_pool():
    engine = engine_with("elastic", a=Share(max_pinned_tokens=80))
    pins = [engine.submit([index] * 16, 0, pin=f"p{index}") for index in range(5)]
    for index in range(10, 20):
        engine.submit([index] * 16, session_id=str(index))
    engine.drain()
    fits, too_long = engine.submit([30] * 63, 2, B), engine.submit([31] * 65, 1, B)
    engine.drain()

    assert [each.pin_refusal for each in pins] == [None, *[(16, 12)] * 4]
    assert (fits.output_tokens, engine.stranded) == (2, [too_long])
