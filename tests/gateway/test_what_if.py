import asyncio
from functools import wraps
from itertools import count
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from kvgrove.cluster.dispatch import Route
from kvgrove.gateway.insight.what_if.hashing import TraceHasher
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.insight.what_if.ring import EventRing, in_blocks
from kvgrove.gateway.insight.what_if.simulator import CHILD_MODULE, Simulator
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.protocol import Caching, Finish, PromptLease
from kvgrove.simulation.answer import Question
from kvgrove.simulation.traces.files import trace_lines
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.trace import Purge, Request, Unpin
from kvgrove.system.child_process import ChildProcess
from kvgrove.system.framing import framed
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens, common_tokens
from kvgrove_tenants.directory.config import TenantConfig
from tests.serving import PATIENCE_SECONDS, wait_until
from tests.simulation.traces import neighbours, request, span, token_trace


def test_hashes_agree_exactly_as_far_as_tokens_do_and_only_in_one_namespace():
    hasher, namespace, tokens = TraceHasher(), Namespace("a"), as_tokens([7] * 40)
    symbols = hasher.symbols(namespace, tokens)
    assert len(set(symbols)) > 35
    for fork in (0, 5, 16, 39):
        other = tokens[:]
        other[fork] = 8
        pairs = zip(symbols, hasher.symbols(namespace, other), strict=True)
        assert sum(left == right for left, right in pairs) == fork
    for elsewhere in (Namespace("b"), Namespace("a", "salt"), Namespace("a", blends=True)):
        assert hasher.symbols(elsewhere, tokens)[:4] != symbols[:4]
    assert TraceHasher().symbols(namespace, tokens)[:4] != symbols[:4]


def entry(tokens, tenant="a", **facts):
    blocks = in_blocks(as_tokens(tokens))
    return Request(tenant=tenant, prompt_tokens=len(tokens), blocks=blocks, **facts)


def test_the_ring_keeps_the_newest_that_fit_its_bytes():
    ring = EventRing(100_000, 16)
    for turn in range(100):
        ring.add(entry(span(1000 * turn, 1000), at_seconds=turn))
        assert ring.size_bytes <= 100_000
    ring.add(entry(span(0, 20_000), at_seconds=100))
    assert [event.at_seconds for event in ring.events()] == span(83, 17)
    ring.forget("a")
    assert (ring.events(), ring.size_bytes) == ([], 0)


def test_a_shared_prefix_is_kept_once_but_counts_toward_the_work_of_a_replay():
    ring, prompt = EventRing(2**20, page_tokens=1), span(0, 100_000)
    for _ in range(25):
        ring.add(entry(prompt))
    first, *_, last = events = ring.events()
    assert len(events) == 20
    assert first.blocks[0] is last.blocks[0]


def test_pins_and_published_prefixes_outlast_the_ring_until_they_end():
    ring = EventRing(2**20, 16, max_events=2)

    def standing(*events):
        for event in (*events, entry([1]), entry([1])):
            ring.add(event)
        assert not any(event.counted for event in ring.events()[:-2])
        return [event.prompt_tokens for event in ring.events()[:-2]]

    assert standing(entry([1, 2], pin="p"), entry([1, 2, 3], ""), entry([4] * 4)) == [2, 3]
    assert standing(entry([5] * 5, pin="p"), Purge(tenant="a")) == [3, 5]
    assert standing(Purge()) == [5]
    assert standing(Unpin(tenant="a", pin="p")) == []


def admitted(recorder, tenant_id, prompt, **caching):
    route = Route(replica="shared-0")
    prompts = [SimpleNamespace(token_ids=prompt, caching=Caching(**caching), route=route)]
    caller = SimpleNamespace(tenant_id=tenant_id, config=TenantConfig(priority=2))
    watch = recorder.watch(caller, SimpleNamespace(prompts=prompts, priority=-1))
    watch.admitted(None)
    return watch


def settle(watch, computed_tokens, output=(), reason="length"):
    times = {"queue_ms": 1000.0, "prefill_ms": 1000.0, "output_ms": 2000.0}
    counts = {"cached_tokens": 0, "computed_tokens": computed_tokens, "output_tokens": len(output)}
    watch.settled([Finish(reason=reason, **counts, **times)], [as_tokens(output)])


async def recorded(recorder):
    names = {"id-a": "a", "id-b": "b"}
    return (await recorder.snapshot(names, Rules(), 64, Server(), {"shared-0"})).events


def on_a_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@pytest.fixture
def recorder():
    return TraceRecorder(2**20, 16, count(0, 10).__next__)


