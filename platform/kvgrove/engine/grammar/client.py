"""The engine's handle on its grammar process, which the first grammar starts.

If the process dies or hangs, a new one is started, and each sequence's tokens are replayed to it.
The tenants that were owed an answer go first, one at a time and alone. If the process dies again,
that tenant's grammar is the cause, and only its sequences fail.
"""

import queue
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import msgspec

from kvgrove.engine.grammar.messages import (
    Advance,
    Answer,
    Close,
    DraftMasks,
    Explore,
    Forget,
    Mask,
    Open,
    Order,
    Ready,
    Setup,
)
from kvgrove.protocol import Grammar

# A process that owes an answer and has sent nothing for this long is stuck.
_PATIENCE_SECONDS = 30
# How many processes in a row may die before they are ready.
_MOST_STARTS = 3
# The part of the engine's time that it may spend waiting for masks while other tenants could run.
_WAITING_FRACTION = 0.05


class _Process:
    """A thread does the sending, so a step never waits for a process that is busy."""

    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            module = "kvgrove.engine.grammar.process"
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )
        self.connection = Connection(ours.detach())
        self.is_ready = False
        self.heard_at = time.monotonic()  # or when it began to owe an answer, if that is later
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, name="grammar-link", daemon=True)
        self._sender.start()
        self.send(setup)

    def send(self, message: object) -> None:
        self._outbox.put(msgspec.msgpack.encode(message))

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        self._outbox.put(b"")
        self._sender.join()
        self.connection.close()

    def _send_all(self) -> None:
        with suppress(ConnectionError):
            while data := self._outbox.get():
                self.connection.send_bytes(data)


@dataclass(slots=True)
class _Sequence:
    tenant_id: str
    weight: float
    grammar: Grammar
    token_ids: list[int] = field(default_factory=list)
    sent_tokens: int | None = None  # how many the process has been told of; None if it is not open
    mask: Mask | None = None  # None while it is computed
    has_matcher: bool = False  # the process has compiled its grammar
    is_exploring: bool = False  # its draft is yet to be answered
    draft_masks: DraftMasks | None = None  # they continue `mask`


