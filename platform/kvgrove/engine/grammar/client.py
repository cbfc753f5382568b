"""The engine's handle on its grammar processes, which the first grammar starts.

All tenants share one process. If it crashes or hangs, a standby takes over, and each sequence's
tokens are replayed to it. The tenants whose jobs were running at that moment are *isolated*: each
goes on in a process of its own. If that process fails too, only its tenant's sequences fail.
"""

import queue
import selectors
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from kvgrove.engine.grammar.messages import (
    Advance,
    Close,
    DraftMasks,
    Forget,
    GrammarCommand,
    GrammarSetup,
    Mask,
    MaskDraft,
    Open,
    RunningTenants,
    VocabularyLoaded,
)
from kvgrove.protocol import Grammar, Pulse
from kvgrove.system.child_process import ChildProcess
from kvgrove.system.framing import READ_BYTES, FrameSplitter, frame

GRAMMAR_MODULE = "kvgrove.engine.grammar.process"
# A process has hung if a tenant has waited this long without getting any mask.
HANG_SECONDS = 30.0
# The shared process is pinged after this much silence, and is blocked if as much again passes.
PING_SECONDS = 0.5
ISOLATION_SECONDS = 600.0
# How many shared processes in a row may fail with no tenant to blame and no mask computed.
_MOST_FAILURES = 3
# The part of the engine's time that it may spend waiting for masks while other tenants could run.
_WAITING_FRACTION = 0.05

_ANSWERS = msgspec.msgpack.Decoder(list[VocabularyLoaded | Pulse | Mask | DraftMasks])


@dataclass(slots=True)
class _PendingMasks:
    """The masks that one tenant waits for from a process."""

    since: float  # when it began to wait, or last got one
    sequence_ids: set[int] = field(default_factory=set)


class GrammarProcess(ChildProcess):
    """One grammar process. A thread does the writing, so a step never waits for a busy process."""

    def __init__(self, module: str, setup: GrammarSetup) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(RunningTenants.FILE_BYTES)
            self.running_tenants = RunningTenants(file.fileno())
            super().__init__(module, [file.fileno()])
            first_frame = frame((setup, file.fileno()))
        self.commands: list[GrammarCommand] = []  # yet to be sent
        self.pending: dict[str, _PendingMasks] = {}  # by tenant id
        self.heard_at: float | None = None  # None until it has loaded the vocabulary
        self.pinged_at: float | None = None
        self.splitter = FrameSplitter()
        self.outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.outbox.put(first_frame)
        self._writer = threading.Thread(target=self._write_outbox, name="grammars", daemon=True)
        self._writer.start()

    def expect_mask(self, tenant_id: str, sequence_id: int, now: float) -> None:
        if tenant_id not in self.pending:
            self.pending[tenant_id] = _PendingMasks(now)
        self.pending[tenant_id].sequence_ids.add(sequence_id)

    def stop_expecting(self, tenant_id: str, sequence_id: int) -> None:
        if pending := self.pending.get(tenant_id):
            pending.sequence_ids.discard(sequence_id)
            if not pending.sequence_ids:
                del self.pending[tenant_id]

    def close(self) -> None:
        self.kill()
        self.outbox.put(b"")
        self._writer.join()
        self.socket.close()

    def _write_outbox(self) -> None:
        while data := self.outbox.get():
            self.write(data)


@dataclass(slots=True)
class _GuidedSequence:
    tenant_id: str
    weight: float
    grammar: Grammar
    token_ids: list[int] = field(default_factory=list)
    process: GrammarProcess | None = None  # the one in which it is open
    sent_tokens: int = 0  # how many that process has been told of
    mask: Mask | None = None  # None while it is computed
    is_compiled: bool = False  # in that process
    awaits_draft_masks: bool = False
    draft_masks: DraftMasks | None = None  # they continue `mask`
    forced: tuple[int, ...] = ()  # its next tokens, as far as they are known to be forced
    # The tokens of the draft being verified, last first, each with what is forced behind it.
    forced_along_draft: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)


