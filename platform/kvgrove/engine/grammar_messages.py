"""The messages between the engine and its grammar process."""

from msgspec import Struct

from kvgrove.protocol import Grammar


class Setup(Struct, frozen=True):
    """The first message."""

    model_folder: str
    vocab_size: int
    end_token_ids: tuple[int, ...]


class Open(Struct, frozen=True, tag=True):
    """Answered with the sequence's first mask, once its grammar is compiled."""

    sequence_id: int
    tenant_id: str
    grammar: Grammar


class Advance(Struct, frozen=True, tag=True):
    """Answered with the mask for the token after this one."""

    sequence_id: int
    token_id: int


class Close(Struct, frozen=True, tag=True):
    sequence_id: int


class Forget(Struct, frozen=True, tag=True):
    tenant_id: str | None  # None is all


class Mask(Struct, frozen=True):
    sequence_id: int
    bits: bytes  # one for each token that is allowed, lowest first
    error: str = ""  # the grammar cannot go on
    is_lost: bool = False  # the error is the process's, and not the grammar's


Order = Open | Advance | Close | Forget
