"""What the scheduler and the engine see of the tiers. Only the engine's thread calls it."""

from collections.abc import Callable, Mapping

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.storage import PageStorage
from kvgrove.protocol import AnyQuery, PurgeGeneration, Stats
from kvgrove_radix.accounting.accounts import PageAccount

# The time to compute, from a position, so many tokens. 0 if unknown.
Forecast = Callable[[int, int], float]


class NoTiers:
    """The tiers' interface, and its implementation when the pool is all the cache there is."""

    def __init__(self, storage: PageStorage | None = None) -> None:
        self.storage = storage  # None if no page ever leaves the pool

    @property
    def has_work(self) -> bool:
        return False

    def could_restore(self, sequence: Sequence) -> bool:
        """Whether the tiers have more of its prefix than the pool has."""
        return False

    def room_pages(self, account: PageAccount) -> int:
        """How many pages a tenant could keep in the tier that has the most room for it."""
        return 0

    def protect(self, sequence: Sequence) -> None:
        """Called before a sequence gets pages, which may evict others into a full tier."""

    def begin_restore(self, sequence: Sequence, compute_seconds: Forecast) -> bool:
        """Called on admission. Returns true if the sequence is `restoring`, and must wait."""
        return False

    def failed_restores(self) -> list[Sequence]:
        """The running sequences whose state a restore has left unusable. Preempt them."""
        return []

    def work(self) -> None:
        """Before each plan: save and restore a little."""

    def wait(self) -> None:
        """Called when a step has nothing to run. Waits briefly for the disk, if that is busy."""

    def ended(self, sequence: Sequence) -> None:
        """After the scheduler has let go of it."""

    def follow(self, query: AnyQuery) -> None:
        """Do to the tiers what the query has just done to the pool."""

    def use_generations(self, generations: Mapping[str, PurgeGeneration]) -> None:
        """Tenants' purge generations, under which files are written and opened from now on."""

    def session_ids(self, tenant_id: str) -> set[str]:
        """Those of a tenant's sessions that have entries of their own."""
        return set()

    def added_to(self, stats: Stats) -> Stats:
        return stats

    def report_to(self, note: Callable[[list[int], int], None]) -> None:
        """Give it the tree's hashes of each entry: with 1 now or as it comes, and -1 as it goes."""

    def advance(self) -> None:
        """Erase what has expired by the cache's clock."""
