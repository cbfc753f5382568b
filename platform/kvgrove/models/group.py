"""The ranks that hold one model between them. Every rank makes the same calls in the same order."""

from torch import Tensor


class Group:
    """One rank alone, for which nothing needs to be done."""

    rank = 0  # 0 leads: it alone schedules and samples
    size = 1

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum over the ranks, on each. It may overwrite `partial`."""
        return partial

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's part, stacked in their order, on each."""
        return part[None]

    def share(self, values: Tensor) -> Tensor:
        """The leader's tensor on each rank. The others pass one of its shape to be filled."""
        return values

    def least(self, value: int) -> int:
        """The smallest of the ranks' values. It waits for them all."""
        return value
