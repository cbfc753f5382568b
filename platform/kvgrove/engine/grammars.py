"""The engine's handle on its grammar process, which the first grammar starts."""

import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import starmap
from multiprocessing.connection import Connection

import msgspec

from kvgrove.engine.grammar_messages import (
    Advance,
    Close,
    DraftMasks,
    Explore,
    Forget,
    Mask,
    Open,
    Order,
    Setup,
)
from kvgrove.protocol import Grammar


class _Process:
    """A thread does the sending, so a step never waits for a process that is busy."""

    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            module = "kvgrove.engine.grammar_process"
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )
        self.connection = Connection(ours.detach())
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


class Grammars:
    """Keeps the next mask of each open sequence. A mask outlasts a preemption, as tokens do."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process: _Process | None = None
        self._masks: dict[int, Mask | None] = {}  # by open sequence; None while it is computed
        self._orders: list[Order] = []
        self._advances: dict[int, list[int]] = {}  # yet to be sent, ahead of the orders
        self._exploring: set[int] = set()  # whose drafts are yet to be answered
        self._draft_masks: dict[int, DraftMasks] = {}  # each continues the sequence's mask
        self._decoder = msgspec.msgpack.Decoder(Mask | DraftMasks)

    def open(self, sequence_id: int, tenant_id: str, grammar: Grammar) -> None:
        self._masks[sequence_id] = None
        self._orders.append(Open(sequence_id, tenant_id, grammar))

    def advance(self, sequence_id: int, token_id: int) -> None:
        """Only with a token that was drawn under a mask."""
        self._masks[sequence_id] = None
        self._advances.setdefault(sequence_id, []).append(token_id)

    def explore(self, sequence_id: int, draft: tuple[int, ...]) -> None:
        """Order the masks that would follow the draft's tokens."""
        self._exploring.add(sequence_id)
        self._orders.append(Explore(sequence_id, draft))
        self.exchange()

    def draft_masks(self, sequence_id: int, draft: tuple[int, ...]) -> list[bytes]:
        """Those that have come, for the draft's first tokens. Nobody waits for the rest."""
        self._exploring.discard(sequence_id)
        answer = self._draft_masks.pop(sequence_id, None)
        is_current = self._masks[sequence_id] is not None
        return answer.bits if is_current and answer is not None and answer.draft == draft else []

    def close(self, sequence_id: int) -> None:
        if sequence_id in self._masks:
            del self._masks[sequence_id]
            self._draft_masks.pop(sequence_id, None)
            self._orders.append(Close(sequence_id))

    def forget(self, tenant_id: str | None) -> None:
        """Drop the compiled grammars of a tenant, or of all."""
        if self._process is not None:
            self._orders.append(Forget(tenant_id))
            self.exchange()

    def exchange(self, wait_seconds: float = 0.0) -> None:
        """Send what was ordered, and take the masks that are ready."""
        if self._process is None and None in self._masks.values():
            try:
                self._process = _Process(self._setup)
            except OSError as error:
                self._fail_all(f"could not start ({error.strerror})")
        orders = [*starmap(Advance, self._advances.items()), *self._orders]
        self._advances, self._orders = {}, []
        if self._process is not None and orders:
            self._process.send(orders)
        while self._receive(wait_seconds):
            wait_seconds = 0.0

    def peek(self, sequence_id: int) -> Mask | None:
        return self._masks[sequence_id]

    def wait_for(self, sequence_ids: Iterable[int], seconds: float) -> None:
        """Until all these have their masks, and those of their drafts, or the time is up."""
        self.exchange()
        deadline = time.monotonic() + seconds
        for sequence_id in sequence_ids:
            while self._masks[sequence_id] is None or sequence_id in self._exploring:
                if not self._receive(max(deadline - time.monotonic(), 0.0)):
                    return

    def give_up(self) -> None:
        """Kill a process that is stuck. Every open sequence gets a mask with an error."""
        self._fail_all("stopped answering")

    def _receive(self, wait_seconds: float) -> bool:
        if self._process is None or not self._process.connection.poll(wait_seconds):
            return False
        try:
            answer = self._decoder.decode(self._process.connection.recv_bytes())
        except (EOFError, OSError):
            self._fail_all("crashed")
        else:
            if answer.sequence_id in self._masks:
                self._keep(answer)
        return True

    def _keep(self, answer: Mask | DraftMasks) -> None:
        """Answers come in order, so a mask outdates the draft's masks that came before it."""
        if isinstance(answer, Mask):
            self._masks[answer.sequence_id] = answer
            self._draft_masks.pop(answer.sequence_id, None)
        else:
            self._draft_masks[answer.sequence_id] = answer
            self._exploring.discard(answer.sequence_id)

    def _fail_all(self, what: str) -> None:
        if self._process is not None:
            self._process.kill()
        self._process, self._orders, self._advances, self._draft_masks = None, [], {}, {}
        error = f"The grammar process {what}."
        for sequence_id in self._masks:
            self._masks[sequence_id] = Mask(sequence_id, b"", error, is_lost=True)
