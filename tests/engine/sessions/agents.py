"""Agents in a closed loop on the real scheduler and cache, with a made-up clock and no model."""

import heapq
import math
import random
from collections import Counter
from itertools import count
from statistics import fmean

from kvgrove.bench import sessions
from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.returns import ReplyEnd
from kvgrove.protocol import Caching, Urgency
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens

PAGE_TOKENS = 16
_ROUND_TRIP_SECONDS = 0.005


def script(traces=None, **shape):
    shape = sessions.Shape(**shape)
    return sessions.script(sessions.choose(traces, shape), shape, f"seed {shape.sample}")


class Replay:
    """A step costs about what it does with a tiny model on two cores, times `slowdown`."""

    def __init__(self, pool_tokens, rules=None, state=None, slowdown=1.0, **limits):
        pages, rules = int(pool_tokens) // PAGE_TOKENS, rules or Rules()
        if state is None:
            self.cache = PrefixCache(pages, PAGE_TOKENS, rules)
        else:
            self.cache = StatefulCache(pages, state, rules)
        limits = Limits(512, 64, target_itl_seconds=0.25, **limits)
        self.scheduler = Scheduler(self.cache, limits)
        self.now, self.slowdown = 0.0, slowdown
        self.ended = []  # sequences
        self.waits = {}  # from each one's arrival to its first token
        self.session_seconds = []
        self.computed_tokens = Counter()  # of prompts, by tenant
        self.plans = []
        self._least_tokens = Counter()
        self._open, self._due = {}, []
        self._ids, self._rng = count(), random.Random(0)

    def add(self, script, tenant=None, urgency=None, has_header=False):
        for turns in script:
            name = tenant or str(turns[0].request.tenant)
            self._least_tokens[name] += sessions.least_computed_tokens([turns])
            caching = Caching(session_id=f"s{next(self._ids)}" if has_header else "")
            self._schedule(turns, (Namespace(name), caching, urgency or Urgency()))
        return self

    def run(self, until=lambda: False, meanwhile=lambda: None):
        while (self._open or self._due) and not until():
            assert self.now < 3600, "it starves"
            self._step()
            meanwhile()
        return self

    def amplification(self, tenant=None):
        if tenant is None:
            return self.computed_tokens.total() / self._least_tokens.total()
        return self.computed_tokens[tenant] / self._least_tokens[tenant]

    @property
    def mean_session_seconds(self):
        return fmean(self.session_seconds)

    def parked_seconds(self, tenant=None):
        own = (each for each in self.ended if tenant in (None, each.namespace.tenant_id))
        return max(each.parked_seconds for each in own)

    def _schedule(self, turns, client):
        due_at = self.now + turns[0].pause_seconds + _ROUND_TRIP_SECONDS
        heapq.heappush(self._due, (due_at, next(self._ids), turns, client))

    def _step(self):
        scheduler = self.scheduler
        self.cache.advance(self.now)
        while self._due and self._due[0][0] <= self.now:
            sent_at, key, turns, client = heapq.heappop(self._due)
            (namespace, caching, urgency), request = client, turns[0].request
            tokens = as_tokens(request.prompt)
            sequence = Sequence(key, namespace, tokens, request.output_tokens, caching)
            sequence.urgency = urgency
            self._open[sequence] = sent_at, turns, client
            scheduler.add(sequence)
        chunks = scheduler.plan().chunks
        assert not scheduler.stranded
        if not chunks:
            next_at = self._due[0][0] if self._due else math.inf
            self.now = max(min(next_at, scheduler.sessions.wakes_at), self.now + 1e-4)
            return
        self.plans.append([(chunk.sequence_id, chunk.start, chunk.stop) for chunk in chunks])
        scheduler.pacer.began(chunks, self.now)
        seconds = 0.003
        for chunk in chunks:
            tokens = len(chunk.token_ids)
            seconds += 4e-4 + tokens * (2.5e-5 + (2e-7 if tokens == 1 else 2e-8) * chunk.stop)
        self.now += seconds * self.slowdown * self._rng.uniform(0.8, 1.2)
        scheduler.commit({chunk.sequence_id: [1] for chunk in chunks if chunk.samples})
        scheduler.pacer.ended(self.now)
        self.cache.advance(self.now)
        for sequence in list(scheduler.running):
            if sequence.output_tokens:
                self.waits.setdefault(sequence, self.now - self._open[sequence][0])
            if sequence.output_tokens == sequence.max_output_tokens:
                self._end(sequence)

    def _end(self, sequence):
        _, turns, client = self._open.pop(sequence)
        self.scheduler.end(sequence, ReplyEnd("length"))
        self.ended.append(sequence)
        tokens = sequence.forward_tokens - sequence.output_tokens + 1
        self.computed_tokens[sequence.namespace.tenant_id] += tokens
        if turns[1:]:
            self._schedule(turns[1:], client)
        else:
            self.session_seconds.append(self.now)
