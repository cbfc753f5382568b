"""A few replicas step by step in simulated time, with and without a prefill replica.

The router, the schedulers and the caches are the real ones. No server runs, and no model.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from benchmarks.simulators.traffic import Conversation, Turn, random_tokens
from kvgrove.bench.driver import Run
from kvgrove.bench.summary import percentile
from kvgrove.bench.workloads import Scenario
from kvgrove.cluster.chains import Chains
from kvgrove.cluster.router import Reservation, Router
from kvgrove.engine.scheduling import sequence as scheduled
from kvgrove.engine.scheduling.remote_prefill import RemotePrefill
from kvgrove.engine.sessions.returns import UNKNOWN_END
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove.protocol import EngineSettings, PageRun
from kvgrove.simulation.replica import Replayed, SimulatedReplica
from kvgrove.simulation.speed import Speed
from kvgrove.simulation.traces.server import Server
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens

_SECONDS, _QUICK_SECONDS = 120, 20  # during which conversations start
_REPLICAS, _TENANTS = 4, 50
_LONG_TOKENS = 500  # a request that adds this many to its conversation is reported as long
_PAGE_TOKENS, _KEY = 16, b"simulation"
_LEAST_REMOTE_TOKENS = EngineSettings(model_folder="").min_remote_prefill_tokens
# Of each replica. They are assumptions, and no machine's figures.
_POOL_TOKENS, _STEP_TOKENS = 400_000, 8192
_SPEED = Speed(step_seconds=0.01, token_seconds=1 / 25_000)


class Setup(NamedTuple):
    prefill_replicas: int
    target_itl_ms: float = 100.0
    moved_tokens_per_second: float = 20_000.0  # out of one prefill replica


class Mix(NamedTuple):
    """Chats, and among them a share of conversations that have long prompts."""

    starts_per_second: float
    long_share: float
    long_tokens: tuple[int, int]  # of such a conversation's first turn
    later_tokens: tuple[int, int] = (32, 256)  # of its other turns
    most_turns: int = 1


_SETUPS = {
    "together": Setup(0),
    "together, 25 ms": Setup(0, target_itl_ms=25.0),
    "one prefills": Setup(1),
    "one prefills, slow link": Setup(1, moved_tokens_per_second=5_000.0),
}
_MIXES = {
    "chat": Mix(12.0, 0.0, (0, 0)),
    "mixed": Mix(12.0, 0.1, (4000, 16_000)),
    "documents": Mix(6.0, 1.0, (4000, 16_000)),
    "agents": Mix(1.0, 1.0, (4000, 8000), (500, 4000), most_turns=16),
}


@dataclass(slots=True, eq=False)
class _Request:
    conversation: Conversation
    turn: int
    prompt: Tokens
    sent_at: float
    reservation: Reservation
    is_long: bool
    prefill: tuple["_Replica", Reservation] | None = None
    output_tokens: int = 0
    token_at: float = 0.0


@dataclass(slots=True, eq=False)
class _Sending:
    target: "_Replica"
    prefill: RemotePrefill
    reservation: Reservation
    next_page: int


@dataclass(slots=True, eq=False)
class _Replica:
    name: str
    worker: SimulatedReplica
    requests: dict[Replayed, _Request] = field(default_factory=dict)
    sendings: dict[Replayed, _Sending] = field(default_factory=dict)
    link_free_at: float = 0.0
    was_woken: bool = False  # during its step


class Simulation:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._router = Router(_PAGE_TOKENS)
        self._chains = Chains(_KEY, _PAGE_TOKENS, self._router.holds)
        server = Server(max_num_batched_tokens=_STEP_TOKENS, target_itl_ms=setup.target_itl_ms)
        self._replicas: dict[str, _Replica] = {}
        for name in map(str, range(_REPLICAS)):
            cache = PrefixCache(_POOL_TOKENS // _PAGE_TOKENS, _PAGE_TOKENS, Rules(), _KEY)
            worker = SimulatedReplica(cache, NoTiers(), server, _SPEED, stride=1)
            self._replicas[name] = _Replica(name, worker)
            self._router.reset(name)
            worker.report()
        names, decoding = list(self._replicas), _REPLICAS - setup.prefill_replicas
        self._decode_names, self._prefill_names = names[:decoding], names[decoding:]
        self._now, self._order, self._ids = 0.0, count(), count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._first_token_seconds: dict[bool, list[float]] = {False: [], True: []}  # by `is_long`
        self._gap_seconds: list[float] = []
        self._prompt_tokens = self._moved_tokens = self._computed_tokens = 0

    def run(self, conversations: Sequence[Conversation]) -> dict[str, float]:
        for each in conversations:
            self._at(each.starts_at_seconds, partial(self._arrive, each, 0, each.system))
        while self._events:
            self._now, _, happen = heappop(self._events)
            happen()
        figures: dict[str, float] = {
            "requests": sum(map(len, self._first_token_seconds.values())),
            "prompt_tokens": self._prompt_tokens,
            "computed_prompt_tokens": self._computed_tokens,
            "moved_tokens": self._moved_tokens,
        }
        timed = {
            "short_ttft": self._first_token_seconds[False],
            "long_ttft": self._first_token_seconds[True],
            "itl": self._gap_seconds,
        }
        for name, seconds in timed.items():
            for rank in (50, 99) if seconds else ():
                figures[f"simulated_{name}_p{rank}_ms"] = 1000 * percentile(seconds, rank)
        return figures

    def _at(self, seconds: float, happen: Callable[[], None]) -> None:
        heappush(self._events, (seconds, next(self._order), happen))

    def _arrive(self, conversation: Conversation, turn: int, history: Tokens) -> None:
        router = self._router
        asked, output = conversation.turns[turn].asked, conversation.turns[turn].output
        prompt, namespace = history + asked, Namespace(conversation.tenant_id)
        chains = self._chains.of(namespace, prompt.tolist())
        name = router.choose(self._decode_names, chains).replica
        remote = router.choose_prefill(
            self._prefill_names, name, chains, len(prompt), _LEAST_REMOTE_TOKENS
        )
        reservation = router.reserve(name, chains, len(prompt))
        is_long = len(asked) >= _LONG_TOKENS
        request = _Request(conversation, turn, prompt, self._now, reservation, is_long)
        replica = self._replicas[name]
        replayed = self._submit(replica, namespace, prompt, output)
        replica.requests[replayed] = request
        if remote is not None:
            router.offloaded(reservation)
            request.prefill = self._replicas[remote], router.reserve(remote, chains, len(prompt))
            replayed.sequence.remote_prefill_tokens = _LEAST_REMOTE_TOKENS
        self._prompt_tokens += len(prompt)
        self._wake(replica)

    def _submit(
        self, replica: _Replica, namespace: Namespace, prompt: Tokens, output: Tokens
    ) -> Replayed:
        sequence = scheduled.Sequence(next(self._ids), namespace, prompt[:], len(output) + 1)
        replayed = Replayed(sequence, prompt + output, UNKNOWN_END)
        has_room = replica.worker.submit(replayed, self._now)
        assert has_room
        return replayed

    def _wake(self, replica: _Replica) -> None:
        worker = replica.worker
        replica.was_woken = worker.is_stepping
        if worker.is_stepping or not worker.has_work:
            return
        ends_at = worker.begin_step(self._now, quiet_until=self._now)
        self._at(ends_at, partial(self._end_step, replica, ends_at == self._now))

    def _end_step(self, replica: _Replica, was_empty: bool) -> None:
        worker = replica.worker
        _, ended = worker.end_step(self._now)
        for replayed, request in replica.requests.items():
            if replayed.sequence.output_tokens > request.output_tokens:
                self._note_token(request)
        for prefill in worker.scheduler.remote_prefills.take_begun():
            self._ask(replica, prefill)
        for replayed, sending in replica.sendings.items():
            self._send(replica, replayed.sequence, sending)
        for replayed in ended:
            self._finish(replica, replayed)
        self._router.report(replica.name, worker.report())
        if not was_empty or replica.was_woken:
            self._wake(replica)

    def _note_token(self, request: _Request) -> None:
        if request.output_tokens:
            self._gap_seconds.append(self._now - request.token_at)
        else:
            self._first_token_seconds[request.is_long].append(self._now - request.sent_at)
            self._router.computed(request.reservation)
            if request.prefill is not None:  # its replica had more of it than the router knew
                self._router.release(request.prefill[1])
        request.output_tokens += 1
        request.token_at = self._now

    def _ask(self, replica: _Replica, prefill: RemotePrefill) -> None:
        sequence = prefill.sequence
        (request,) = (v for k, v in replica.requests.items() if k.sequence is sequence)
        assert request.prefill is not None
        (source, reservation), request.prefill = request.prefill, None
        replayed = self._submit(source, sequence.namespace, request.prompt[:-1], request.prompt[:0])
        source.sendings[replayed] = _Sending(replica, prefill, reservation, prefill.first_page)
        self._wake(source)

    def _send(self, source: _Replica, sequence: scheduled.Sequence, sending: _Sending) -> None:
        """The pages that a step has completed leave one after another."""
        is_last = sequence.computed_tokens == sequence.prompt_tokens
        stop_page = (sequence.computed_tokens + is_last * (_PAGE_TOKENS - 1)) // _PAGE_TOKENS
        if stop_page <= sending.next_page:
            return
        run, sending.next_page = PageRun(0, sending.next_page, stop_page), stop_page
        seconds = (stop_page - run.first_page) * _PAGE_TOKENS / self._setup.moved_tokens_per_second
        source.link_free_at = max(source.link_free_at, self._now) + seconds
        found_tokens = sequence.cached_tokens or 0
        self._at(source.link_free_at, partial(self._receive, sending, run, found_tokens, is_last))

    def _receive(self, sending: _Sending, run: PageRun, found_tokens: int, is_last: bool) -> None:
        if sending.prefill.is_waiting:
            sending.target.worker.scheduler.remote_prefills.filled(
                sending.prefill, run, found_tokens
            )
        if is_last:
            self._moved_tokens += sending.prefill.moved_tokens
            self._computed_tokens -= sending.prefill.computed_tokens
            self._router.release(sending.reservation)
            self._wake(sending.target)

    def _finish(self, replica: _Replica, replayed: Replayed) -> None:
        sequence = replayed.sequence
        self._computed_tokens += sequence.forward_tokens - (sequence.output_tokens - 1)
        if replica.sendings.pop(replayed, None) is not None:
            return
        request = replica.requests.pop(replayed)
        self._router.release(request.reservation)
        conversation, next_turn = request.conversation, request.turn + 1
        if next_turn < len(conversation.turns):
            arrives_at = self._now + conversation.turns[request.turn].think_seconds
            self._at(arrives_at, partial(self._arrive, conversation, next_turn, replayed.symbols))


def conversations(mix: Mix, seconds: float, seed: int) -> Iterator[Conversation]:
    rng = random.Random(seed)
    tokens = partial(random_tokens, rng)
    systems = [tokens(128, 1024) for _ in range(_TENANTS)]
    starts_at = 0.0
    while (starts_at := starts_at + rng.expovariate(mix.starts_per_second)) < seconds:
        if rng.random() < mix.long_share:
            sizes = [mix.long_tokens] + [mix.later_tokens] * rng.randrange(mix.most_turns)
        else:
            sizes = [(32, 256)] * rng.randint(1, 3)
        turns = [Turn(tokens(*size), tokens(64, 256), rng.expovariate(0.5)) for size in sizes]
        tenant = rng.randrange(_TENANTS)
        yield Conversation(starts_at, str(tenant), "", systems[tenant], turns)


def measure(quick: bool, seed: int) -> Iterator[Run]:
    for mix_name, mix in _MIXES.items():
        scenario = Scenario(f"prefill-{mix_name}", (), [], compares=False)
        traffic = list(conversations(mix, _QUICK_SECONDS if quick else _SECONDS, seed))
        for name, setup in _SETUPS.items():
            started = time.perf_counter()
            figures = Simulation(setup).run(traffic)
            yield Run(scenario, name, time.perf_counter() - started, [], figures)