class GrammarClient:
    """The next mask of each sequence that has a grammar. A mask outlasts a preemption."""

    def __init__(self, setup: GrammarSetup, clock: Callable[[], float] = time.monotonic) -> None:
        self._setup = setup
        self._clock = clock
        # By the id of an isolated tenant. The shared process is under None.
        self.processes: dict[str | None, GrammarProcess] = {}
        self._standby: GrammarProcess | None = None  # started once two tenants have used grammars
        self._tenant_ids: set[str] = set()  # the first two that did
        self._selector = selectors.PollSelector()
        self._isolated_until: dict[str, float] = {}  # by tenant id
        self._failures = 0
        self._sequences: dict[int, _GuidedSequence] = {}
        self._unsent: dict[int, _GuidedSequence] = {}  # no process has heard of their last tokens
        self._waits_again_at: dict[str, float] = {}  # by tenant that has made the engine wait

    def open(self, sequence_id: int, tenant_id: str, weight: float, grammar: Grammar) -> None:
        sequence = _GuidedSequence(tenant_id, weight, grammar)
        self._sequences[sequence_id] = self._unsent[sequence_id] = sequence
        if len(self._tenant_ids) < 2:
            self._tenant_ids.add(tenant_id)

    def advance(self, sequence_id: int, token_id: int) -> tuple[int, ...]:
        """Add a token that was sampled under the sequence's mask, and ask for the next mask.

        Returns the tokens that are already known to be forced behind it.
        """
        sequence = self._unsent[sequence_id] = self._sequences[sequence_id]
        sequence.token_ids.append(token_id)
        sequence.mask = None
        sequence.forced = sequence.forced[1:] if sequence.forced[:1] == (token_id,) else ()
        along_draft = sequence.forced_along_draft
        if along_draft and along_draft[-1][0] == token_id:
            _, sequence.forced = along_draft.pop()
        else:
            along_draft.clear()
        return sequence.forced

    def request_draft_masks(self, sequence_id: int, draft: tuple[int, ...]) -> None:
        """Ask for the masks that would follow the draft's tokens."""
        sequence = self._sequences[sequence_id]
        if sequence.process is not None and sequence.is_compiled:
            sequence.awaits_draft_masks = True
            self._queue_unsent()  # the draft continues the sequence's last token
            sequence.process.commands.append(MaskDraft(sequence_id, draft))
            self.exchange()

    def draft_masks(self, sequence_id: int, draft: tuple[int, ...]) -> list[bytes]:
        """The masks that have come for the draft's first tokens. Nobody waits for the rest."""
        sequence = self._sequences[sequence_id]
        answer = sequence.draft_masks
        sequence.draft_masks = None
        sequence.awaits_draft_masks = False
        if sequence.mask is None or answer is None or answer.draft != draft:
            return []
        sequence.forced_along_draft = list(zip(draft, answer.forced, strict=False))[::-1]
        return answer.bits

    def mask(self, sequence_id: int) -> Mask | None:
        """The mask for the sequence's next token, if it has come."""
        return self._sequences[sequence_id].mask

    def close(self, sequence_id: int) -> None:
        if (sequence := self._sequences.pop(sequence_id, None)) is None:
            return
        self._unsent.pop(sequence_id, None)
        if sequence.process is not None:
            sequence.process.stop_expecting(sequence.tenant_id, sequence_id)
            sequence.process.commands.append(Close(sequence_id))
        if not self._sequences:
            self._waits_again_at.clear()

    def forget(self, tenant_id: str | None) -> None:
        """Drop the compiled grammars of a tenant, or of all."""
        for process in self.processes.values():
            process.commands.append(Forget(tenant_id))
        self.exchange()

    def exchange(self, wait_seconds: float = 0.0) -> None:
        """Send commands, take the masks that are ready, and replace processes that have failed."""
        if not (self.processes or self._unsent):
            return
        self._queue_unsent()
        for process in self.processes.values():
            if process.commands:
                process.outbox.put(frame(process.commands))
                process.commands = []
        while self.receive(wait_seconds):
            wait_seconds = 0.0
        for owner_id, process in list(self.processes.items()):
            if process.pending and self._has_hung(process, is_shared=owner_id is None):
                self._handle_failure(owner_id, "stopped answering")
        self._end_isolations()

    def wait_for(self, sequence_ids: Iterable[int], seconds: float, free_seconds: float) -> None:
        """Wait until these have their masks, and those of their drafts, or `seconds` are up.

        Waiting for longer than `free_seconds` holds up other tenants. The tenant that causes it is
        not waited for again until its share of the time has made up for that.
        """
        self.exchange()
        began = self._clock()
        for sequence_id in sequence_ids:
            sequence = self._sequences[sequence_id]
            if sequence.mask is not None and not sequence.awaits_draft_masks:
                continue
            waits_again_at = self._waits_again_at.get(sequence.tenant_id, 0.0)
            deadline = began + (seconds if began >= waits_again_at else free_seconds)
            charged_from = max(self._clock(), began + free_seconds)
            while sequence.mask is None or sequence.awaits_draft_masks:
                if not self.receive(max(deadline - self._clock(), 0.0)):
                    break
            if (delay := min(self._clock(), deadline) - charged_from) > 0:
                pause = delay / (_WAITING_FRACTION * self._share_of(sequence))
                self._waits_again_at[sequence.tenant_id] = max(waits_again_at, began) + pause

    def _share_of(self, sequence: _GuidedSequence) -> float:
        weights = {each.tenant_id: each.weight for each in self._sequences.values()}
        return weights[sequence.tenant_id] / sum(weights.values())

    def _queue_unsent(self) -> None:
        """Give each sequence's new tokens to its process. Open it there first, if need be."""
        unsent, self._unsent = self._unsent, {}
        now = self._clock()
        for sequence_id, sequence in unsent.items():
            tenant_id, token_ids = sequence.tenant_id, sequence.token_ids
            command: GrammarCommand = Advance(sequence_id, token_ids[sequence.sent_tokens :])
            if sequence.process is None:
                command = Open(sequence_id, tenant_id, sequence.weight, sequence.grammar, token_ids)
                try:
                    sequence.process = self._process_for(tenant_id)
                except OSError as error:
                    self._fail(sequence_id, f"could not start ({error.strerror})")
                    continue
            sequence.sent_tokens = len(token_ids)
            sequence.process.commands.append(command)
            sequence.process.expect_mask(tenant_id, sequence_id, now)

    def _process_for(self, tenant_id: str) -> GrammarProcess:
        owner_id = tenant_id if tenant_id in self._isolated_until else None
        if owner_id not in self.processes:
            if owner_id is None and self._standby is not None:
                process, self._standby = self._standby, None
            else:
                process = GrammarProcess(GRAMMAR_MODULE, self._setup)
            self.processes[owner_id] = process
            self._selector.register(process.socket, selectors.EVENT_READ, owner_id)
        if self._standby is None and len(self._tenant_ids) > 1:
            with suppress(OSError):  # a process is then started when it is needed
                self._standby = GrammarProcess(GRAMMAR_MODULE, self._setup)
        return self.processes[owner_id]

    def receive(self, wait_seconds: float) -> bool:
        """Read from the processes that have written. Returns false if none did in time."""
        if not self.processes:
            return False
        events = self._selector.select(wait_seconds)
        for key, _ in events:
            process = self.processes[key.data]
            data = b""
            with suppress(ConnectionError):
                data = process.socket.recv(READ_BYTES)
            if not data:
                self._handle_failure(key.data, "crashed")
                continue
            process.heard_at = now = self._clock()
            process.pinged_at = None
            for body in process.splitter.feed(data):
                (answer,) = _ANSWERS.decode(body)
                if isinstance(answer, Mask | DraftMasks) and answer.sequence_id in self._sequences:
                    self._keep(process, answer, now)
        return bool(events)

    def _keep(self, process: GrammarProcess, answer: Mask | DraftMasks, now: float) -> None:
        """Answers come in order, so a mask outdates the draft masks that came before it."""
        sequence = self._sequences[answer.sequence_id]
        if isinstance(answer, DraftMasks):
            sequence.draft_masks = answer
            sequence.awaits_draft_masks = False
            return
        sequence.mask = answer
        sequence.forced = answer.forced
        sequence.draft_masks = None
        sequence.is_compiled = True
        process.pending[sequence.tenant_id].since = now
        process.stop_expecting(sequence.tenant_id, answer.sequence_id)
        self._failures = 0

    def _has_hung(self, process: GrammarProcess, is_shared: bool) -> bool:
        """A job that holds the GIL blocks every tenant's, so the shared process is also pinged."""
        now = self._clock()
        waiting_since = min(each.since for each in process.pending.values())
        if now - waiting_since > HANG_SECONDS:
            return True
        if not is_shared or process.heard_at is None:
            return False
        if process.pinged_at is not None:
            return now - process.pinged_at > PING_SECONDS
        if now - max(process.heard_at, waiting_since) > PING_SECONDS:
            process.outbox.put(frame([]))
            process.pinged_at = now
        return False

    def _handle_failure(self, owner_id: str | None, what: str) -> None:
        """The next `exchange` reopens the process's sequences. Masks that have come stay valid."""
        process = self._stop(owner_id)
        suspects = process.running_tenants.read()
        for tenant_id in suspects:
            self._isolated_until[tenant_id] = self._clock() + ISOLATION_SECONDS
        if not suspects:
            self._failures += 1
        gives_up = owner_id is not None or self._failures >= _MOST_FAILURES
        if self._failures >= _MOST_FAILURES:
            self._failures = 0
        for sequence_id, sequence in self._sequences.items():
            if sequence.process is not process:
                continue
            sequence.process = sequence.draft_masks = None
            sequence.is_compiled = sequence.awaits_draft_masks = False
            if sequence.mask is None and gives_up:
                self._fail(sequence_id, what)
            elif sequence.mask is None:
                self._unsent[sequence_id] = sequence

    def _fail(self, sequence_id: int, what: str) -> None:
        self._unsent.pop(sequence_id, None)
        error = f"The grammar process {what}."
        self._sequences[sequence_id].mask = Mask(sequence_id, b"", error, is_lost=True)

    def _end_isolations(self) -> None:
        """A tenant returns to the shared process once its time is up and it has no sequence."""
        for tenant_id, until in list(self._isolated_until.items()):
            if until > self._clock():
                continue
            if all(each.tenant_id != tenant_id for each in self._sequences.values()):
                del self._isolated_until[tenant_id]
                if tenant_id in self.processes:
                    self._stop(tenant_id)

    def _stop(self, owner_id: str | None) -> GrammarProcess:
        process = self.processes.pop(owner_id)
        self._selector.unregister(process.socket)
        process.close()
        return process
