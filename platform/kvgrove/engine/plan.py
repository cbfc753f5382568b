"""One step's work, as integers. The scheduler writes it and the runner reads it."""

from array import array
from collections.abc import Iterable

from msgspec import Struct

from kvgrove_radix.accounting.requests import PageCopy, StateCopy
from kvgrove_radix.tree.segments import Source

PAGE_NUMBER_BYTES = 4


def page_table(pages: Iterable[int]) -> bytes:
    """As int32. Converting a list at each step would cost more than all the rest of planning."""
    return array("i", pages).tobytes()


class Move(Struct, array_like=True):
    """Fill a sequence's positions from `start` with KV from behind another prefix."""

    start: int
    tokens: int
    source: Source
    skipped_tokens: int  # of the source


class ChunkState(Struct, array_like=True, gc=False):
    """Where a sequence keeps its state (`StateSize`). Each table is int32 pages.

    The recurrent state is that before the chunk's first token, or anything at position 0. The step
    leaves there the state after `token_ids`, and a draft has no effect on it.
    """

    recurrent_table: bytes
    window_table: bytes  # [blocks, block_pages], through the chunk's last token at least
    first_block: int
    # Each is a position in (start, stop], rising, and a table that gets the recurrent state there.
    saves: tuple[tuple[int, bytes], ...] = ()


class Chunk(Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence."""

    sequence_id: int
    start: int  # the position of the first token
    token_ids: list[int]
    page_table: bytes  # the sequence's, which may reach past the chunk
    samples: bool  # the chunk ends the sequence so far, so its last logits pick a token
    move: Move | None = None  # ends at `start`. Moves run after the copies and before any chunk
    # Its one token is a placeholder for what the step before is sampling in this row.
    awaited_row: int | None = None
    # Guesses at the tokens from `stop` on. Each is computed and samples, and none is scheduled.
    draft: tuple[int, ...] = ()
    state: ChunkState | None = None  # for a model that has state

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def new_tokens(self) -> int:
        """How many positions get their KV."""
        return len(self.token_ids) + len(self.draft) + (self.move.tokens if self.move else 0)


class Plan(Struct):
    copies: list[PageCopy]  # run in this order, before any chunk
    chunks: list[Chunk]
    loads: list[StateCopy] = []  # from snapshots, in this order, before any chunk
    saves: list[StateCopy] = []  # into snapshots, after all chunks
