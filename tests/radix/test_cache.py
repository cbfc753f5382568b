import random

import pytest

from kvgrove_radix.accounting.accounts import Shortage
from kvgrove_radix.accounting.allocator import PageAllocator
from kvgrove_radix.accounting.requests import PageCopy
from kvgrove_radix.cache import NoPrefixCache
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens, common_tokens
from tests.radix.driving import (
    END,
    A,
    B,
    acquire,
    cached,
    cached_pages,
    held_pages,
    insert,
    new_cache,
)
from tests.radix.invariants import check_cache


@pytest.mark.parametrize("bit", range(32))
def test_a_difference_in_any_bit_ends_the_common_prefix(bit):
    left, right = as_tokens([7, 8, 0, 9]), as_tokens([7, 8, 1 << bit, 9, 5])
    assert common_tokens(left.tobytes(), right.tobytes()) == 2


@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 9])
def test_a_wholly_cached_prompt_reuses_all_but_its_last_token(length):
    cache = new_cache()
    insert(cache, range(length))
    assert acquire(cache, A, range(length)).matched_tokens == length - 1


def test_a_match_that_ends_inside_a_page_copies_that_part():
    cache = new_cache()
    pages = insert(cache, range(10))
    handle = acquire(cache, A, [0, 1, 2, 3, 4, 5, 50, 51])
    assert handle.matched_tokens == 6
    assert handle.pages[0] == pages[0]
    assert handle.pages[1] not in pages
    assert handle.copy == PageCopy(pages[1], handle.pages[1], 2)


def test_the_longest_match_is_found_among_siblings_that_begin_alike():
    rng = random.Random(1)
    cache = new_cache(pages=2000)
    ids = [1, 255, 256, 65_536, 70_001]  # their bytes sort differently from their values
    stored = [rng.choices(ids, k=rng.randint(1, 9)) for _ in range(300)]
    for tokens in stored:
        insert(cache, tokens)
    for _ in range(300):
        query = rng.choices(ids, k=10)
        longest = max(n for tokens in stored for n in range(10) if tokens[:n] == query[:n])
        assert cached(cache, query) == longest


def test_tenants_and_salts_never_match_each_other():
    cache = new_cache()
    insert(cache, range(8), Namespace("a", "bc"))
    assert cached(cache, range(8), Namespace("a", "bc")) == 8
    for other in (Namespace("ab", "c"), Namespace("a"), Namespace("b", "bc")):
        assert cached(cache, range(8), other) == 0


def test_only_published_tokens_match():
    cache = new_cache()
    tokens = as_tokens(range(12))
    handle = acquire(cache, A, tokens)
    for computed in (0, 3, 6, 12):
        cache.publish(handle, tokens, computed)
        assert cached(cache, tokens) == computed
        check_cache(cache, [handle])
    assert len(list(cache.tree.nodes())) == 1, "a lone writer extends its leaf"


def test_held_prefix_survives_eviction():
    cache = new_cache(pages=8, page_tokens=1)
    insert(cache, [1, 2, 3, 4])
    holder = acquire(cache, A, [1, 2, 3, END])
    check_cache(cache, [holder])
    insert(cache, [1, 2, 9])
    check_cache(cache, [holder])
    evictor = acquire(cache, B, range(4))
    check_cache(cache, [holder, evictor])
    assert [cached(cache, tokens) for tokens in ([1, 2, 3, 4], [1, 2, 9])] == [3, 2]
    cache.release(holder)
    cache.release(evictor)
    check_cache(cache, [])
    assert held_pages(cache) == 0


def test_a_second_copy_of_a_page_is_freed_and_its_request_repointed():
    cache = new_cache()
    tokens = as_tokens(range(10))
    first, second = acquire(cache, A, tokens), acquire(cache, A, tokens)
    cache.publish(first, tokens, 10)
    cache.publish(second, tokens, 10)
    assert second.pages[:2] == first.pages[:2]
    assert second.pages[2] != first.pages[2], "each goes on writing its own last page"
    assert held_pages(cache) == 4
    check_cache(cache, [first, second])


def test_a_longer_turn_replaces_the_partial_page_it_continues():
    cache = new_cache()
    for length in (2, 3, 6, 7, 11):
        insert(cache, range(length))
        assert cached_pages(cache) == -(-length // 4)


def test_lru_trims_the_tail_of_the_least_recently_used_leaf():
    cache = new_cache(pages=7)
    insert(cache, range(12))
    insert(cache, range(100, 112))
    insert(cache, range(12))
    insert(cache, range(200, 208), B)
    assert cached(cache, range(12)) == 12
    assert cached(cache, range(100, 112)) == 8


def test_a_repeated_prompt_shorter_than_a_page_counts_as_used():
    cache = new_cache(pages=3)
    for tokens in ([1, 2], [3, 4], [1, 2], [5, 6], [7, 8]):
        insert(cache, tokens)
    assert (cached(cache, [1, 2]), cached(cache, [3, 4])) == (2, 0)


def test_lookups_and_refusals_change_nothing():
    cache = new_cache(pages=4)
    insert(cache, range(8))
    insert(cache, range(100, 108))
    assert cached(cache, range(6)) == 6
    assert acquire(cache, A, range(17)) is Shortage.POOL
    assert acquire(cache, A, [0, 1, 2, 3, END], borrows=False) is Shortage.POOL
    assert len(list(cache.tree.nodes())) == 2
    insert(cache, range(200, 208))
    assert (cached(cache, range(8)), cached(cache, range(100, 108))) == (0, 8)


def test_a_prompt_as_large_as_the_pool_can_reuse_its_own_last_page():
    cache = new_cache(pages=2)
    pages = insert(cache, range(8))
    assert acquire(cache, A, range(8)).copy == PageCopy(pages[1], pages[1], 3)


def test_with_caching_off_nothing_is_kept():
    cache = new_cache(kind=NoPrefixCache)
    insert(cache, range(10))
    assert (cached(cache, range(10)), cache.pool.allocator.free_pages) == (0, 64)


def test_freeing_a_page_twice_is_an_error():
    allocator = PageAllocator(2)
    pages = allocator.allocate(1)
    allocator.free(pages)
    with pytest.raises(ValueError, match="already free"):
        allocator.free(pages)
