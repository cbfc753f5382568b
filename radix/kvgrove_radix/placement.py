"""Where a request takes snapshots beside those that it names, and what each is worth."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from kvgrove_radix.tree.node import Worth
from kvgrove_radix.tree.state import StateSize

# The gap between snapshots at a sequence's end. With a page to spare, it keeps the cost of an edit
# d tokens from the end within 2d + 512 tokens.
TAIL_GAP_TOKENS = 480
# Gaps stop doubling here, or at a snapshot's own size if that is more.
_WIDEST_GAP_TOKENS = 4096
# A snapshot is of minor worth if its pages would hold this many times the tokens that it saves.
_MINOR_RATIO = 8


def worth_of(size: StateSize, position: int, major_position: int) -> Worth:
    """Of a snapshot that is needed, when the last of major worth before it is known."""
    cost_tokens = size.snapshot_pages(position) * size.page_tokens
    saved_tokens = position - major_position
    return Worth.MAJOR if saved_tokens * _MINOR_RATIO >= cost_tokens else Worth.MINOR


def is_due(last_position: int, position: int) -> bool:
    """Whether a reply has gone far enough since its last snapshot to get an optional one."""
    return position - last_position >= TAIL_GAP_TOKENS


def optional_positions(
    size: StateSize, start: int, stop: int, others: Iterable[int]
) -> Iterator[int]:
    """Positions in (start, stop), last first, that fill the gaps between the `others`.

    The gap before a snapshot is at most its distance from `stop`, plus the tail's gap.
    """
    known = sorted({start, *others})
    widest_tokens = max(_WIDEST_GAP_TOKENS, size.largest_snapshot_pages * size.page_tokens)
    position = stop
    while position > start:
        earliest = position - min(stop - position + TAIL_GAP_TOKENS, widest_tokens)
        before = known[bisect_left(known, position) - 1]
        if before >= earliest:
            position = before
            continue
        on_page_edge = earliest + -earliest % size.page_tokens
        position = on_page_edge if on_page_edge < position else earliest
        yield position
