"""How far two texts, or two lists of hashes, agree."""

from collections.abc import Sequence


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))
