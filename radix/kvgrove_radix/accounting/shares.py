"""Weighted max-min shares of the pool: who is over its share, and so whose pages go first.

A tenant's *level* is its pages divided by its weight. When the pool is full, the tenant with the
highest level loses a page. So the tenants that want more meet at one level, and every other tenant
has all that it wants. No share is ever computed, and one that is unused is lent by itself.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from kvgrove_radix.accounting.accounts import Accounts, PageAccount
from kvgrove_radix.accounting.age_race import AgeRace
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.tree.node import Node


class Levels:
    """Accounts sorted by a level. It iterates from the highest down."""

    def __init__(self) -> None:
        self._sorted: list[tuple[float, int, PageAccount]] = []
        self._entries: dict[PageAccount, tuple[float, int, PageAccount]] = {}
        self._serials = count()

    def __iter__(self) -> Iterator[tuple[float, PageAccount]]:
        return ((level, account) for level, _, account in reversed(self._sorted))

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def set(self, account: PageAccount, level: float | None) -> None:
        """`None` takes the account out."""
        if (old := self._entries.get(account)) is not None:
            if old[0] == level:
                return
            del self._sorted[bisect_left(self._sorted, old)]
            del self._entries[account]
        if level is not None:
            entry = self._entries[account] = (level, next(self._serials), account)
            insort(self._sorted, entry)


class Shares:
    """Chooses the leaf to evict under one policy, and counts what a tenant may take from others.

    An idle page is *unprotected* if any tenant may take it, whatever its owner's level. Every other
    cached page is safe from tenants of a higher level. All answers need `Accounts.refresh` first.
    """

    def __init__(self, accounts: Accounts, clock: Clock, policy: EvictionPolicy) -> None:
        self._accounts = accounts
        self._clock = clock
        self._policy = policy
        self._users = Levels()  # those with spare pages or running requests, by all their pages
        self.pinners = Levels()  # those whose pins may yield, by their pinned pages
        self._unprotected: dict[PageAccount, int] = {}
        self._all_unprotected_pages = 0
        self._oldest_unprotected = AgeRace[PageAccount]()

    def on_account(self, account: PageAccount) -> None:
        """Its pages or its share have changed."""
        weight, spare_pages = account.share.weight, account.spare_pages
        self._users.set(account, account.level if spare_pages or account.handles else None)
        self.pinners.set(account, account.pinned_pages / weight if account.lends_pins else None)

        idle_pages = account.stale_pages if self._policy.protects_recent else account.idle_pages
        pages = min(idle_pages, spare_pages)
        self._all_unprotected_pages += pages - self._unprotected.pop(account, 0)
        if pages:
            self._unprotected[account] = pages
            self._oldest_unprotected.enter(account, next(iter(account.idle)).rested_tick, weight)
        else:
            self._oldest_unprotected.withdraw(account)

    def unprotected_pages(self, account: PageAccount) -> int:
        return self._unprotected.get(account, 0)

    def takeable_pages(
        self, taker: PageAccount, level: float, most_pages: int, *, running: bool = False
    ) -> int:
        """The other tenants' cached pages that are unprotected, or above `level`.

        With `running`, the pages of their running requests above that level count too. Counting
        stops once it has reached `most_pages`, so its cost does not grow with the tenants.
        """
        pages = self._all_unprotected_pages - self.unprotected_pages(taker)
        for other_level, other in self._users:
            if pages >= most_pages or other_level <= level:
                break
            if other is taker:
                continue
            loose_pages = other.spare_pages
            if running:
                loose_pages = other.used_pages - max(other.pinned_pages, other.floor_pages)
            excess_pages = min(other.used_pages - other.pages_at(level), loose_pages)
            pages += max(excess_pages - self.unprotected_pages(other), 0)
        return pages

    def victim(self, evictor: PageAccount | None, pages: int) -> tuple[Node, int] | None:
        """The next leaf to trim, and how many of the `pages` that are needed it may lose.

        None if no account has a spare page.
        """
        richest = next((account for _, account in self._users if account.spare_pages), None)
        if richest is None:
            return None
        level = 0.0 if evictor is None else evictor.level
        if evictor is not None and evictor.spare_pages and level >= richest.level:
            richest = evictor

        leaf = self._policy.victim()
        if not self._policy.keeps_shares:
            return leaf or self.own_victim(richest), pages
        is_over_share = richest is evictor or richest.level > level
        if leaf is not None and self._is_unprotected(leaf):
            if not (is_over_share and self._has_older_lease(richest, leaf)):
                return leaf, pages
        elif not is_over_share and (owner := self._oldest_unprotected.oldest(self._clock.ticks)):
            return next(iter(owner.idle)), pages

        if leaf is None or self._owner(leaf) is not richest:
            leaf = self.own_victim(richest)
        if richest.level > level:
            pages = min(pages, max(richest.used_pages - richest.pages_at(level), 1))
        return leaf, pages

    def own_victim(self, account: PageAccount) -> Node:
        """The leaf that a tenant gives up first. Its leases yield only when it has no idle page."""
        return self._policy.own_victim(account) if account.idle else next(iter(account.leased))

    def _is_unprotected(self, idle_leaf: Node) -> bool:
        return idle_leaf.is_stale or not self._policy.protects_recent

    def _has_older_lease(self, account: PageAccount, leaf: Node) -> bool:
        """Over its tenant's share, a leased page competes by age and weight like any other."""
        if not account.leased:
            return False
        now = self._clock.ticks
        lease_age = now - next(iter(account.leased)).rested_tick
        leaf_age = now - leaf.rested_tick
        return lease_age / account.share.weight > leaf_age / self._owner(leaf).share.weight

    def _owner(self, node: Node) -> PageAccount:
        return self._accounts.by_tenant[node.namespace.tenant_id]
