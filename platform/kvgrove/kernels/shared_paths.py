"""Finds the runs of pages that several of a step's sequences attend to, so as to read them once."""

from typing import NamedTuple

from kvgrove.kernels.interface import Batch


class Path(NamedTuple):
    """Positions start:stop, which stand on the same pages for all these sequences."""

    sequences: list[int]
    start: int
    stop: int


class Sharing(NamedTuple):
    """The sequences in an order that makes those on a shared path neighbours."""

    order: list[int]
    # (first, end, start, stop): order[first:end] share the positions start:stop. A path comes
    # before those that continue it.
    paths: list[tuple[int, int, int, int]]
    shared_tokens: list[int]  # for each place in the order, where its own path starts


def find_sharing(
    batch: Batch,
    page_tokens: int,
    min_shared_tokens: int,
    max_query_tokens: int,
    max_depth: int | None = None,
) -> Sharing:
    """No sequence lies on more than `max_depth` shared paths.

    A shared path lies wholly before its sequences' queries. One below `min_shared_tokens` is not
    worth merging, and more than `max_query_tokens` queries amortise their reads by themselves.
    """
    count = len(batch.context_tokens)
    covered, depths = [0] * count, [0] * count
    tables = batch.tables
    if max_depth == 0 or len(set(tables.pages[tables.rows, 0].tolist())) == count:
        return Sharing(list(range(count)), [], covered)
    queries = batch.query_starts[1:] - batch.query_starts[:-1]
    past_pages = (batch.context_tokens - queries) // page_tokens * (queries <= max_query_tokens)
    order, common_pages = tables.sort_by_prefix(past_pages)

    paths = []
    for first, end, pages in reversed(_branches(common_pages.tolist())):
        start, stop, depth = covered[first], pages * page_tokens, depths[first]
        if stop - start >= min_shared_tokens and depth != max_depth:
            paths.append((first, end, start, stop))
            covered[first:end] = [stop] * (end - first)
            depths[first:end] = [depth + 1] * (end - first)
    return Sharing(order.tolist(), paths, covered)


def cover_with_paths(
    batch: Batch, page_tokens: int, min_shared_tokens: int, max_query_tokens: int
) -> list[Path]:
    """Paths that cover each sequence's context exactly once. Its last path is its own."""
    order, shared, covered = find_sharing(batch, page_tokens, min_shared_tokens, max_query_tokens)
    contexts: list[int] = batch.context_tokens.tolist()
    paths = [Path(sorted(order[first:end]), start, stop) for first, end, start, stop in shared]
    own = sorted(zip(order, covered, strict=True))
    return paths + [Path([sequence], start, contexts[sequence]) for sequence, start in own]


def _branches(common_pages: list[int]) -> list[tuple[int, int, int]]:
    """Each longest run first:end of neighbours with some pages in common, inner runs first."""
    branches = []
    growing = [(0, 0)]  # (first, pages), with more pages towards the top
    for place, pages in enumerate([*common_pages, 0]):
        if pages == growing[-1][1]:
            continue
        first = place
        while growing[-1][1] > pages:
            first, ended_pages = growing.pop()
            branches.append((first, place + 1, ended_pages))
        if growing[-1][1] < pages:
            growing.append((first, pages))
    return branches
