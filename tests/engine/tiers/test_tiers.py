"""The tiers through a real engine. A prompt of 200 tokens has 192 in whole pages."""

import errno
import os
import threading
from functools import partial
from random import Random

import pytest
from msgspec import structs

from kvgrove.cluster.chains import Chains
from kvgrove.engine.tiers import budgets, disk, restoring, saving
from kvgrove.engine.tiers.files import TenantFolder
from kvgrove.errors import StartError
from kvgrove.protocol import (
    Caching,
    Configure,
    Flush,
    PagesQuery,
    PromptLease,
    Purge,
    PurgeGeneration,
    RetainWarmups,
    SessionQuery,
    TierTerms,
    session_mark,
)
from kvgrove.worker.core import WorkerCore
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import OPERATOR, Namespace
from tests.engine.driving import Driver
from tests.engine.tiers.driving import PERSISTS, Tiered, prompt
from tests.radix.invariants import check_cache
from tests.tiny import make_model

A, B = prompt(1), prompt(2)
HOST_ONLY = {"host_cache_gb": 0.1, "disk_cache_gb": 0}
EACH_TIER = pytest.mark.parametrize("tier", [HOST_ONLY, {}], ids=["host", "disk"])


@pytest.fixture
def start(tiny_model, tmp_path):
    return partial(Tiered, tiny_model, tmp_path / "cache")


@pytest.fixture(scope="module")
def cold(tiny_model):
    driver = Driver(tiny_model, enable_prefix_caching=False)
    return lambda tokens: driver.one(tokens, max_tokens=4).token_ids


@pytest.mark.parametrize(
    "settings",
    [
        HOST_ONLY,
        {},
        {"kernels": "reference", "block_size": 8},
        {"kv_cache_dtype": "fp8"},
        {"async_scheduling": True, "eviction_policy": "adaptive"},
    ],
    ids=str,
)
def test_an_evicted_prefix_comes_back_and_counts_as_cached(start, settings):
    engine = start(rules=Rules(settings.get("eviction_policy", "elastic")), **settings)
    first = engine.one(A)
    engine.flood()
    again = engine.one(A)

    assert again.token_ids == first.token_ids
    assert again.finish.cached_tokens >= 192
    assert again.finish.cached_tokens + again.finish.computed_tokens == len(A)
    assert engine.engine.stats(0).tenants["a"].restored_tokens >= 192


def test_what_host_memory_cannot_keep_goes_on_to_disk(start, cold):
    engine = start(host_cache_gb=0.1)
    engine.one(A)
    engine.flood()
    room_gb = 1.5 * engine.tier("host").used_bytes / 2**30
    assert not engine.files()

    engine = engine.restarted(host_cache_gb=room_gb)
    for tokens in (A, B):
        engine.one(tokens)
        engine.flood()
    assert (engine.tier("host").cached_tokens, engine.tier().cached_tokens) == (192, 192)
    reply = engine.one(A)
    assert (reply.finish.cached_tokens, reply.token_ids) == (192, cold(A))
    assert engine.tier().restored_tokens == 192


def test_what_host_memory_refuses_goes_straight_to_disk(start):
    engine = start(host_cache_gb=0.1)
    engine.one(A)
    engine.flood()
    engine = engine.restarted(host_cache_gb=1.5 * engine.tier("host").used_bytes / 2**30)
    for tokens, session_id in [(A, "leased"), (B, "")]:
        engine.one(tokens, session_id=session_id)
        engine.flood()
    assert (engine.tier("host").cached_tokens, engine.tier().cached_tokens) == (192, 192)
    assert engine.cached(B) == 192


def test_with_caching_off_nothing_is_restored(start):
    engine = start(PERSISTS)
    engine.one(A)
    engine = engine.restarted(enable_prefix_caching=False)
    assert (engine.cached(A), engine.tier().restored_tokens) == (0, 0)


@EACH_TIER
def test_no_other_tenant_salt_or_reuse_mode_hits_an_entry(start, tier):
    engine = start(**tier)
    engine.one(A, "a", salt="bc")
    engine.flood()
    others = [("b", {"salt": "bc"}), ("ab", {"salt": "c"}), ("a", {})]
    for tenant, caching in [*others, ("a", {"salt": "bc", "blends": True})]:
        assert engine.cached(A, tenant, **caching) == 0
    assert engine.cached(A, "a", salt="bc") == 192


