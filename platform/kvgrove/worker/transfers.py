"""A worker's part in disaggregated prefill. Any worker of such a fleet can send and receive."""

from collections.abc import Callable

from kvgrove.engine.engine import Engine
from kvgrove.engine.tiers.storage import PageStorage
from kvgrove.engine.transfer.receiving import KVReceiver
from kvgrove.engine.transfer.sending import KVSender
from kvgrove.protocol import (
    EngineSettings,
    Event,
    KVOffered,
    ReceiveKV,
    Submit,
    TransferCommand,
)

# A prefill replica learns only between its steps that a piece has arrived. So that it does not fall
# behind them, it keeps two full steps' KV in transit, within these bounds.
_STEPS_IN_TRANSIT = 2
_LEAST_TRANSIT_BYTES, _MOST_TRANSIT_BYTES = 2**26, 2**32


class NoTransfers:
    """The interface of transfers, and its implementation in a fleet without prefill replicas."""

    @property
    def is_open(self) -> bool:
        """Whether a sequence sends KV or waits for it."""
        return False

    def submitted(self, submit: Submit) -> None:
        """Called once the engine has a sequence, and before its first step."""

    def handle(self, command: TransferCommand) -> list[Event]:
        raise ValueError(f"a worker that moves no KV was sent {type(command).__name__}")

    def work(self) -> list[Event]:
        """Called before and after each step."""
        return []


class Transfers(NoTransfers):
    def __init__(
        self, engine: Engine, storage: PageStorage, announce: Callable[[KVOffered], None]
    ) -> None:
        """`announce` takes an event to the gateway, from another thread."""
        self._engine = engine
        step_pages = engine.info.max_num_batched_tokens // engine.cache.page_tokens
        wanted_bytes = _STEPS_IN_TRANSIT * step_pages * storage.page_bytes
        limit_bytes = min(max(wanted_bytes, _LEAST_TRANSIT_BYTES), _MOST_TRANSIT_BYTES)
        self.sender = KVSender(engine.cache, storage, limit_bytes, announce)
        self.receiver = KVReceiver(engine.scheduler.remote_prefills, storage)

    @property
    def is_open(self) -> bool:
        return bool(self.sender.outgoing or self.receiver.incoming)

    def submitted(self, submit: Submit) -> None:
        if (request := self._engine.requests.get(submit.sequence_id)) is None:
            return  # it was refused
        request.sequence.remote_prefill_tokens = submit.remote_prefill_tokens
        if submit.sends is not None:
            self.sender.add(request.sequence, submit.sends)

    def handle(self, command: TransferCommand) -> list[Event]:
        if isinstance(command, ReceiveKV):
            return [*self.receiver.receive(command)]
        self.sender.release(command.sequence_id, command.pieces)
        return []

    def work(self) -> list[Event]:
        self.sender.work()
        wanted = self.receiver.take_wanted()
        for each in wanted:  # its prefill time begins here
            now = self._engine.cache.pool.clock.seconds
            self._engine.requests[each.sequence_id].mark_scheduled(now)
        return [*wanted, *self.receiver.work()]


def open_transfers(
    settings: EngineSettings, engine: Engine, announce: Callable[[KVOffered], None]
) -> NoTransfers:
    if not settings.prefill_replicas:
        return NoTransfers()
    assert engine.tiers.storage is not None
    return Transfers(engine, engine.tiers.storage, announce)