@on_a_loop
async def test_a_request_is_recorded_with_its_times_claims_and_stored_output(recorder):
    claims = {"session_id": "s", "leases": (PromptLease(4, 60.0),), "snapshots": (3, 8)}
    settle(admitted(recorder, "id-a", span(0, 9), **claims), 9, [9, 10, 11])
    recorder.extended("id-a", "s", 5.0)
    settle(admitted(recorder, "id-a", span(0, 20)), 6, reason="cancelled")
    settle(admitted(recorder, "id-a", span(0, 20)), 0, reason="cancelled")
    first, extension, second = await recorded(recorder)
    assert (first.tenant, first.at_seconds, first.running_seconds) == ("a", 11, 3)
    assert (first.leases, first.session, extension.seconds) == (((4, 60),), extension.session, 5)
    assert (first.sent_at_seconds, first.snapshots, first.replica) == (10, (3, 8), "shared-0")
    assert (first.tenant_priority, first.priority) == (2, -1)
    assert first.symbols() == second.symbols()[:11]
    assert second.uncomputed_tokens == 14


@on_a_loop
async def test_the_choice_that_counts_comes_first_so_that_it_does_not_hit_its_siblings(recorder):
    first = Finish(
        reason="length",
        cached_tokens=0,
        computed_tokens=9,
        output_tokens=0,
        queue_ms=2.0,
        prefill_ms=1.0,
        output_ms=0.0,
    )
    finishes = [first, msgspec.structs.replace(first, queue_ms=1.0)]
    admitted(recorder, "id-a", span(0, 9)).settled(finishes, [as_tokens()] * 2)
    assert [event.counted for event in await recorded(recorder)] == [True, False]


@on_a_loop
async def test_tenants_hashes_agree_only_on_what_is_published(recorder):
    for tenant_id, tokens in (("", 21), ("id-a", 40), ("id-b", 40)):
        settle(admitted(recorder, tenant_id, span(0, tokens)), tokens)
    published, a, b = (event.symbols().tobytes() for event in await recorded(recorder))
    assert common_tokens(a, b) == common_tokens(a, published) == 21


@on_a_loop
async def test_a_deleted_tenant_leaves_nothing_even_by_a_request_that_was_open(recorder):
    settle(admitted(recorder, "id-a", span(0, 9)), 9)
    settle(admitted(recorder, "id-b", span(0, 9)), 9)
    still_open = admitted(recorder, "id-a", span(0, 9))
    recorder.forget("id-a")
    settle(still_open, 9)
    assert [event.tenant for event in await recorded(recorder)] == ["b"]


@on_a_loop
async def test_with_no_memory_nothing_is_kept():
    recorder = TraceRecorder(0, 16)
    settle(admitted(recorder, "id-a", span(0, 9)), 9)
    recorder.purged(None)
    assert await recorded(recorder) == []


# Over a billion pages to hash, so it does not end by itself.
ENDLESS = token_trace(
    *[request(span(0, 2**17)), Purge()] * 10_000, page_tokens=1, capacity_tokens=2**17
)
QUESTION = Question(capacity_tokens=2**17)


def test_one_simulation_runs_at_a_time_at_low_priority_and_ends_when_it_is_cancelled():
    async def scenario():
        simulator, before = Simulator(), set(psutil.Process().children())
        first = asyncio.create_task(simulator.answer(ENDLESS, QUESTION))
        await asyncio.sleep(0)
        (child,) = set(psutil.Process().children()) - before
        with pytest.raises(Refusal) as refusal:
            await simulator.answer(ENDLESS, QUESTION)
        assert refusal.value.cause is Cause.CONFLICT
        niceness = min(psutil.Process().nice() + 10, 19)
        await asyncio.to_thread(wait_until, lambda: child.nice() == niceness, "its priority")
        first.cancel()
        await asyncio.to_thread(wait_until, lambda: not child.is_running(), "its end")
        trace = token_trace(*neighbours(), capacity_tokens=128)
        return await simulator.answer(trace, QUESTION)

    assert asyncio.run(scenario()).hit_rate == 160 / 1734


def test_the_process_ends_when_its_server_is_gone(capfd):
    child = ChildProcess(CHILD_MODULE)
    with child.socket:
        for body in (msgspec.json.encode(QUESTION), *trace_lines(ENDLESS), b""):
            child.write(framed(body))
    assert child.wait(PATIENCE_SECONDS) == 0
    assert capfd.readouterr() == ("", "")
