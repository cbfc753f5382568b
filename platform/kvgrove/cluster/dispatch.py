"""Takes each sequence to a replica, and to another if that is lost before a client has a token."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvgrove.cluster.client import STOPPED, Sink, WorkerClient, unaccounted
from kvgrove.cluster.handoff import Handoff, HandoffCounts
from kvgrove.cluster.replica import Replica
from kvgrove.cluster.router import Chain, Reservation, Router
from kvgrove.protocol import EngineSettings, Finish, Output, Submit, TransferEvent
from kvgrove_radix.tree.node import OPERATOR

# A sequence that has seen this many workers die may be what kills them.
MOST_DEATHS = 3


@dataclass(eq=False, slots=True)
class Route:
    """A prompt's page hashes and the replica that it went to. Its choices share one."""

    chains: Sequence[Chain] = ()
    is_warmup: bool = False  # the tenant's other replicas get it next
    replica: str | None = None  # where it was sent last
    # What other replicas had of it then. The router sees whole pages, so it knows only bounds.
    elsewhere_tokens: range = range(0)


@dataclass(eq=False, slots=True)
class _DispatchedSequence:
    submit: Submit
    sink: Sink
    route: Route
    only: Replica | None
    take_back: Callable[[], bool]
    submitted_at: float
    delay_ms: float = 0.0  # until it reached its last worker
    client: WorkerClient | None = None
    reservation: Reservation | None = None
    handoff: Handoff | None = None
    timer: asyncio.TimerHandle | None = None
    deaths: int = 0
    started: bool = False
    cancelled: bool = False


