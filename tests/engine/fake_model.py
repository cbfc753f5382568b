"""Drives the real scheduler and cache over a fake KV store that checks every read.

A slot's fake KV is the whole prefix that it was computed from, and the sequence that wrote it. A
read of another prefix would have changed an answer, and one of another namespace is a leak. A page
of recurrent state is likewise the prefix that it has seen. Each also says which kind of page it is.
"""

import zlib
from array import array
from functools import partial
from itertools import count

import msgspec

from kvgrove.engine.plan import Plan
from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.protocol import Caching, Urgency
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.state import StateSize
from kvgrove_radix.tree.tokens import as_tokens
from tests.radix.invariants import check_cache

TENANT = Namespace("a")
STATES = {"recurrent": (2, 0, 0), "window": (0, 3, 1), "both": (1, 2, 2)}


class FakeEngine:
    def __init__(
        self,
        pages=64,
        page_tokens=4,
        step_tokens=16,
        slots=8,
        chunked=True,
        kind=PrefixCache,
        overlaps=False,
        state=None,
        **limits,
    ):
        """`state` is the recurrent pages, window tokens and block pages of a model with state."""
        self.cache = kind(pages, page_tokens, Rules())
        self.size = None
        if state is not None:
            chunk_tokens = step_tokens if chunked else pages * page_tokens
            self.size = StateSize(page_tokens, *state, chunk_tokens)
            shares = kind.shares_prefixes
            self.cache = StatefulCache(pages, self.size, Rules(), shares_prefixes=shares)
        self.scheduler = Scheduler(self.cache, Limits(step_tokens, slots, chunked, **limits))
        self.store = [[None] * page_tokens for _ in range(pages)]
        self.live = {}  # id -> (sequence, max_tokens)
        self.forward_tokens = 0
        self.stranded = []
        self.overlaps = overlaps
        self._uncommitted, self._rows = [], []
        self.on_read = lambda reader, writer: None
        self._ids = count()

    def submit(self, prompt, max_tokens=1, namespace=TENANT, urgency=None, **caching):
        tokens, caching = as_tokens(prompt), Caching(**caching)
        sequence = Sequence(next(self._ids), namespace, tokens, max_tokens, caching)
        sequence.urgency = urgency or Urgency()
        self.live[sequence.id] = (sequence, max_tokens)
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, sequence):
        del self.live[sequence.id]
        self.scheduler.end(sequence)

    def step(self, meanwhile=lambda: None):
        """Plan, call `meanwhile`, run and commit. Returns the plan."""
        sequences = {key: sequence for key, (sequence, _) in self.live.items()}
        plan = msgspec.msgpack.decode(msgspec.msgpack.encode(self.scheduler.plan()), type=Plan)
        stranded = list(self.scheduler.stranded)
        is_busy = self.scheduler.in_flight or stranded
        assert is_busy or not sequences, "there is work, and none was planned"
        for sequence in stranded:
            self.stranded.append(sequence)
            self.cancel(sequence)
        self._check_limits(plan)
        meanwhile()
        self.check()
        if plan.chunks:
            self._uncommitted.append(self._run(plan, sequences))
        if len(self._uncommitted) > (self.overlaps and bool(plan.chunks)):
            self.scheduler.commit(self._uncommitted.pop(0))
        for sequence, max_tokens in list(self.live.values()):
            if (
                sequence.output_tokens == max_tokens
                and sequence.reached_tokens >= sequence.prompt_tokens
            ):
                self.cancel(sequence)
        self.check()
        return plan

    def drain(self, most_steps=5000):
        for _ in range(most_steps):
            if not self.live and not self._uncommitted:
                return
            self.step()
        raise AssertionError("the work did not finish")

    def check(self):
        for sequence in self.scheduler.running:
            assert array("i", sequence.page_table).tolist() == sequence.handle.pages
        check_cache(self.cache, [sequence.handle for sequence in self.scheduler.running])

    def _check_limits(self, plan):
        limits = self.scheduler.limits
        assert len(self.scheduler.running) <= limits.running_sequences
        sizes = [len(chunk.token_ids) for chunk in plan.chunks]
        assert all(sizes)
        if limits.chunked_prefill:
            assert sum(sizes) <= limits.step_tokens
        else:
            assert all(self.live[chunk.sequence_id][0].pending_tokens <= 0 for chunk in plan.chunks)
            assert sum(sizes) - max(sizes, default=0) <= limits.step_tokens

    def _run(self, plan, sequences):
        size = self.cache.page_tokens
        for source, target, tokens in plan.copies:
            self.store[target] = self.store[source][:tokens] + [None] * (size - tokens)
        self._copy(plan.loads)

        known = {key: sequence.tokens[:] for key, sequence in sequences.items()}
        for chunk in plan.chunks:
            if chunk.awaited_row is not None:
                chunk.token_ids = [self._rows[chunk.awaited_row]]
                known[chunk.sequence_id].extend(chunk.token_ids)

        def kv(chunk, position):
            return sequences[chunk.sequence_id], known[chunk.sequence_id][: position + 1].tobytes()

        # As in a real layer, all writes come before any read.
        written = set()
        tables = {chunk.sequence_id: array("i", chunk.page_table) for chunk in plan.chunks}
        for chunk in plan.chunks:
            stop = chunk.start + len(chunk.token_ids)
            tokens = known[chunk.sequence_id]
            assert chunk.token_ids == tokens[chunk.start : stop].tolist()
            generates = sequences[chunk.sequence_id].max_output_tokens > 0
            assert chunk.samples == (generates and stop == len(tokens))
            for position in range(chunk.start, stop):
                page, offset = tables[chunk.sequence_id][position // size], position % size
                assert (page, offset) not in written
                written.add((page, offset))
                self.store[page][offset] = ("kv", *kv(chunk, position))
                for group, page in enumerate(self._window_pages(chunk, position)):
                    self.store[page][offset] = (group, *kv(chunk, position))
            if chunk.state is not None:
                self._recur(chunk, partial(kv, chunk))
        self.forward_tokens += len(written)

        sampled = {}
        for chunk in plan.chunks:
            for position in range(chunk.start + len(chunk.token_ids)):
                page = tables[chunk.sequence_id][position // size]
                self._read(self.store[page][position % size], "kv", *kv(chunk, position))
                if chunk.state is not None and position > chunk.start - self.size.window_tokens:
                    for group, page in enumerate(self._window_pages(chunk, position)):
                        self._read(self.store[page][position % size], group, *kv(chunk, position))
            if chunk.samples:
                sampled[chunk.sequence_id] = [zlib.crc32(kv(chunk, position)[1]) >> 7 & 1]
        self._rows = [token_id for (token_id,) in sampled.values()]
        self._copy(plan.saves)
        return sampled

    def _read(self, slot, kind, reader, expected):
        found_kind, writer, prefix = slot
        assert (found_kind, prefix) == (kind, expected)
        assert writer.namespace in (reader.namespace, OPERATOR)
        self.on_read(reader, writer)

    def _copy(self, copies):
        for sources, targets in copies:
            contents = [self.store[page][:] for page in sources]
            for page, content in zip(targets, contents, strict=True):
                self.store[page] = content

    def _window_pages(self, chunk, position):
        if chunk.state is None or not (count := self.size.block_pages):
            return []
        block = position // self.size.page_tokens - chunk.state.first_block
        pages = array("i", chunk.state.window_table)[block * count : (block + 1) * count]
        assert block >= 0
        assert len(pages) == count
        return pages

    def _recur(self, chunk, kv):
        own = chunk.state.recurrent_table
        for index, page in enumerate(array("i", own) if chunk.start else ()):
            for slot in self.store[page]:
                self._read(slot, f"state {index}", *kv(chunk.start - 1))
        for position, table in (*chunk.state.saves, (chunk.stop, own)):
            assert chunk.start < position <= chunk.stop
            assert len(array("i", table)) == self.size.recurrent_pages
            for index, page in enumerate(array("i", table)):
                self.store[page] = [(f"state {index}", *kv(position - 1))] * self.size.page_tokens
