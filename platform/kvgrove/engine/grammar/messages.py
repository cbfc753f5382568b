"""The messages between the engine and a grammar process, and the memory that they share."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from kvgrove.protocol import Grammar


class GrammarSetup(Struct, frozen=True):
    """The vocabulary. The first frame holds it, and the descriptor of the RunningTenants file."""

    model_folder: str
    vocab_size: int
    end_token_ids: tuple[int, ...]


class VocabularyLoaded(Struct, frozen=True, tag=True):
    """The process reads commands from here on."""


class Open(Struct, frozen=True, tag=True):
    """Answered with the mask for the token after `token_ids`, once the grammar is compiled."""

    sequence_id: int
    tenant_id: str
    weight: float  # the tenant's
    grammar: Grammar
    token_ids: list[int]  # what the sequence wrote under a process that has died


class Advance(Struct, frozen=True, tag=True):
    """Answered with the mask for the token after these."""

    sequence_id: int
    token_ids: list[int]


class MaskDraft(Struct, frozen=True, tag=True):
    """Answered with DraftMasks. The sequence stays where it is."""

    sequence_id: int
    draft: tuple[int, ...]


class Close(Struct, frozen=True, tag=True):
    sequence_id: int


class Forget(Struct, frozen=True, tag=True):
    tenant_id: str | None  # None is all


class Mask(Struct, frozen=True, tag=True):
    sequence_id: int
    bits: bytes  # one for each token that is allowed, lowest first
    error: str = ""  # the grammar cannot go on
    is_lost: bool = False  # the error is the process's, and not the grammar's
    forced: tuple[int, ...] = ()  # the next tokens, as far as the grammar leaves no choice


class DraftMasks(Struct, frozen=True, tag=True):
    sequence_id: int
    draft: tuple[int, ...]
    bits: list[bytes]  # the mask after each of its first tokens, as far as the grammar follows it
    forced: list[tuple[int, ...]]  # with each mask, as in `Mask`


GrammarCommand = Open | Advance | MaskDraft | Close | Forget


class RunningTenants:
    """The tenants that have a job running in a grammar process, kept in a mapped file.

    The engine reads it after a crash or a hang, when the process can no longer be asked.
    """

    FILE_BYTES = 1 << 16

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.FILE_BYTES)
        self._tenant_ids: list[str] = []
        self._lock = threading.Lock()

    @contextmanager
    def running(self, tenant_id: str) -> Iterator[None]:
        """Around a job. One that raises stays listed."""
        with self._lock:
            self._tenant_ids.append(tenant_id)
            self._write()
        yield
        with self._lock:
            self._tenant_ids.remove(tenant_id)
            self._write()

    def read(self) -> set[str]:
        text = self._memory[: self._memory.find(b"\0", 0)].decode(errors="replace")
        return set(text.splitlines())

    def _write(self) -> None:
        data = "\n".join(self._tenant_ids).encode() + b"\0"
        self._memory[: len(data)] = data
