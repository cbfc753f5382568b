"""Runs a trace through the real router and simulated replicas, in a closed loop."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from heapq import heappop, heappush
from itertools import count

from msgspec import structs

from kvgrove import protocol
from kvgrove.cluster.chains import Chains
from kvgrove.cluster.router import Reservation, Router
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.returns import ReplyEnd
from kvgrove.protocol import AnyQuery, Caching, PromptLease, SessionQuery, Urgency
from kvgrove.simulation.memory import make_cache, make_tiers
from kvgrove.simulation.outcome import HitCounts, Outcome, Served
from kvgrove.simulation.replica import Replayed, SimulatedReplica
from kvgrove.simulation.speed import Speed, fit_speed
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.trace import Extend, Purge, Request, Trace, Unpin
from kvgrove.simulation.turns import Turn, find_turns, link_in_order
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace

UNBOUNDED_TOKENS = 2**60
# A replay runs about so many chunks at most: this many in all, or that many for each event.
_CHUNKS, _CHUNKS_PER_EVENT = 60_000, 6
_LEAST_CHUNK_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Traffic:
    """A trace, with what all its replays need to know of it."""

    trace: Trace
    turns: list[Turn]
    speed: Speed
    server: Server

    @classmethod
    def of(cls, trace: Trace) -> "Traffic":
        return cls(trace, find_turns(trace), fit_speed(trace), trace.server)

    @classmethod
    def in_order(cls, trace: Trace) -> "Traffic":
        """One request at a time, each in no time, in one pool of a model without state."""
        turns = [Turn([event], event.at_seconds, event.at_seconds) for event in trace.events]
        link_in_order(turns)
        return cls(trace, turns, Speed(), Server(enable_chunked_prefill=False))

    @property
    def stride(self) -> int:
        """How many real steps a simulated one stands for, so that a replay's work is bounded."""
        server, requests = self.server, self.trace.requests
        chunks: float = sum(map(self.trace.output_symbols, requests))
        if server.enable_chunked_prefill:
            chunk_tokens: float = server.max_num_batched_tokens
            if server.target_itl_ms is not None and self.speed.token_seconds:
                paced_tokens = server.target_itl_ms / 1000 / self.speed.token_seconds
                chunk_tokens = min(chunk_tokens, max(paced_tokens, _LEAST_CHUNK_TOKENS))
            chunks += sum(each.prompt_tokens for each in requests) / chunk_tokens
        return max(math.ceil(chunks / max(_CHUNKS, _CHUNKS_PER_EVENT * len(requests))), 1)


def replay(traffic: Traffic, capacity_tokens: int, rules: Rules) -> Outcome:
    """From empty caches. `capacity_tokens` is each replica's."""
    return Replay(traffic, capacity_tokens, rules).run()


def replay_unbounded(trace: Trace) -> Outcome:
    """What a cache would hit that loses nothing but to a purge: the least that can be computed."""
    lasting = Share(session_ttl_seconds=math.inf, max_sessions=UNBOUNDED_TOKENS)
    events = [
        structs.replace(event, seconds=None) if isinstance(event, Extend) else event
        for event in trace.events
    ]
    traffic = Traffic.in_order(replace(trace, events=events))
    return replay(traffic, UNBOUNDED_TOKENS, Rules("lru", lasting))


@dataclass(slots=True, eq=False)
class _Sent:
    """A sequence that is open on a replica."""

    request: Request
    turn: Turn
    counted: bool
    sent_at_seconds: float
    reservation: Reservation | None


