"""A fleet in simulated time, with the real router and caches. No server runs, and no model."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from statistics import fmean, median

from benchmarks.simulators import disaggregation, traffic
from benchmarks.simulators.traffic import Conversation
from kvgrove.bench.driver import Run
from kvgrove.bench.summary import percentile
from kvgrove.bench.workloads import Scenario
from kvgrove.cluster.chains import Chains
from kvgrove.cluster.router import Policy, Reservation, Router
from kvgrove.protocol import Report
from kvgrove_radix.accounting.requests import CacheRequest, Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.journal import journal_of
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens

_FLEET, _QUICK_FLEET = (64, 10_000), (8, 1000)  # replicas and tenants
_PAGE_TOKENS, _KEY = 16, b"simulation"
# Of each replica. They are assumptions, and no machine's figures.
_POOL_TOKENS = 65_536
_REQUESTS_PER_SECOND = 4.0
_PREFILL_TOKENS_PER_SECOND = 6000
_STEP_SECONDS, _STEP_SECONDS_PER_SEQUENCE = 0.015, 0.001


@dataclass(slots=True)
class _Cost:
    """The real seconds that routing a request took."""

    hashing: float = 0.0
    choosing: float = 0.0
    following: float = 0.0  # the replica's reports


@dataclass(slots=True)
class _Request:
    conversation: Conversation
    turn: int
    prompt: Tokens
    sent_at: float
    cache_request: CacheRequest
    reservation: Reservation | None
    cost: _Cost


@dataclass(slots=True)
class _Replica:
    """It computes prompts in the order of their arrival, as many at once as it has lanes."""

    name: str
    cache: PrefixCache
    waiting: deque[_Request] = field(default_factory=deque)
    prefilling: int = 0
    decoding: int = 0
    requests: int = 0
    computed_tokens: int = 0


class Simulation:
    def __init__(self, replicas: int, tenants: int, eviction: str, routing: Policy | None) -> None:
        """Without `routing` there is one pool, with the memory and the speed of all replicas."""
        self._lanes = lanes = 1 if routing else replicas
        rules = Rules(eviction, shares=traffic.shares(tenants, lanes))
        pages = lanes * _POOL_TOKENS // _PAGE_TOKENS
        self._names = [str(index) for index in range(replicas // lanes)]
        self._replicas = {
            name: _Replica(name, PrefixCache(pages, _PAGE_TOKENS, rules, _KEY))
            for name in self._names
        }
        self._router = None if routing is None else Router(_PAGE_TOKENS, routing)
        if self._router is not None:
            self._chains = Chains(_KEY, _PAGE_TOKENS, self._router.holds)
            for replica in self._replicas.values():
                journal_of(replica.cache.pool)
                self._router.reset(replica.name)
        self._now, self._order = 0.0, count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._prompt_tokens = self._hit_tokens = self._refused = 0
        self._first_token_seconds: list[float] = []
        self._costs: list[_Cost] = []

    def run(self, conversations: Sequence[Conversation]) -> dict[str, float]:
        for each in conversations:
            self._after(each.starts_at_seconds, partial(self._arrive, each, 0, each.system))
        while self._events:
            self._now, _, happen = heappop(self._events)
            happen()
        requests = [each.requests for each in self._replicas.values()]
        computed = [each.computed_tokens for each in self._replicas.values()]
        costs = [(each.hashing, each.choosing, each.following) for each in self._costs]
        hashing, choosing, following = map(median, zip(*costs, strict=True))
        return {
            "requests": sum(requests),
            "refused_requests": self._refused,
            "prompt_tokens": self._prompt_tokens,
            "hit_rate": self._hit_tokens / self._prompt_tokens,
            "most_to_mean_requests": max(requests) / fmean(requests),
            "most_to_mean_computed_tokens": max(computed) / fmean(computed),
            "simulated_ttft_p50_ms": 1000 * percentile(self._first_token_seconds, 50),
            "simulated_ttft_p99_ms": 1000 * percentile(self._first_token_seconds, 99),
            "routing_us": 1e6 * median(map(sum, costs)),
            "hashing_us": 1e6 * hashing,
            "choosing_us": 1e6 * choosing,
            "following_us": 1e6 * following,
        }

    def _after(self, seconds: float, happen: Callable[[], None]) -> None:
        heappush(self._events, (self._now + seconds, next(self._order), happen))

    def _arrive(self, conversation: Conversation, turn: int, history: Tokens) -> None:
        prompt = history + conversation.turns[turn].asked
        namespace, session_id = Namespace(conversation.tenant_id), conversation.session_id
        self._costs.append(cost := _Cost())
        name, reservation = self._route(namespace, prompt.tolist(), int(session_id or 0), cost)
        replica = self._replicas[name]
        replica.cache.advance(self._now)
        cache_request = replica.cache.open(namespace, 0, session_id)
        request = _Request(conversation, turn, prompt, self._now, cache_request, reservation, cost)
        replica.waiting.append(request)
        replica.requests += 1
        self._prompt_tokens += len(prompt)
        self._admit(replica)

    def _route(
        self, namespace: Namespace, prompt: list[int], session: int, cost: _Cost
    ) -> tuple[str, Reservation | None]:
        if (router := self._router) is None:
            return self._names[0], None
        started = time.perf_counter()
        chains = self._chains.of(namespace, prompt)
        hashed = time.perf_counter()
        name = router.choose(self._names, chains, session).replica
        reservation = router.reserve(name, chains, len(prompt), session)
        cost.hashing, cost.choosing = hashed - started, time.perf_counter() - hashed
        return name, reservation

    def _admit(self, replica: _Replica) -> None:
        cache = replica.cache
        while replica.waiting and replica.prefilling < self._lanes:
            request = replica.waiting[0]
            handle = cache.acquire(request.cache_request, request.prompt, leaves_room=True)
            if not isinstance(handle, Handle):
                if replica.prefilling or replica.decoding:
                    return
                self._refused += 1
                cache.close(replica.waiting.popleft().cache_request)
                self._report(replica, request, Router.release)
                continue
            replica.waiting.popleft()
            # At once, as a request with the same prefix would wait for it.
            cache.publish(handle, request.prompt, len(request.prompt))
            new_tokens = len(request.prompt) - handle.matched_tokens
            self._hit_tokens += handle.matched_tokens
            replica.computed_tokens += new_tokens
            replica.prefilling += 1
            seconds = new_tokens / _PREFILL_TOKENS_PER_SECOND
            self._after(seconds, partial(self._decode, replica, request, handle))

    def _decode(self, replica: _Replica, request: _Request, handle: Handle) -> None:
        self._first_token_seconds.append(self._now - request.sent_at)
        replica.prefilling -= 1
        replica.decoding += 1
        self._report(replica, request, Router.computed)
        step_seconds = _STEP_SECONDS + _STEP_SECONDS_PER_SEQUENCE * replica.decoding / self._lanes
        steps = len(request.conversation.turns[request.turn].output)
        self._after(steps * step_seconds, partial(self._finish, replica, request, handle))
        self._admit(replica)

    def _finish(self, replica: _Replica, request: _Request, handle: Handle) -> None:
        cache, conversation = replica.cache, request.conversation
        turn = conversation.turns[request.turn]
        history = request.prompt + turn.output
        cache.advance(self._now)
        stop = len(request.prompt) if cache.grow(handle, len(history) - 1) else len(history) - 1
        cache.publish(handle, history, stop)
        cache.leases.add_branch(handle, history, stop, len(request.prompt))
        cache.release(handle)
        cache.close(request.cache_request)
        replica.decoding -= 1
        self._report(replica, request, Router.release)
        if (next_turn := request.turn + 1) < len(conversation.turns):
            self._after(turn.think_seconds, partial(self._arrive, conversation, next_turn, history))
        self._admit(replica)

    def _report(
        self, replica: _Replica, request: _Request, update: Callable[[Router, Reservation], None]
    ) -> None:
        if self._router is None or request.reservation is None:
            return
        stored, removed = journal_of(replica.cache.pool).changes()
        sequences = len(replica.waiting) + replica.prefilling + replica.decoding
        started = time.perf_counter()
        update(self._router, request.reservation)
        self._router.report(replica.name, Report(sequences, stored, removed))
        request.cost.following += time.perf_counter() - started


def measure(quick: bool, evictions: Sequence[str], seed: int) -> Iterator[Run]:
    replicas, tenants = _QUICK_FLEET if quick else _FLEET
    conversations = list(traffic.conversations(tenants, replicas * _REQUESTS_PER_SECOND, seed))
    routings: tuple[Policy | None, ...] = ("cache_aware", "round_robin", None)
    for eviction in evictions:
        scenario = Scenario(f"fleet-{eviction}", (), [], compares=False)
        for routing in routings:
            started = time.perf_counter()
            figures = Simulation(replicas, tenants, eviction, routing).run(conversations)
            yield Run(scenario, routing or "one pool", time.perf_counter() - started, [], figures)
    yield from disaggregation.measure(quick, seed)
