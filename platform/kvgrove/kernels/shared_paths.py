"""Finds the runs of pages that several of a step's sequences attend to, so as to read them once."""

from collections import defaultdict
from typing import NamedTuple

from kvgrove.kernels.interface import Batch


class Path(NamedTuple):
    """Positions start:stop, which stand on the same pages for all these sequences."""

    sequences: list[int]
    start: int
    stop: int


def cover_with_paths(
    batch: Batch, page_tokens: int, min_shared_tokens: int, max_query_tokens: int
) -> list[Path]:
    """Paths that cover each sequence's context exactly once. Its last path is its own.

    A shared path lies wholly before its sequences' queries. One below `min_shared_tokens` is not
    worth merging, and more than `max_query_tokens` queries amortise their reads by themselves.
    """
    contexts: list[int] = batch.context_tokens.tolist()
    queries: list[int] = (batch.query_starts[1:] - batch.query_starts[:-1]).tolist()
    past_pages = [(end - new) // page_tokens for end, new in zip(contexts, queries, strict=True)]
    covered = [0] * len(contexts)
    paths = []

    # Each entry holds sequences whose first `depth` pages are equal.
    stack = [([s for s, new in enumerate(queries) if new <= max_query_tokens], 0)]
    while stack:
        sequences, depth = stack.pop()
        branches = defaultdict(list)
        for s in sequences:
            if past_pages[s] > depth:
                branches[batch.page_tables.item(s, depth)].append(s)
        for branch in branches.values():
            if len(branch) < 2:
                continue
            tables = batch.page_tables[branch, depth : min(past_pages[s] for s in branch)]
            differs = (tables != tables[0]).any(axis=0)
            end = depth + (int(differs.argmax()) if differs.any() else len(differs))
            start, stop = covered[branch[0]], end * page_tokens
            if stop - start >= min_shared_tokens:
                paths.append(Path(branch, start, stop))
                for s in branch:
                    covered[s] = stop
            stack.append((branch, end))
    return paths + [Path([s], covered[s], context) for s, context in enumerate(contexts)]
