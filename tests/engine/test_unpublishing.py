"""Published prefixes are removed at random while tenants hold, lease and pin what follows them."""

from random import Random

import pytest

from kvgrove.engine.unpublishing import unpublish_all_but
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.engine.test_snapshots import positions, worker_with
from tests.radix.invariants import check_cache


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(5))
def test_only_the_kept_prompts_stay_published_and_the_books_hold(policy, seed):
    random, cache = Random(seed), PrefixCache(48, 2, Rules(policy))
    running, published = {}, {}

    def start(namespace, tokens):
        claim = cache.open(namespace, len(tokens), random.choice(["", "s"]) * any(namespace))
        if isinstance(handle := cache.acquire(claim, tokens), Handle):
            cache.publish(handle, tokens, len(tokens))
            running[handle] = tokens
            return handle
        cache.close(claim)
        return None

    def end(handle, pin):
        tokens = running.pop(handle)
        cache.leases.add_branch(handle, tokens, len(tokens), len(tokens))
        if pin:
            cache.leases.pin(handle, tokens, len(tokens), pin)
        cache.release(handle)
        cache.close(handle.request)

    for step in range(300):
        tokens = as_tokens(random.choices([1, 2], k=random.randrange(1, 9)))
        action = random.random()
        if action < 0.2 and (handle := start(OPERATOR, tokens)):
            published[str(step)] = tokens
            end(handle, random.choice(["", str(step)]))
        elif action < 0.55:
            start(Namespace(random.choice("ab")), tokens)
        elif action < 0.9 and running:
            end(random.choice(list(running)), random.choice(["", "", "x"]))
        else:
            published = {name: each for name, each in published.items() if random.random() < 0.6}
            unpublish_all_but(cache, published)
            for node in cache.tree.nodes(OPERATOR.tenant_id):
                path = [token for each in reversed(list(node.path())) for token in each.tokens]
                assert any(each[: len(path)].tolist() == path for each in published.values())
        check_cache(cache, list(running))

    for handle in list(running):
        end(handle, "")
    unpublish_all_but(cache, {})
    assert cache.accounts.operator.used_pages == 0


def test_a_kept_prompt_keeps_its_snapshots_and_a_removed_one_loses_them():
    worker = worker_with()
    shared = worker.fresh(100)
    kept, removed = (worker.run("", shared + worker.fresh(50), 0, snapshots=(100,)) for _ in "kr")
    worker.run("a", [*removed.tokens, *worker.fresh(50)], session_id="s")
    unpublish_all_but(worker.cache, {"kept": kept.tokens})
    check_cache(worker.cache, [])
    assert (positions(worker, ""), worker.used_tokens("a")) == ([100, 150], 0)
    assert worker.run("a", [*kept.tokens, 1]).cached_tokens == 150