class Replay:
    """The clients and the gateway. Time goes from one event to the next."""

    def __init__(
        self,
        traffic: Traffic,
        capacity_tokens: int,
        rules: Rules,
        policy: type[EvictionPolicy] | None = None,
    ) -> None:
        """`policy` stands in for the one that the rules name."""
        trace, server, stride = traffic.trace, traffic.server, traffic.stride
        self._traffic, self._trace = traffic, trace
        state = server.state_size(trace.page_tokens, stride)
        self.replicas: list[SimulatedReplica] = []
        for _ in range(server.replicas):
            cache = make_cache(trace, state, capacity_tokens, rules, policy)
            tiers = make_tiers(trace, server, cache)
            self.replicas.append(SimulatedReplica(cache, tiers, server, traffic.speed, stride))
        self.served: list[Served] = []
        self._names = [str(index) for index in range(server.replicas)]
        self._router = Router(trace.page_tokens, server.routing_policy)
        self._chains = Chains(b"", trace.page_symbols, self._router.holds)
        self._now = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []  # a heap
        self._order = count()
        self._sent: dict[Replayed, _Sent] = {}
        self._open_sequences: dict[Turn, int] = {}
        self._replica_of_turn: dict[Turn | None, int] = {}
        self._counts: dict[str, HitCounts] = defaultdict(HitCounts)

    def run(self) -> Outcome:
        for index, name in enumerate(self._names):
            self._router.reset(name, has_state=self._traffic.server.state is not None)
            self._report(index)
        for turn in self._traffic.turns:
            if turn.follows is None:
                self._at(turn.sent_at_seconds, partial(self._arrive, turn))
        while self._agenda:
            self._now, _, happen = heappop(self._agenda)
            happen()
        return Outcome(dict(self._counts))

    def _at(self, seconds: float, happen: Callable[[], None]) -> None:
        heappush(self._agenda, (max(seconds, self._now), next(self._order), happen))

    # The clients

    def _arrive(self, turn: Turn) -> None:
        self._open_sequences[turn] = 1  # until all have been sent
        replica_of_group: dict[str, int] = {}
        for event in turn.events:
            if isinstance(event, Request):
                self._send(event, turn, replica_of_group)
                continue
            for index, replica in enumerate(self.replicas):
                replica.obey(_query(event), self._now)
                self._report(index)
                self._at(self._now, partial(self._begin_step, index))
        self._count_ended(turn)

    def _count_ended(self, turn: Turn) -> None:
        self._open_sequences[turn] -= 1
        if not self._open_sequences[turn]:
            del self._open_sequences[turn]
            lag_seconds = self._now - turn.ended_at_seconds
            for follower in turn.followers:
                self._at(follower.sent_at_seconds + lag_seconds, partial(self._arrive, follower))

    # The gateway

    def _send(self, request: Request, turn: Turn, replica_of_group: dict[str, int]) -> None:
        counts = self._counts[request.tenant] if request.counted else HitCounts()
        counts.requests += 1
        counts.prompt_tokens += request.prompt_tokens
        replayed = self._replayed(request)
        if not replayed.symbols:
            return
        if request.background:
            index = self._replica_of_turn.get(turn.follows, 0)
            if not self.replicas[index].has_work:
                self._submit(index, replayed, _Sent(request, turn, False, self._now, None))
            return
        index, reservation = self._route(request, replayed.sequence, replica_of_group)
        self._replica_of_turn[turn] = index
        sent = _Sent(request, turn, request.counted, self._now, reservation)
        if not self._submit(index, replayed, sent):
            counts.refused_requests += 1
        if request.warmup or not request.tenant:
            for other in set(range(len(self.replicas))) - {index}:
                again = _Sent(request, turn, False, self._now, None)
                self._submit(other, self._replayed(request), again)

    def _replayed(self, request: Request) -> Replayed:
        """A prompt that was cancelled ends where it had got to."""
        trace, symbols = self._trace, request.symbols()
        prompt_symbols = trace.prompt_symbols(request, symbols)
        if request.uncomputed_tokens:
            prompt_symbols -= trace.symbols_for(request.uncomputed_tokens)
            del symbols[prompt_symbols:]
        caching = Caching(
            session_id=request.session,
            store=request.store,
            group=request.group,
            leases=tuple(
                PromptLease(trace.symbols_for(tokens), seconds)
                for tokens, seconds in request.leases
            ),
            pin="" if request.uncomputed_tokens else request.pin,
            snapshots=tuple(each for each in request.snapshots if each <= prompt_symbols),
        )
        sequence = Sequence(
            next(self._order),
            Namespace(request.tenant, request.salt),
            symbols[:prompt_symbols],
            max_output_tokens=0,
            caching=caching,
            urgency=Urgency(
                request.tenant_priority, request.priority, is_background=request.background
            ),
        )
        return Replayed(sequence, symbols, ReplyEnd(request.finish_reason))

    def _route(
        self, request: Request, sequence: Sequence, replica_of_group: dict[str, int]
    ) -> tuple[int, Reservation | None]:
        if len(self.replicas) == 1:
            return 0, None
        session = hash((request.tenant, request.session)) if request.session else 0
        if (index := replica_of_group.get(request.group)) is not None:
            # Later choices wait for the first to compute their prompt.
            return index, self._router.reserve(self._names[index], (), 0, session)
        chains = self._chains.of(sequence.namespace, sequence.tokens)
        name = self._router.choose(self._names, chains, session).replica
        if request.group:
            replica_of_group[request.group] = int(name)
        tokens = request.prompt_tokens
        return int(name), self._router.reserve(name, chains, tokens, session, request.store)

    def _submit(self, index: int, replayed: Replayed, sent: _Sent) -> bool:
        if not self.replicas[index].submit(replayed, self._now):
            if sent.reservation is not None:
                self._router.release(sent.reservation)
            return False
        self._sent[replayed] = sent
        self._open_sequences[sent.turn] += 1
        self._at(self._now, partial(self._begin_step, index))
        return True

    def _report(self, index: int) -> None:
        if len(self.replicas) > 1:
            self._router.report(self._names[index], self.replicas[index].report())

    # The replicas

    def _begin_step(self, index: int) -> None:
        replica = self.replicas[index]
        if replica.has_work and not replica.is_stepping:
            quiet_until = self._agenda[0][0] if self._agenda else math.inf
            self._at(replica.begin_step(self._now, quiet_until), partial(self._end_step, index))

    def _end_step(self, index: int) -> None:
        started, ended = self.replicas[index].end_step(self._now)
        for replayed in started:
            if reservation := self._sent[replayed].reservation:
                self._router.computed(reservation)
        for replayed in ended:
            self._settle(index, replayed, self._sent.pop(replayed))
        self._report(index)
        self._at(self.replicas[index].rests_until, partial(self._begin_step, index))

    def _settle(self, index: int, replayed: Replayed, sent: _Sent) -> None:
        if sent.reservation is not None:
            self._router.release(sent.reservation)
        self._count_ended(sent.turn)
        if not sent.counted:
            return
        request, sequence = sent.request, replayed.sequence
        counts, size = self._counts[request.tenant], self._trace.symbol_tokens
        if replayed.first_token_at_seconds is None:
            counts.refused_requests += 1
            return
        cached_symbols = sequence.cached_tokens or 0
        hit_tokens = min(cached_symbols * size, request.prompt_tokens)
        new_symbols = max(sequence.reached_tokens - cached_symbols, 0)
        counts.hit_tokens += hit_tokens
        counts.recomputed_tokens += (sequence.forward_tokens - new_symbols) * size
        times = sent.sent_at_seconds, replayed.first_token_at_seconds, self._now
        self.served.append(Served(request, index, hit_tokens, *times))


def _query(event: Purge | Unpin | Extend) -> AnyQuery:
    """What the gateway would send its workers."""
    if isinstance(event, Unpin):
        return protocol.Unpin(0, event.tenant, [event.pin])
    if isinstance(event, Extend):
        return SessionQuery(0, event.tenant, event.session, "extend", event.seconds)
    if event.session:
        return SessionQuery(0, event.tenant or "", event.session, "close")
    return protocol.Purge(0, event.tenant)