def test_only_a_persisting_tenant_finds_its_cache_after_a_crash(start, cold):
    engine = start({"a": PERSISTS["a"]}, kv_cache_tokens=512)
    engine.one(B, "b")
    for _ in range(2):
        engine.one(prompt(len(engine.replies), 400), "c")
    engine.one(A, "a")
    assert engine.engine.stats(0).tenants["b"].disk_tokens == 192

    engine = engine.restarted(PERSISTS)
    assert len(engine.files()) == 1
    reply = engine.one(A, "a")
    assert (reply.finish.cached_tokens, reply.token_ids) == (192, cold(A))
    assert engine.cached(B, "b") == 0


def test_a_start_erases_what_its_keys_weights_and_kv_type_do_not_open(start, tmp_path):
    engine = start(PERSISTS)
    engine.one(A)
    bystander = engine.folder / "shared-0" / "notes.txt"
    bystander.write_text("not an entry")
    changes = [
        {"terms": {}},
        {"terms": {"b": PERSISTS["a"]}},
        {"generations": {"a": PurgeGeneration(id="purged meanwhile")}},
        {"model": make_model(tmp_path / "other", seed=1)},
        {"kv_cache_dtype": "fp8"},
        {"dtype": "bfloat16"},
        {"kernels": "reference"},
        {"block_size": 32},
    ]
    for change in changes:
        other = engine.restarted(**change)
        assert not other.files(), change
        assert other.cached(A) == 0
        assert (other.folder / "shared-0" / "notes.txt").exists()


def flip(place):
    def damage(path, other):
        data = bytearray(path.read_bytes())
        data[place] ^= 1
        path.write_bytes(data)

    return damage


