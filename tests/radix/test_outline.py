import random
from dataclasses import astuple

from kvgrove_radix import outline as module
from kvgrove_radix.outline import outline, side_by_side
from kvgrove_radix.tree.node import OPERATOR, Namespace
from tests.radix.driving import A, B, acquire, insert, new_cache


def shapes(owner):
    return [(node.parent, node.tokens, node.total_tokens, node.state) for node in owner.nodes]


def crowded(tenants, prompts_each):
    cache, rng = new_cache(pages=4 * tenants * prompts_each), random.Random(0)
    for tenant in range(tenants):
        for _ in range(prompts_each):
            pages = [[rng.randrange(kinds)] * 4 for kinds in (2, 3, 50)]
            insert(cache, [token for page in pages for token in page], Namespace(f"t{tenant}"))
    return cache


def test_it_shows_forks_owners_and_claims():
    cache = new_cache()
    insert(cache, [1] * 8 + [2] * 4, pin="kept")
    insert(cache, [1] * 8 + [3] * 8, session="talk")
    insert(cache, [5] * 4, Namespace("a", salt="other"))
    insert(cache, [7] * 8, B)
    acquire(cache, B, [7] * 8 + [8])

    found = outline(cache, None, 100)
    a, b = found.owners
    assert astuple(a)[:7] == ("a", 24, 4, 8, 12, 0, True)
    assert shapes(a) == [
        (None, 8, 20, "pinned"),
        (0, 4, 4, "pinned"),
        (0, 8, 8, "leased"),
        (None, 4, 4, "idle"),
    ]
    assert (b.total_tokens, b.held_tokens, shapes(b)) == (12, 12, [(None, 8, 8, "held")])
    assert (found.capacity_tokens, found.free_tokens, found.other_tokens) == (256, 220, 0)


def test_what_continues_a_published_prefix_is_its_tenants():
    cache = new_cache()
    insert(cache, [1] * 8, OPERATOR)
    insert(cache, [1] * 8 + [2] * 4, A)
    published, a = outline(cache, None, 100).owners
    assert (published.tenant, shapes(published)) == ("", [(None, 8, 8, "pinned")])
    assert (a.tenant, shapes(a)) == ("a", [(None, 4, 4, "idle")])


def test_replicas_trees_stand_side_by_side():
    caches = [new_cache(), new_cache()]
    for cache in caches:
        insert(cache, [1] * 4 + [2] * 4)
        insert(cache, [1] * 4 + [3] * 4)
    insert(caches[1], [1] * 16, B)
    found = side_by_side([outline(cache, None, 100) for cache in caches])
    assert [(owner.tenant, owner.total_tokens) for owner in found.owners] == [("a", 24), ("b", 16)]
    assert [node.parent for node in found.owners[0].nodes] == [None, 0, 0, None, 3, 3]
    assert (found.capacity_tokens, found.free_tokens) == (512, 472)


def test_the_largest_subtrees_are_kept_and_totals_stay_exact():
    cache = crowded(tenants=3, prompts_each=40)
    whole, pruned = outline(cache, None, 2000), outline(cache, None, 20)
    sizes = [
        sorted((node.total_tokens for owner in each.owners for node in owner.nodes), reverse=True)
        for each in (whole, pruned)
    ]
    assert sizes[1] == sizes[0][:20]
    for owner in pruned.owners:
        tops = [node.total_tokens for node in owner.nodes if node.parent is None]
        assert sum(tops) == owner.total_tokens


def test_a_large_tree_is_visited_in_part_and_the_rest_is_summed(monkeypatch):
    monkeypatch.setattr(module, "MOST_OWNERS", 4)
    monkeypatch.setattr(module, "MOST_VISITS", 60)
    cache = crowded(tenants=6, prompts_each=40)

    found = outline(cache, None, 2000)
    assert sum(len(owner.nodes) for owner in found.owners) == 60
    assert len(found.owners) == 4
    assert not any(owner.complete for owner in found.owners)
    listed = {owner.tenant for owner in found.owners}
    others = [each for each in cache.accounts.by_tenant.values() if each.tenant_id not in listed]
    assert found.other_tokens == 4 * sum(each.used_pages for each in others)

    (alone,) = outline(cache, "t0", 2000).owners
    assert alone.complete
    assert sum(node.tokens for node in alone.nodes) == alone.total_tokens