class Dispatcher:
    """Holds the open sequences, sends each to a replica, and passes its outputs to its sink."""

    def __init__(
        self,
        router: Router,
        settings: EngineSettings,
        homes: Callable[[str], Sequence[Replica]],
        wait_seconds: Callable[[], float],
        handoffs: HandoffCounts,
    ) -> None:
        """`homes` gives a tenant's replicas. With none serving, a sequence waits for so long."""
        self.sequence_ids = itertools.count(1)
        self._router = router
        self._page_tokens = settings.block_size
        self._least_remote_tokens = settings.min_remote_prefill_tokens
        self._handoffs = handoffs
        self._homes = homes
        self._wait_seconds = wait_seconds
        self._sequences: dict[int, _DispatchedSequence] = {}
        self._waiting: dict[int, _DispatchedSequence] = {}
        self._closed = False

    def submit(
        self,
        submit: Submit,
        sink: Sink,
        route: Route,
        only: Replica | None,
        take_back: Callable[[], bool],
    ) -> None:
        sequence = _DispatchedSequence(submit, sink, route, only, take_back, time.monotonic())
        self._place(sequence)
        self._sequences[submit.sequence_id] = sequence

    def cancel(self, sequence_id: int) -> None:
        if (sequence := self._sequences.get(sequence_id)) is None:
            return
        sequence.cancelled = True
        if sequence.client is not None:
            sequence.client.cancel(sequence_id)
        elif sequence_id in self._waiting:
            self._end_soon(sequence, unaccounted("cancelled"))

    def likely(self, tenant_id: str, route: Route, session_id: str) -> Replica | None:
        """Where a prompt would go now."""
        serving = self._serving(tenant_id)
        if len(serving) < 2:
            return next(iter(serving.values()), None)
        session = _session(tenant_id, session_id)
        return serving[self._router.choose(list(serving), route.chains, session).replica]

    def wake(self) -> None:
        """Try the waiting sequences again, since a replica may have begun to serve."""
        for sequence in list(self._waiting.values()):
            self._place(sequence)

    def close(self) -> None:
        self._closed = True
        self.wake()

    def _place(self, sequence: _DispatchedSequence) -> None:
        submit, only = sequence.submit, sequence.only
        if self._closed or (only is not None and not self._may_take(only, submit.tenant_id)):
            self._end_soon(sequence, unaccounted("error", error=STOPPED))
            return
        if (replica := only or self._choose(sequence)) is None:
            self._wait(sequence)
            return
        assert replica.client is not None
        sequence.delay_ms = (time.monotonic() - sequence.submitted_at) * 1000
        left_seconds = submit.urgency.deadline_seconds - sequence.delay_ms / 1000
        submit = replace(submit, urgency=replace(submit.urgency, deadline_seconds=left_seconds))
        sink = partial(self._receive, sequence)
        if (prefill := self._choose_prefill(sequence, replica)) is None:
            replica.client.submit(submit, sink)
        else:
            submit = replace(submit, remote_prefill_tokens=self._least_remote_tokens)
            replica.client.submit(submit, sink, partial(_pass_on, sequence))
        self._stop_waiting(sequence)
        sequence.client = replica.client
        sequence.route.replica = replica.name
        if self._is_routed(replica):
            # Later choices wait for the first to compute their prompt.
            chains = () if submit.choice else sequence.route.chains
            tokens = 0 if submit.choice else len(submit.prompt)
            session = _session(submit.tenant_id, submit.caching.session_id)
            stores = submit.caching.store
            sequence.reservation = self._router.reserve(
                replica.name, chains, tokens, session, stores
            )
            if prefill is not None:
                self._router.offloaded(sequence.reservation)
                sequence.handoff = self._hand_off(submit, chains, replica.client, prefill)

    def _choose_prefill(self, sequence: _DispatchedSequence, decode: Replica) -> Replica | None:
        """The prefill replica for its prompt, or None if its own replica is to compute that.

        Later choices wait for the first. A warmup runs on every replica anyway, and only the
        replica that has a prompt's segments can blend them.
        """
        submit, route = sequence.submit, sequence.route
        if decode.role != "decode" or sequence.only or route.is_warmup:
            return None
        if submit.choice or submit.caching.segments or submit.caching.pin:
            return None
        ready = {
            each.name: each
            for each in self._homes(submit.tenant_id)
            if each.role == "prefill" and _responsive(each)
        }
        name = self._router.choose_prefill(
            list(ready), decode.name, route.chains, len(submit.prompt), self._least_remote_tokens
        )
        return None if name is None else ready[name]

    def _hand_off(
        self, submit: Submit, chains: Sequence[Chain], decode: WorkerClient, prefill: Replica
    ) -> Handoff:
        def worker() -> WorkerClient | None:
            is_home = prefill in self._homes(submit.tenant_id)
            return _responsive(prefill) if is_home else None

        tokens, stores = len(submit.prompt), submit.caching.store
        reservation = self._router.reserve(prefill.name, chains, tokens, stores=stores)
        release = partial(self._router.release, reservation)
        return Handoff(submit, decode, worker, next(self.sequence_ids), self._handoffs, release)

    def _choose(self, sequence: _DispatchedSequence) -> Replica | None:
        submit, route, size = sequence.submit, sequence.route, self._page_tokens
        serving = self._serving(submit.tenant_id)
        if (first := next(iter(serving.values()), None)) is None or not self._is_routed(first):
            return first
        if submit.choice and route.replica in serving:
            return serving[route.replica]
        session = _session(submit.tenant_id, submit.caching.session_id)
        choice = self._router.choose(list(serving), route.chains, session)
        pages = choice.elsewhere_pages
        route.elsewhere_tokens = range(pages * size, (pages + 1) * size)
        return serving[choice.replica]

    def _serving(self, tenant_id: str) -> dict[str, Replica]:
        """A prefill replica takes whole requests only while no other replica can."""
        serving = [each for each in self._homes(tenant_id) if each.serving]
        responsive = list(filter(_responsive, serving)) or serving
        decoding = [each for each in responsive if each.role != "prefill"]
        return {each.name: each for each in decoding or responsive}

    def _may_take(self, replica: Replica, tenant_id: str) -> bool:
        is_home = tenant_id == OPERATOR.tenant_id or replica in self._homes(tenant_id)
        return is_home and replica.connected is not None

    def _is_routed(self, replica: Replica) -> bool:
        return len(self._homes(replica.tenant_id)) > 1 and not replica.tenant_id

    def _wait(self, sequence: _DispatchedSequence) -> None:
        if sequence.timer is None:
            self._waiting[sequence.submit.sequence_id] = sequence
            self._give_up_in(self._wait_seconds(), sequence)

    def _give_up_in(self, seconds: float, sequence: _DispatchedSequence) -> None:
        sequence.timer = asyncio.get_running_loop().call_later(seconds, self._give_up, sequence)

    def _give_up(self, sequence: _DispatchedSequence) -> None:
        seconds, homes = self._wait_seconds(), self._homes(sequence.submit.tenant_id)
        left_seconds = max(each.excused_until for each in homes) + seconds - time.monotonic()
        if left_seconds > 0:
            self._give_up_in(left_seconds, sequence)
        else:
            error = f"No model worker has been ready for {seconds:.0f} s. Try again later."
            self._end_soon(sequence, unaccounted("error", error=error))

    def _stop_waiting(self, sequence: _DispatchedSequence) -> None:
        if sequence.timer is not None:
            sequence.timer.cancel()
            sequence.timer = None
            del self._waiting[sequence.submit.sequence_id]

    def _end_soon(self, sequence: _DispatchedSequence, finish: Finish) -> None:
        """End it in the loop's next iteration: the caller may be the sink's own request."""
        self._stop_waiting(sequence)
        sequence.delay_ms = (time.monotonic() - sequence.submitted_at) * 1000
        output = Output(sequence.submit.sequence_id, finish=finish)
        asyncio.get_running_loop().call_soon(self._end, sequence, output, finish)

    def _receive(self, sequence: _DispatchedSequence, output: Output) -> None:
        if output.token_ids and not sequence.started:
            sequence.started = True
            if sequence.reservation is not None:
                self._router.computed(sequence.reservation)
            if sequence.handoff is not None:
                sequence.handoff.close()
        if (finish := output.finish) is None:
            sequence.sink(output)
            return
        if sequence.reservation is not None:
            self._router.release(sequence.reservation)
        assert sequence.client is not None
        is_lost = not sequence.client.alive
        sequence.client = sequence.reservation = None
        handoff, sequence.handoff = sequence.handoff, None
        if handoff is not None:
            handoff.close()
            if not is_lost:
                handoff.when_settled(partial(self._end_handed_off, sequence, output, handoff))
                return
        if is_lost and not (sequence.cancelled or sequence.only or self._closed):
            sequence.deaths += 1
            if sequence.deaths == MOST_DEATHS:
                error = f"{MOST_DEATHS} model workers in a row stopped while they had this request."
                finish = replace(finish, error=error)
            elif not sequence.started or sequence.take_back():
                sequence.started = False
                self._place(sequence)
                return
        self._end(sequence, output, finish)

    def _end_handed_off(
        self, sequence: _DispatchedSequence, output: Output, handoff: Handoff
    ) -> None:
        assert output.finish is not None
        finish = replace(
            output.finish,
            forward_tokens=output.finish.forward_tokens + handoff.overhead_tokens,
            recomputed_tokens=output.finish.recomputed_tokens + max(handoff.overhead_tokens, 0),
        )
        self._end(sequence, output, finish)

    def _end(self, sequence: _DispatchedSequence, output: Output, finish: Finish) -> None:
        del self._sequences[output.sequence_id]
        finish = replace(finish, queue_ms=finish.queue_ms + sequence.delay_ms)
        sequence.sink(replace(output, finish=finish))


def _responsive(replica: Replica) -> WorkerClient | None:
    """Its worker, if it serves and answers pings."""
    client = replica.client
    return client if replica.serving and client is not None and not client.is_suspect else None


def _pass_on(sequence: _DispatchedSequence, event: TransferEvent) -> None:
    assert sequence.handoff is not None
    sequence.handoff.on_event(event)


def _session(tenant_id: str, session_id: str) -> int:
    return hash((tenant_id, session_id)) if session_id else 0
