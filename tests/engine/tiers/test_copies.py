"""Pages on their way to host memory and back: budgets, slots, and copies that take time."""

from concurrent.futures import Future
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers import budgets, restoring
from kvgrove.engine.tiers.pool_storage import ONE_RANK, PoolStorage, Ranks, RankStorage
from kvgrove.engine.tiers.tier import Tier
from kvgrove.engine.tiers.tiers import Tiers
from kvgrove.errors import StartError
from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.page_transfers import PageTransfers
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.protocol import Caching, Purge, Segment
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.engine.driving import Driver
from tests.engine.tiers.driving import PERSISTS, Tiered, check_announced_writes, prompt

A, B = prompt(1), prompt(2)
QWEN3_8B, SMALL = KVShape(36, 32, 8, 128, 16), KVShape(1, 1, 1, 8, 16)


def make_pool(shape, pages):
    return KVCache(ReferenceBackend(torch.device("cpu"), torch.bfloat16), [shape], pages)


@pytest.fixture
def start(tiny_model, tmp_path):
    return partial(Tiered, tiny_model, tmp_path / "cache", host_cache_gb=0.1, disk_cache_gb=0)


@pytest.fixture
def held(monkeypatch):
    """Call it with "upload" or "download". Such copies then wait until its result is called."""

    def hold(name):
        copy, waiting = getattr(PageTransfers, name), []

        def launch(*arguments):
            if name == "download":
                copy(*arguments)
            waiting.append((arguments, Future()))
            return waiting[-1][1]

        def release():
            assert waiting
            monkeypatch.setattr(PageTransfers, name, copy)
            while waiting:
                arguments, future = waiting.pop(0)
                future.set_result(copy(*arguments).result() if name == "upload" else 0.0)

        monkeypatch.setattr(PageTransfers, name, launch)
        return release

    return hold


def test_2048_tokens_of_an_8b_model_are_back_and_run_in_the_second_step():
    pool, cache = make_pool(QWEN3_8B, 130), PrefixCache(130, 16, Rules())
    assert pool.page_bytes == 2_359_296
    storage = PoolStorage(pool, 128, ONE_RANK)
    tiers = Tiers(cache, storage, Tier(2**30, pool.page_bytes, cache.accounts), None, 0.0)
    scheduler = Scheduler(cache, Limits(8192, 4, session_wait_seconds=0), tiers)
    tokens, edges = prompt(1, 2049), pool.memory.pages[:, :: pool.page_bytes - 1]

    def step():
        tiers.work()
        return scheduler.plan().chunks

    scheduler.add(first := Sequence(0, Namespace("a"), as_tokens(tokens), 1))
    step()
    marks = torch.arange(1, 129, dtype=torch.uint8)[:, None].expand(-1, 2)
    edges[first.handle.pages[:128]] = marks
    scheduler.commit({0: [5]})
    scheduler.end(first)
    cache.pool.free(first.account, cache.pool.allocate(first.account, 130, 130))
    edges.zero_()

    scheduler.add(again := Sequence(1, Namespace("a"), as_tokens(tokens), 1))
    assert step() == []
    assert [(chunk.start, chunk.stop) for chunk in step()] == [(2048, 2049)]
    assert torch.equal(edges[again.handle.pages[:128]], marks)


@pytest.mark.parametrize(
    ("page_bytes", "entry_pages", "read_ahead_pages"),
    [(2**13, 64, 16384), (196_608, 42, 682), (2_359_296, 8, 256), (2**23, 4, 128), (2**31, 1, 1)],
)
def test_entries_and_the_read_ahead_follow_the_page_size(page_bytes, entry_pages, read_ahead_pages):
    assert budgets.entry_pages(page_bytes) == entry_pages
    assert budgets.read_ahead_pages(page_bytes, 16) == read_ahead_pages


@pytest.mark.parametrize("direction", ["download", "upload"])
def test_nothing_uses_a_page_whose_copy_is_in_flight_and_others_run(
    start, tiny_model, held, direction
):
    engine = start(kv_cache_tokens=320)
    expected = engine.one(A).token_ids
    release = held(direction)
    engine.one(prompt(999, 319), tenant="flood", max_tokens=1, store=False)
    waiting = [engine.replies[engine.submit(A, max_tokens=4)] for _ in range(2)]
    other = engine.replies[engine.submit(B[:40], "b")]
    while other.finish is None:
        engine.step()
    assert other.token_ids == Driver(tiny_model).one(B[:40]).token_ids
    assert engine.engine.cache.lookup(Namespace("a"), as_tokens(A)) == 0
    assert not any(reply.token_ids for reply in waiting)

    release()
    engine.drain()
    assert all(reply.finish.cached_tokens >= 192 for reply in waiting)
    assert all(reply.token_ids == expected for reply in waiting)