DAMAGES = {
    "truncated": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path, other: path.write_bytes(b""),
    "flipped header": flip(40),
    "flipped body": flip(-100),
    "another version": flip(7),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_a_counted_miss_and_the_cold_output(start, cold, damage):
    engine = start(PERSISTS)
    engine.one(A)
    (path,) = engine.files()
    engine.one(B)
    (other,) = set(engine.files()) - {path}
    engine.flood()
    DAMAGES[damage](path, other)

    # A running worker has read the header already, and a start cannot know of a file that is gone.
    readers = [engine.restarted()] if damage != "deleted" else []
    readers += [engine] if damage not in ("flipped header", "another version") else []
    for each in readers:
        reply = each.one(A)
        assert (reply.finish.cached_tokens, reply.token_ids) == (0, cold(A))
        assert each.tier().damaged_tokens > 0
        each.flood()
        assert each.cached(A) == 192


def test_a_full_disk_drops_entries_until_there_is_room(start, cold, monkeypatch, caplog):
    def write_half(folder, entry, data):
        write(folder, entry, [data[0][:100]])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine, write = start(PERSISTS), TenantFolder.write
    with monkeypatch.context() as full:
        full.setattr(TenantFolder, "write", write_half)
        engine.one(A)
        engine.flood()
        engine.skip(0)
    assert engine.tier().dropped_tokens >= 192
    assert (engine.tier().used_bytes, engine.files()) == (0, [])
    assert caplog.text.count("No space left on device") == 1

    reply = engine.one(A)
    assert (reply.finish.cached_tokens, reply.token_ids) == (0, cold(A))
    assert reply.finish.loss.cause == "evicted"
    assert engine.restarted().cached(A) == 192


def test_no_step_waits_for_a_stuck_writer(start, monkeypatch):
    engine, stuck = start(), threading.Event()
    monkeypatch.setattr(disk, "BACKLOG_BYTES", 1)
    monkeypatch.setattr(TenantFolder, "write", lambda *arguments: stuck.wait(120))
    for tokens in (A, B, prompt(3), A):
        reply = engine.replies[engine.submit(tokens)]
        while reply.finish is None:
            engine.step()
    assert engine.tier().written_tokens == 0
    stuck.set()
    assert engine.tier().dropped_tokens > 0
    assert reply.finish.cached_tokens == 192  # from the memory that waits to be written


def test_a_flood_that_fills_the_writers_backlog_drops_only_its_own_entries(start, monkeypatch):
    engine, stuck, write = start(), threading.Event(), TenantFolder.write
    monkeypatch.setattr(disk, "BACKLOG_BYTES", 36 * engine.engine.tiers.disk.page_bytes)
    monkeypatch.setattr(TenantFolder, "write", lambda *args: stuck.wait(120) and write(*args))
    floods = [(prompt(seed, 250), "flood") for seed in range(10, 18)]
    for tokens, tenant in [*floods[:6], (A, "a"), *floods[6:]]:
        reply = engine.replies[engine.submit(tokens, tenant, max_tokens=1)]
        while reply.finish is None:
            engine.step()
    stuck.set()
    assert engine.tier().dropped_tokens > 0
    assert engine.cached(A) == 192


def test_a_flood_of_paths_to_persist_drops_only_its_own(start, monkeypatch):
    monkeypatch.setattr(saving, "_WAITING_PATHS", 4)
    engine = start(PERSISTS, kv_cache_tokens=2048)
    for seed in range(10, 18):
        engine.submit(prompt(seed, 32), "b", max_tokens=1)
    engine.submit(A[:40], "a", max_tokens=1)
    engine.drain()
    assert engine.tier().dropped_tokens > 0
    assert engine.restarted().cached(A) == 32


@pytest.fixture
def stuck_read(start, monkeypatch):
    """An engine, a sequence that waits for the disk, and the event that lets the disk answer."""
    engine, stuck, read = start(kv_cache_tokens=320), threading.Event(), TenantFolder.read_data
    engine.one(A)
    engine.one(prompt(999, 319), tenant="flood", max_tokens=1, store=False)
    monkeypatch.setattr(TenantFolder, "read_data", lambda *args: stuck.wait(120) and read(*args))
    sequence_id = engine.submit(A, max_tokens=4)
    engine.step()
    assert engine.engine.stats(0).held_tokens == 208
    yield engine, sequence_id, stuck
    stuck.set()


def test_others_run_while_one_waits_for_the_disk_and_it_gives_up_in_the_end(stuck_read, cold):
    engine, sequence_id, _ = stuck_read
    other = engine.replies[engine.submit(B[:40], "b")]
    while other.finish is None:
        engine.step()
    assert not engine.replies[sequence_id].token_ids

    engine.skip(restoring.PATIENCE_SECONDS + 1)
    engine.drain()
    assert engine.replies[sequence_id].token_ids == cold(A)


def test_a_flush_waits_for_writes_and_not_for_a_restore(stuck_read, monkeypatch):
    engine, _, _ = stuck_read
    waits = []
    monkeypatch.setattr(engine.engine.tiers.disk, "wait", waits.append)
    engine.engine.answer(Flush(0, 1))
    assert len(waits) == 1


def test_one_slow_step_is_not_taken_for_a_slow_disk(stuck_read):
    engine, sequence_id, stuck = stuck_read
    engine.skip(restoring.PATIENCE_SECONDS + 1)  # no read has begun
    engine.step()
    stuck.set()
    engine.drain()
    assert engine.replies[sequence_id].finish.cached_tokens == 192


@pytest.mark.parametrize("event", ["cancel", "purge"])
def test_a_load_that_is_overtaken_leaves_nothing_in_the_pool(stuck_read, event):
    engine, sequence_id, stuck = stuck_read
    if event == "cancel":
        engine.engine.cancel(sequence_id)
    else:
        engine.ask(Purge(0, "a"))
    stuck.set()
    engine.drain()
    assert engine.replies[sequence_id].finish.cached_tokens == 0
    assert engine.engine.stats(0).cached_tokens == 0


def test_choices_of_one_prompt_share_one_load(start):
    engine = start(kv_cache_tokens=512)
    engine.one(A)
    engine.one(prompt(9, 511), "flood", 1)
    with pytest.MonkeyPatch.context() as counting:
        reads, read = [], TenantFolder.read_data
        counting.setattr(TenantFolder, "read_data", lambda *args: reads.append(1) or read(*args))
        replies = engine.batch([A] * 3)
    assert all(reply.finish.cached_tokens >= 192 for reply in replies)
    assert len(reads) == 1


@pytest.mark.parametrize("policy", ["fair", "fcfs"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_six_tenants_that_restore_at_once_each_load_their_entries_once_and_use_them(
    start, cold, monkeypatch, policy, overlaps
):
    monkeypatch.setattr(budgets, "MOST_ENTRY_PAGES", 3)
    prompts = {name: prompt(seed) for seed, name in enumerate("abcdef")}
    engine = start({name: TierTerms(key=name.encode() * 32) for name in prompts})
    for name, tokens in prompts.items():
        engine.one(tokens, name)
    engine = engine.restarted(
        kv_cache_tokens=480, scheduling_policy=policy, async_scheduling=overlaps
    )
    reads, read = [], TenantFolder.read_data
    monkeypatch.setattr(
        TenantFolder, "read_data", lambda *args: reads.append(args[1]) or read(*args)
    )
    asked = {engine.submit(each, name, max_tokens=4): each for name, each in prompts.items()}
    engine.drain()
    for sequence_id, tokens in asked.items():
        reply = engine.replies[sequence_id]
        assert (reply.finish.cached_tokens, reply.token_ids) == (192, cold(tokens))
    assert len(reads) == len(set(reads)) == 6 * 4
    assert engine.tier().restored_tokens == 6 * 192
    assert all(engine.engine.stats(0).tenants[name].hit_tokens == 192 for name in prompts)
    check_cache(engine.engine.cache, [])


def test_a_flood_of_restores_gets_only_its_weighted_share_of_the_reads(start, monkeypatch):
    monkeypatch.setattr(budgets, "MOST_ENTRY_PAGES", 1)
    monkeypatch.setattr(budgets, "MOST_READ_AHEAD_BYTES", 1)
    engine = start(PERSISTS, Rules(shares={"a": Share(weight=3)}), kv_cache_tokens=2048)
    asked = [*((prompt(seed), "b") for seed in range(10, 16)), (A, "a")]
    for tokens, tenant in asked:
        engine.one(tokens, tenant)
    engine, readers, read = engine.restarted(), [], TenantFolder.read_data
    monkeypatch.setattr(
        TenantFolder, "read_data", lambda *args: readers.append(args[1].tenant_id) or read(*args)
    )
    for tokens, tenant in asked:
        engine.submit(tokens, tenant, max_tokens=1)
    engine.drain()
    assert readers[:17].count("a") == 12


@pytest.mark.parametrize("tokens", [192, 193, 200])
@pytest.mark.parametrize("in_pool", [0, 40])
def test_a_restore_continues_a_partly_matched_page_and_leaves_the_last_token(
    start, cold, tokens, in_pool
):
    engine = start(PERSISTS)
    engine.one(A)
    engine = engine.restarted()
    if in_pool:
        engine.one(A[:in_pool], max_tokens=1)
    reply = engine.one(A[:tokens])
    assert (reply.finish.cached_tokens, reply.token_ids) == (min(tokens - 1, 192), cold(A[:tokens]))
    assert reply.finish.forward_tokens == reply.finish.computed_tokens + 3
    check_cache(engine.engine.cache, [])


def test_a_restore_yields_its_pages_to_a_tenant_that_is_owed_them_and_resumes(stuck_read, cold):
    engine, sequence_id, stuck = stuck_read
    engine.rules = Rules(shares={"b": Share(weight=100)})
    engine.engine.answer(Configure(0, engine.rules))
    heavy = engine.replies[engine.submit(B, "b")]
    for _ in range(20):
        engine.step()
    assert heavy.finish is not None
    stuck.set()
    engine.drain()
    reply = engine.replies[sequence_id]
    assert (reply.finish.cached_tokens, reply.token_ids) == (192, cold(A))


def test_a_prefix_is_computed_while_loading_measures_slower(start):
    engine = start()
    engine.one(A)
    tiers = engine.engine.tiers
    engine.engine.scheduler.pacer.chunk_seconds = lambda start, tokens: tokens * 0.001
    for seconds_a_token, cached_tokens in [(0.002, 0), (0.0, 192)]:
        engine.flood()
        tiers.restorer.loading[tiers.disk].add(10**9, seconds_a_token * 10**9)
        assert engine.cached(A) == cached_tokens


def test_a_request_that_stores_nothing_reads_the_tiers_and_writes_none(start):
    engine = start(PERSISTS)
    engine.one(A[:100])
    engine.flood()
    assert engine.cached(A, store=False) == 96
    engine.flood()
    assert engine.tier().cached_tokens == 96


def test_an_entry_continues_a_published_prefix_that_is_itself_never_stored(start, cold):
    engine = start(PERSISTS)
    engine.one(A[:70], OPERATOR.tenant_id, 0)
    engine.one(A)
    assert engine.tier().cached_tokens == 192 - 64

    engine = engine.restarted()
    engine.one(A[:70], OPERATOR.tenant_id, 0)
    reply = engine.one(A)
    assert (reply.finish.cached_tokens, reply.finish.published_tokens) == (192, 64)
    assert reply.token_ids == cold(A)


@pytest.mark.parametrize("where", ["host", "disk", "disk after a restart"])
def test_entries_that_continue_a_published_prefix_go_with_it_and_no_others(start, where):
    engine = start(PERSISTS, **(HOST_ONLY if where == "host" else {}))
    for tokens in (A, B):
        engine.one(tokens[:40], OPERATOR.tenant_id, 0)
        engine.one(tokens[:150])
    engine.one(prompt(3, 150))
    engine.one(prompt(4, 180), "flood", store=False)
    engine.flood()
    if where.endswith("restart"):
        engine = engine.restarted()
    name = where.split()[0]
    assert engine.tier(name).cached_tokens == 112 + 112 + 144
    engine.ask(RetainWarmups(0, {"kept": B[:40]}))
    assert engine.tier(name).cached_tokens == 112 + 144
    assert len(engine.files()) == (2 if name == "disk" else 0)
    engine.one(B[:40], OPERATOR.tenant_id, 0)
    assert (engine.cached(B[:150]), engine.cached(A[:150])) == (144, 0)


def test_what_is_cached_after_a_purge_is_persisted_under_the_new_generation(start):
    engine = start(PERSISTS, generations={"a": PurgeGeneration()})
    engine.one(A)
    engine.sync_purges({"a": PurgeGeneration(id="/next")})
    engine.one(B)
    later = engine.restarted()
    assert (len(later.files()), later.cached(A), later.cached(B)) == (1, 0, 192)


@EACH_TIER
@pytest.mark.parametrize("purge", [Purge(0, "a"), Purge(0, "a", True), Purge(0, None)], ids=str)
def test_a_purge_reaches_each_tier(start, tier, purge):
    engine = start(PERSISTS, **tier)
    engine.one(A, "a")
    engine.one(B, "b")
    engine.flood()
    engine.ask(purge)
    assert len(engine.files()) == (not tier and purge.tenant_id is not None)
    reply = engine.one(A)
    assert (reply.finish.cached_tokens, reply.finish.loss.cause) == (0, "purged")
    assert engine.cached(B, "b") == (192 if purge.tenant_id else 0)


def test_closing_a_session_erases_what_only_it_used_even_after_a_restart(start):
    engine = start(PERSISTS, generations={"a": PurgeGeneration()})
    engine.one(A, session_id="one")
    engine.one(A[:100] + B[:100], session_id="two")
    marks = (session_mark(b"key", "one"),)
    closed = {"a": PurgeGeneration(closes=1, closed_sessions=marks, mark_key=b"key")}
    offline, revived = engine.restarted(generations=closed), engine.restarted()
    engine.flood()
    for each in (engine, revived):
        each.sync_purges(closed)
    for each in (engine, revived, offline):
        assert each.cached(A, store=False) == 96
        assert each.cached(A[:100] + B[:100], store=False) == 192

    offline.one(A, session_id="one")  # the id is free again
    assert offline.restarted().cached(A) == 192
    forgotten = {"a": structs.replace(closed["a"], closes=5)}
    assert offline.restarted(generations=forgotten).cached(A) == 96


@EACH_TIER
def test_idle_time_leases_and_sessions_end_in_each_tier(start, tier):
    share = Share(max_idle_seconds=1000, session_ttl_seconds=2000)
    engine = start(rules=Rules(default=share), **tier)
    engine.one(A)
    engine.one(B, session_id="s")
    engine.one(prompt(3), leases=(PromptLease(200, 2000),))
    engine.one(prompt(4), session_id="extended")
    engine.flood()
    engine.ask(SessionQuery(0, "a", "extended", "extend", 4000))
    for entries in (4, 3, 2, 1, 0):
        assert engine.tier("host" if tier else "disk").cached_tokens == entries * 192
        assert len(engine.files()) == (0 if tier else entries)
        engine.skip(1001)
    assert engine.one(A).finish.loss.cause == "expired"


def test_time_passes_while_the_server_is_down_and_use_renews(start):
    engine = start(PERSISTS, Rules(default=Share(max_idle_seconds=1000)), kv_cache_tokens=512)
    engine.one(A)
    engine.one(B)
    engine.skip(600)
    engine.one(B)
    engine.skip(0)
    later = engine.restarted(later_seconds=600)
    assert (len(later.files()), later.cached(A), later.cached(B)) == (1, 0, 192)


def test_a_restore_stays_within_its_tenants_cap_and_out_of_reserves(start):
    shares = {"a": Share(max_tokens=224), "b": Share(reserved_tokens=208)}
    engine = start(rules=Rules(shares=shares), kv_cache_tokens=448)
    engine.one(prompt(3), "b")
    for tokens in (A, B):
        engine.one(tokens)
    assert engine.cached(A) >= 192
    tenants = engine.engine.stats(0).tenants
    assert tenants["a"].restored_tokens > 0
    assert tenants["a"].cached_tokens <= 224
    assert (tenants["b"].cached_tokens, tenants["b"].evicted_tokens) == (208, 0)


@pytest.mark.parametrize("policy", ["fair", "fcfs"])
@pytest.mark.parametrize("limit", [{"max_tokens": 224}, {}], ids=["cap", "pool"])
def test_loads_that_do_not_fit_together_take_turns(start, limit, policy):
    rules, pool_tokens = Rules(default=Share(**limit)), 2048 if limit else 256
    engine = start(rules=rules, kv_cache_tokens=pool_tokens, scheduling_policy=policy, **HOST_ONLY)
    prompts = [prompt(seed) for seed in range(9)]
    for tokens in prompts:
        engine.one(tokens)
    sequence_ids = [engine.submit(tokens, "a", max_tokens=4) for tokens in prompts[:8]]
    engine.drain()
    assert all(engine.replies[each].finish.cached_tokens >= 192 for each in sequence_ids)
    assert engine.tier("host").restored_tokens <= 8 * 192


def test_the_router_hears_of_pages_until_they_have_left_every_tier(start):
    engine = start(PERSISTS, hash_key=b"key")
    engine.one(A)
    engine = engine.restarted()
    (chain,) = Chains(b"key", 16, lambda page_hash: False).of(Namespace("a"), A)
    core = WorkerCore(engine.engine)
    assert core.handle([PagesQuery(0)])[-1].hashes == chain
    engine.one(A)
    engine.flood()
    assert not core.handle([])
    assert sorted(core.handle([Purge(0, "a")])[0].removed) == sorted(chain)


def test_a_folder_has_one_worker_and_replicas_that_are_gone_lose_theirs(start):
    engine = start(PERSISTS)
    with pytest.raises(StartError, match="its own --disk-cache-dir"):
        start()
    start(PERSISTS, replica="shared-1").one(A)
    engine.ask(Configure(0, Rules(), PERSISTS, ["shared-0", "shared-1"]))
    assert len(engine.files()) == 1
    engine.ask(Configure(0, Rules(), PERSISTS, ["shared-0"]))
    assert [path.name for path in engine.folder.iterdir()] == ["shared-0"]


@pytest.mark.parametrize("policy", ["elastic", "adaptive", "hard_partition"])
def test_sessions_with_code_words_are_spilled_and_restored_under_load(start, cold, policy):
    random, rules = Random(0), Rules(policy, shares={"a": Share(reserved_tokens=192)})
    terms = {"a": PERSISTS["a"], "b": TierTerms(max_tokens=400)}
    engine = start(terms, rules, kv_cache_tokens=400, host_cache_gb=0.0002)
    histories = {(random.choice("abc"), str(n)): A[:40] + prompt(n, 30) for n in range(8)}
    for _ in range(4):
        asked = {}
        for (tenant, session_id), history in random.sample(list(histories.items()), 8):
            history += prompt(random.random(), random.randrange(1, 25))
            caching = Caching(session_id=session_id)
            asked[engine.submit(history, tenant, caching, max_tokens=4)] = history
        engine.drain()
        check_cache(engine.engine.cache, [])
        for sequence_id, history in asked.items():
            assert engine.replies[sequence_id].token_ids == cold(history)
    assert engine.tier("host").restored_tokens > 0
    assert engine.tier().restored_tokens > 0
    assert sum(path.stat().st_size for path in engine.files()) <= engine.tier().capacity_bytes
