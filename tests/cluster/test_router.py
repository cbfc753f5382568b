"""The router, following real caches."""

import random
from collections import Counter

from kvgrove.cluster.chains import Chains
from kvgrove.cluster.router import Router
from kvgrove.protocol import Report
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.journal import journal_of
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import as_tokens

PAGE, KEY, ACME = 16, b"key", Namespace("acme")


def tokens(count, seed):
    return random.Random(seed).choices(range(1000), k=count)


class Pools:
    def __init__(self, count=4, pages=1024):
        self.router = Router(PAGE)
        self.chains = Chains(KEY, PAGE, self.router.holds)
        self.caches = {f"r{n}": PrefixCache(pages, PAGE, Rules(), KEY) for n in range(count)}
        for name, cache in self.caches.items():
            journal_of(cache.pool)
            self.router.reset(name)

    def choose(self, prompt, namespace=ACME, session=0):
        return self.router.choose(list(self.caches), self.chains.of(namespace, prompt), session)

    def send(self, prompt, namespace=ACME, session=0, name=None):
        name = name or self.choose(prompt, namespace, session).replica
        return name, self.router.reserve(
            name, self.chains.of(namespace, prompt), len(prompt), session
        )

    def run(self, prompt, namespace=ACME, session=0, name=None):
        """Returns the replica, and the tokens that it found cached."""
        name, reservation = self.send(prompt, namespace, session, name)
        cache, prompt = self.caches[name], as_tokens(prompt)
        handle = cache.acquire(claim := cache.open(namespace), prompt)
        cached_tokens = handle.matched_tokens
        cache.publish(handle, prompt, len(prompt))
        cache.release(handle)
        cache.close(claim)
        self.router.release(reservation)
        self.router.report(name, Report(0, *journal_of(cache.pool).changes()))
        return name, cached_tokens


def test_the_router_knows_what_each_cache_has_through_evictions_and_purges():
    pools, rng = Pools(2, pages=24), random.Random(1)
    published = tokens(40, "published")
    for name in pools.caches:
        pools.run(published, OPERATOR, name=name)
    for _ in range(400):
        namespace = Namespace(rng.choice("ab"), rng.choice(["", "salt"]))
        start = published[: rng.choice([0, 20, 40])]
        prompt = start + tokens(rng.randrange(1, 120), rng.randrange(3))
        choice = pools.choose(prompt, namespace)
        name, cached_tokens = pools.run(prompt, namespace)
        assert choice.cached_pages <= cached_tokens // PAGE
        if not start:
            assert choice.cached_pages == cached_tokens // PAGE
        if rng.random() < 0.05:
            pools.caches[name].purge("a")
            pools.router.report(name, Report(0, *journal_of(pools.caches[name].pool).changes()))
        hashes = {each for cache in pools.caches.values() for each in cache.pool.page_hashes}
        assert set().union(*(view.pages for view in pools.router._views.values())) == hashes - {0}


def test_another_tenants_entry_counts_for_nothing_and_a_published_one_for_all():
    pools, prompt = Pools(), tokens(400, 1)
    pools.run(prompt, name="r2")
    for other in (Namespace("other"), Namespace("acme", "salt")):
        assert pools.choose(prompt, other)[1:] == (0, 0)
    pools.run(prompt[:160], OPERATOR, name="r3")
    assert pools.choose(prompt, Namespace("other")) == ("r3", 10, 0)
    assert pools.choose(prompt) == ("r2", 24, 10)  # its own path is older, and longer
    pools.run(prompt, Namespace("other"))
    assert pools.choose(prompt, Namespace("other")) == ("r3", 24, 0)
    pools.router.reset("r3")
    assert pools.choose(prompt, Namespace("other")).cached_pages == 0


def test_a_hot_prefix_stays_while_its_replica_keeps_up_and_then_spreads():
    pools, prefix = Pools(), tokens(1024, 0)
    names = [pools.send(prefix + tokens(20, seed))[0] for seed in range(100)]
    assert set(names[:5]) == {names[0]}  # although none has been computed yet
    assert sorted(Counter(names).values())[0] >= 20


def test_a_session_stays_whatever_the_load_unless_its_replica_is_out():
    pools = Pools()
    (name,) = {pools.send(tokens(50, seed), session=7)[0] for seed in range(50)}
    others = [each for each in pools.caches if each != name]
    assert pools.router.choose(others, [], 7).replica in others


def test_other_gateways_load_counts():
    pools, prompt = Pools(2), tokens(400, 1)
    name, _ = pools.run(prompt)
    pools.router.report(name, Report(20, [], []))
    assert pools.choose(prompt).replica != name


def test_light_traffic_behind_one_system_prompt_comes_to_use_every_pool():
    pools, system = Pools(), tokens(320, "system")
    homes = Counter()
    for seed in range(60):
        talk = system + tokens(600, seed)
        turns = [pools.run(talk[:stop]) for stop in (400, 650, 920)]
        assert turns[1:] == [(turns[0][0], 400), (turns[0][0], 650)]
        homes[turns[0][0]] += 1
    assert sorted(homes.values())[0] >= 10
    assert len(homes) == 4


def test_resident_sessions_are_load_but_never_cost_a_hit():
    pools, system = Pools(2), tokens(64, "system")
    talk = system + tokens(40, "talk")
    pools.run(talk, name="r0")
    pools.run(system + tokens(400, "other"), name="r1")
    newcomer = system + tokens(40, "newcomer")
    assert pools.choose(newcomer).replica == "r0"
    pools.router.report("r0", Report(0, [], [], sessions=50))
    assert pools.choose(newcomer).replica == "r1"
    assert pools.choose(talk + tokens(40, "more")).replica == "r0"


def test_a_prompt_is_prefilled_elsewhere_if_it_is_long_and_that_is_little_more_work():
    pools = Pools(3)

    def prefill_of(prompt, names=("r1", "r2")):
        chains = pools.chains.of(ACME, prompt)
        return pools.router.choose_prefill(names, "r0", chains, len(prompt), 256)

    history = tokens(2048, "history")
    assert prefill_of(history[:255]) is prefill_of(history, ()) is None
    assert prefill_of(history) in ("r1", "r2")

    pools.run(history, name="r0")
    turn = history + tokens(300, "turn")
    assert prefill_of(turn) is None, "it would compute the history again"
    pools.run(history, name="r2")
    assert prefill_of(turn) == "r2"
    assert prefill_of(turn[:-100]) is None, "too little is uncached"

    _, reservation = pools.send(tokens(4096, "other"), name="r2")
    assert prefill_of(turn) is None, "it is far behind"
    pools.router.release(reservation)
    assert prefill_of(turn) == "r2"