class Grammars:
    """Keeps the next mask of each open sequence. A mask outlasts a preemption, as tokens do."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process: _Process | None = None
        self._failed_starts = 0
        self._sequences: dict[int, _Sequence] = {}
        self._unsent: dict[int, _Sequence] = {}  # the process is yet to hear of their last tokens
        self._owed: set[int] = set()  # whose mask the process has been asked for
        self._orders: list[Order] = []
        self._suspects: deque[str] = deque()  # tenants; only the first's sequences are sent
        self._is_on_trial = False  # they have been sent
        self._waits_again_at: dict[str, float] = {}  # by tenant that has made the engine wait
        self._decoder = msgspec.msgpack.Decoder(Answer)

    def open(self, sequence_id: int, tenant_id: str, weight: float, grammar: Grammar) -> None:
        sequence = _Sequence(tenant_id, weight, grammar)
        self._sequences[sequence_id] = self._unsent[sequence_id] = sequence

    def advance(self, sequence_id: int, token_id: int) -> None:
        """Only with a token that was drawn under a mask."""
        sequence = self._unsent[sequence_id] = self._sequences[sequence_id]
        sequence.token_ids.append(token_id)
        sequence.mask = None

    def explore(self, sequence_id: int, draft: tuple[int, ...]) -> None:
        """Order the masks that would follow the draft's tokens."""
        sequence = self._sequences[sequence_id]
        if sequence.has_matcher and not self._suspects:
            sequence.is_exploring = True
            self._orders.append(Explore(sequence_id, draft))
            self.exchange()

    def draft_masks(self, sequence_id: int, draft: tuple[int, ...]) -> list[bytes]:
        """Those that have come, for the draft's first tokens. Nobody waits for the rest."""
        sequence = self._sequences[sequence_id]
        answer, sequence.draft_masks = sequence.draft_masks, None
        sequence.is_exploring = False
        is_current = sequence.mask is not None
        return answer.bits if is_current and answer is not None and answer.draft == draft else []

    def close(self, sequence_id: int) -> None:
        if (sequence := self._sequences.pop(sequence_id, None)) is None:
            return
        self._unsent.pop(sequence_id, None)
        self._owed.discard(sequence_id)
        if sequence.sent_tokens is not None:
            self._orders.append(Close(sequence_id))
        if not self._sequences:
            self._waits_again_at.clear()

    def forget(self, tenant_id: str | None) -> None:
        """Drop the compiled grammars of a tenant, or of all."""
        if self._process is not None:
            self._orders.append(Forget(tenant_id))
            self.exchange()

    def exchange(self, wait_seconds: float = 0.0) -> None:
        """Send what was ordered, and take the masks that are ready."""
        self._send()
        while self._receive(wait_seconds):
            wait_seconds = 0.0
        process = self._process
        if process and self._owed and time.monotonic() - process.heard_at > _PATIENCE_SECONDS:
            self._replace_process("stopped answering")

    def peek(self, sequence_id: int) -> Mask | None:
        return self._sequences[sequence_id].mask

    def wait_for(self, sequence_ids: Iterable[int], seconds: float, free_seconds: float) -> None:
        """Until all these have their masks, and those of their drafts, or `seconds` are up.

        Waiting for longer than `free_seconds` holds up other tenants. The tenant that causes it is
        not waited for again until its share of the time has made up for that.
        """
        self.exchange()
        began = time.monotonic()
        for sequence_id in sequence_ids:
            sequence = self._sequences[sequence_id]
            if sequence.mask is not None and not sequence.is_exploring:
                continue
            may_delay = began >= self._waits_again_at.get(sequence.tenant_id, 0.0)
            deadline = began + (seconds if may_delay else free_seconds)
            charged_from = max(time.monotonic(), began + free_seconds)
            while sequence.mask is None or sequence.is_exploring:
                if not self._receive(max(deadline - time.monotonic(), 0.0)):
                    break
            if (delay := min(time.monotonic(), deadline) - charged_from) > 0:
                pause = delay / (_WAITING_FRACTION * self._share_of(sequence))
                since = max(self._waits_again_at.get(sequence.tenant_id, 0.0), began)
                self._waits_again_at[sequence.tenant_id] = since + pause

    def _share_of(self, sequence: _Sequence) -> float:
        weights = {each.tenant_id: each.weight for each in self._sequences.values()}
        return weights[sequence.tenant_id] / sum(weights.values())

    def _send(self) -> None:
        if self._process is None and self._unsent:
            self._start_process()
        if self._process is None:
            return
        was_idle = not self._owed
        orders = [*map(self._order_for, self._sendable()), *self._orders]
        self._orders = []
        if orders:
            self._process.send(orders)
            if was_idle:
                self._process.heard_at = time.monotonic()

    def _sendable(self) -> list[int]:
        """A suspect is cleared once the process has answered for all that it had waiting."""
        while self._suspects and not self._owed:
            if self._is_on_trial:
                self._suspects.popleft()
                self._is_on_trial = False
                continue
            self._is_on_trial = True
            suspect = self._suspects[0]
            if own := [key for key, each in self._unsent.items() if each.tenant_id == suspect]:
                return own
        return [] if self._suspects else list(self._unsent)

    def _order_for(self, sequence_id: int) -> Order:
        sequence = self._unsent.pop(sequence_id)
        self._owed.add(sequence_id)
        sent_tokens, sequence.sent_tokens = sequence.sent_tokens, len(sequence.token_ids)
        if sent_tokens is not None:
            return Advance(sequence_id, sequence.token_ids[sent_tokens:])
        tenant_id, weight = sequence.tenant_id, sequence.weight
        return Open(sequence_id, tenant_id, weight, sequence.grammar, sequence.token_ids)

    def _receive(self, wait_seconds: float) -> bool:
        if self._process is None or not self._process.connection.poll(wait_seconds):
            return False
        try:
            answer = self._decoder.decode(self._process.connection.recv_bytes())
        except (EOFError, OSError):
            self._replace_process("crashed")
            return True
        self._process.heard_at = time.monotonic()
        if isinstance(answer, Ready):
            self._process.is_ready = True
            self._failed_starts = 0
        elif answer.sequence_id in self._sequences:
            self._keep(self._sequences[answer.sequence_id], answer)
        return True

    def _keep(self, sequence: _Sequence, answer: Mask | DraftMasks) -> None:
        """Answers come in order, so a mask outdates the draft's masks that came before it."""
        if isinstance(answer, Mask):
            self._owed.discard(answer.sequence_id)
            sequence.mask = answer
            sequence.draft_masks = None
            sequence.has_matcher = True
        else:
            sequence.draft_masks = answer
            sequence.is_exploring = False

    def _start_process(self) -> None:
        try:
            self._process = _Process(self._setup)
        except OSError as error:
            self._fail(list(self._unsent), f"could not start ({error.strerror})")

    def _replace_process(self, what: str) -> None:
        """The next `exchange` starts the new one. A mask that has already come stays valid."""
        assert self._process is not None
        process, self._process = self._process, None
        process.kill()
        owed, self._owed, self._orders = self._owed, set(), []
        for sequence_id, sequence in self._sequences.items():
            sequence.sent_tokens = sequence.draft_masks = None
            sequence.is_exploring = sequence.has_matcher = False
            if sequence.mask is None:
                self._unsent[sequence_id] = sequence
        if not process.is_ready:
            self._failed_starts += 1
            if self._failed_starts >= _MOST_STARTS:
                self._failed_starts = 0
                self._fail(list(self._unsent), what)
        elif self._is_on_trial:
            self._fail(owed, what)
        else:
            by_size = sorted(owed, key=lambda key: len(self._sequences[key].grammar.source))
            self._suspects = deque({self._sequences[key].tenant_id: None for key in by_size})
        self._is_on_trial = False

    def _fail(self, sequence_ids: Iterable[int], what: str) -> None:
        for sequence_id in sequence_ids:
            error = f"The grammar process {what}."
            self._unsent.pop(sequence_id).mask = Mask(sequence_id, b"", error, is_lost=True)
