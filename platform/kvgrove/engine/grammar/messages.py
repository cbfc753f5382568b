"""The messages between the engine and its grammar process."""

from msgspec import Struct

from kvgrove.protocol import Grammar


class Setup(Struct, frozen=True):
    """The first message."""

    model_folder: str
    vocab_size: int
    end_token_ids: tuple[int, ...]


class Ready(Struct, frozen=True, tag=True):
    """The process has loaded the vocabulary, and reads orders from here on."""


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


class Explore(Struct, frozen=True, tag=True):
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


class DraftMasks(Struct, frozen=True, tag=True):
    sequence_id: int
    draft: tuple[int, ...]
    bits: list[bytes]  # the mask after each of its first tokens, as far as the grammar follows it


Answer = Ready | Mask | DraftMasks
Order = Open | Advance | Explore | Close | Forget