def test_a_purge_during_an_upload_leaves_nothing_cached(start, held):
    engine = start()
    expected = engine.one(A).token_ids
    engine.flood()
    release = held("upload")
    reply = engine.replies[engine.submit(A, max_tokens=4)]
    for _ in range(2):
        engine.step()
    engine.ask(Purge(0, "a"))
    release()
    engine.drain()
    assert reply.token_ids == expected
    assert (engine.engine.stats(0).cached_tokens, engine.tier("host").cached_tokens) == (0, 0)


def test_a_step_announces_the_pages_that_it_computes_copies_or_blends(tiny_model, monkeypatch):
    driver = Driver(tiny_model, device="cpu", kv_cache_tokens=1024)
    check_announced_writes(driver.engine, monkeypatch)
    driver.one(A)
    assert driver.one(A[:40] + B[:5]).finish.cached_tokens == 40
    for start in (20, 30):
        caching = Caching(blends=True, segments=(Segment(start, start + 100),))
        reply = driver.one(prompt(start, start) + B[:110], caching=caching)
    assert reply.finish.blended_tokens > 32


def test_a_host_tier_that_cannot_be_mapped_is_refused(start):
    with pytest.raises(StartError, match=r"Cannot map .* Lower --host-cache-gb"):
        start(host_cache_gb=2.0**31)


def test_an_admission_searches_the_tiers_once(start, monkeypatch):
    engine = start()
    engine.one(A)
    engine.flood()
    monkeypatch.setattr(restoring, "search", search := Mock(wraps=restoring.search))
    assert (engine.cached(A), search.call_count) == (192, 1)


@pytest.mark.parametrize("direction", ["download", "upload"])
def test_slots_go_to_nobody_else_until_their_copy_has_ended(held, direction):
    storage = PoolStorage(make_pool(SMALL, 4), 2, ONE_RANK)
    release = held(direction)
    if direction == "download":
        assert not storage.export_pages([0, 1]).cancel()
    else:
        storage.import_pages([0], storage.allocate(2), 1)
    assert storage.allocate(1) is None
    assert storage.export_pages([2]) is None
    release()
    assert storage.allocate(2) is not None


def test_without_slots_a_save_is_dropped_and_a_read_waits_and_then_gives_up(start):
    engine = start(PERSISTS, host_cache_gb=0, disk_cache_gb=0.001)
    expected, storage = engine.one(A).token_ids, engine.engine.tiers.storage
    engine.flood()
    taken = list(iter(lambda: storage.allocate(1), None))
    engine.one(B)
    assert (engine.tier().cached_tokens, engine.tier().dropped_tokens) == (192, 192)

    reply = engine.replies[engine.submit(A, max_tokens=4)]
    for _ in range(3):
        engine.step()
    assert not reply.token_ids
    engine.skip(restoring.PATIENCE_SECONDS + 1)
    engine.drain()
    assert (reply.finish.cached_tokens, reply.token_ids) == (0, expected)

    taken.clear()
    engine.flood()
    assert engine.cached(A) == 192


def test_a_page_has_every_ranks_part_and_is_whole_only_when_all_have_copied(tmp_path):
    pools, sent = [make_pool(SMALL, 4) for _ in range(2)], []
    for rank, pool in enumerate(pools):
        pool.memory.pages[:] = torch.arange(4)[:, None] + 10 * rank

    def broadcast(transfer):
        sent.append((transfer, Future()))
        return [sent[-1][1]]

    def follow():
        transfer, future = sent.pop()
        future.set_result(follower.copy(transfer).result())

    with (tmp_path / "host").open("w+b") as file:
        ranks = Ranks(2, file.fileno(), broadcast)
        leader, follower = PoolStorage(pools[0], 5, ranks), RankStorage(pools[1], 5, ranks, 1)
    exported = leader.export_pages([3, 1])
    assert not exported.done()
    follow()
    data = b"".join(exported.result().buffers())
    assert data == b"".join(bytes([mark]) * pools[0].page_bytes for mark in (3, 13, 1, 11))

    received = leader.allocate(2)
    with pytest.raises(ValueError, match="2 pages have"):
        received.fill(data[1:])
    received.fill(data)
    imported = leader.import_pages([0], received, 1)
    assert not imported.done()
    follow()
    assert imported.done()
    assert [pool.memory.pages[0].unique().tolist() for pool in pools] == [[1], [11]]
    assert leader.page_format != pools[0].page_format
