"""Reuses a tool response's KV from behind another prefix, for tenants that have asked for it.

segment: |-- recomputed --|------ moved, with its keys rotated to the new position ------|

A segment's first tokens get far more attention than the rest, and so depend most on what precedes
them. This is the idea of EPIC. The result is approximate.
"""

from collections.abc import Iterator
from math import ceil

from kvgrove.engine.plan import Move
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.tree.segments import SegmentIndex

# A move ends a chunk, and the extra step costs about as much as computing this many tokens.
FEWEST_MOVED_TOKENS = 16


def moves_ahead(index: SegmentIndex, sequence: Sequence, handle: Handle) -> Iterator[Move]:
    """In order, what could be moved instead of computed. Valid until a page is allocated."""
    caching, tokens = sequence.caching, sequence.tokens
    for segment in caching.segments:
        recomputed_tokens = ceil(caching.blend_recompute_fraction * (segment.stop - segment.start))
        start = max(segment.start + recomputed_tokens, sequence.scheduled_tokens)
        if segment.stop - start < FEWEST_MOVED_TOKENS:
            continue
        if source := index.find(handle, tokens, segment.start, segment.stop):
            stop = min(segment.start + source.tokens, sequence.prompt_tokens - 1)
            if stop - start >= FEWEST_MOVED_TOKENS:
                yield Move(start, stop - start, source, start - segment.start)


def offer_segments(index: SegmentIndex, sequence: Sequence, handle: Handle) -> None:
    for segment in sequence.caching.segments:
        if segment.start < handle.tree_tokens:
            index.add(handle, sequence.tokens, segment.start, segment.stop)
