"""What each tenant has of the pool, what it may have, and whether a request for more fits."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import add, sub
from typing import NamedTuple

from kvgrove_radix.rules import NO_PIN_LIMIT, Rules, Share
from kvgrove_radix.tree.node import OPERATOR, Node, Worth
from kvgrove_radix.tree.removals import Cause

UNLIMITED = sys.maxsize
_NAMED_EVICTORS = 32
# Tenants' pins leave the rest of the pin budget to the operator's published prefixes.
_TENANTS_PIN_FRACTION = 3 / 4
# Of the tenants' part, what one may pin if it has no limit of its own.
_DEFAULT_PIN_FRACTION = 1 / 2
# Running requests may hold this much of the pool whatever is cached, so the device stays busy.
_RUNNING_FRACTION = 1 / 4


class Shortage(Enum):
    """Why a request gets no pages, by whose running requests stand in the way."""

    OWN = auto()  # the tenant's: it is at its cap, or fills its partition
    REMAINDER = auto()  # those of the tenants that share what no partition takes
    OWED = auto()  # borrowers', which must yield: the tenant is inside its reserve
    POOL = auto()  # any that are outside a reserve
    SHARE = auto()  # the tenant's: more would evict what others have cached within their shares


class _Totals(NamedTuple):
    """An account's part in the totals."""

    spare_pages: int = 0
    kept_pages: int = 0  # no other tenant could get them, even if nothing ran
    remainder_pages: int = 0
    remainder_fixed_pages: int = 0
    remainder_pinned_pages: int = 0
    borrowers: int = 0
    borrowed_held_pages: int = 0  # held by running requests, beyond a reserve


@dataclass(slots=True, eq=False)
class PageAccount:
    """One tenant's pages and limits. Every page, running or cached, is charged to an account."""

    tenant_id: str
    share: Share = field(default_factory=Share)
    floor_pages: int = 0  # no other tenant takes it below this
    limit_pages: int = UNLIMITED
    in_remainder: bool = False

    used_pages: int = 0
    wanted_pages: int = 0  # while room is being made for them
    idle_pages: int = 0
    stale_pages: int = 0  # the idle pages that were not used recently
    leased_pages: int = 0
    resting_pinned_pages: int = 0
    pinned_pages: int = 0  # held or not
    # Oldest first. Descendants come to rest before their ancestors, so the first idle node is a
    # leaf, and so is the first leased one when none is idle.
    idle: OrderedDict[Node, None] = field(default_factory=OrderedDict)
    leased: OrderedDict[Node, None] = field(default_factory=OrderedDict)
    snapshots: int = 0
    snapshot_pages: int = 0
    # By worth, below `MAJOR`: the idle leaves that go before its others, oldest first. Pages that
    # lead to no snapshot count as optional.
    expendable: tuple[OrderedDict[Node, None], ...] = field(
        default_factory=lambda: tuple(OrderedDict() for _ in range(Worth.MAJOR))
    )
    open_requests: int = 0
    handles: int = 0
    purges: int = 0
    forgotten: bool = False  # dropped when its last request ends

    prompt_tokens: int = 0
    hit_tokens: int = 0
    removed_pages: Counter[Cause] = field(default_factory=Counter)
    evictors: Counter[str] = field(default_factory=Counter)  # pages lost, by tenant id
    in_totals: _Totals = field(default_factory=_Totals)

    @property
    def evictable_pages(self) -> int:
        return self.idle_pages + self.leased_pages

    @property
    def cached_pages(self) -> int:
        """All that no request holds."""
        return self.evictable_pages + self.resting_pinned_pages

    @property
    def fixed_pages(self) -> int:
        """Held or pinned."""
        return self.used_pages - self.idle_pages - self.leased_pages

    @property
    def spare_pages(self) -> int:
        """How many it can lose without falling below its reserve."""
        borrowed_pages = self.used_pages + self.wanted_pages - self.floor_pages
        if borrowed_pages <= 0:
            return 0
        evictable_pages = self.idle_pages + self.leased_pages
        return evictable_pages if evictable_pages < borrowed_pages else borrowed_pages

    @property
    def is_borrowing(self) -> bool:
        """Whether its running requests hold pages beyond its reserve."""
        return self.handles > 0 and self.fixed_pages > self.floor_pages

    @property
    def level(self) -> float:
        """Its pages for each unit of weight. The higher it is, the further over its share."""
        return (self.used_pages + self.wanted_pages) / self.share.weight

    def pages_at(self, level: float) -> int:
        return int(level * self.share.weight)

    @property
    def lends_pins(self) -> bool:
        """Whether it has pins that may yield: no reserve and no limit of its own covers them."""
        is_tenant = self.tenant_id != OPERATOR.tenant_id
        has_own_limit = self.share.max_pinned_tokens not in (None, NO_PIN_LIMIT)
        return is_tenant and not has_own_limit and self.pinned_pages > self.floor_pages

    def count_eviction(self, evictor_id: str, pages: int) -> None:
        if evictor_id not in self.evictors and len(self.evictors) >= _NAMED_EVICTORS:
            del self.evictors[min(self.evictors, key=self.evictors.__getitem__)]
        self.evictors[evictor_id] += pages


class Accounts:
    """All tenants' accounts. Add each that changes to `changed`; totals hold after `refresh`."""

    def __init__(
        self,
        capacity_pages: int,
        page_tokens: int,
        on_change: Callable[[PageAccount], None] = lambda account: None,
    ) -> None:
        """`refresh` calls `on_change` with each account that has changed."""
        self.capacity_pages = capacity_pages
        self.page_tokens = page_tokens
        self.by_tenant: dict[str, PageAccount] = {}
        self.changed: dict[PageAccount, None] = {}
        self._on_change = on_change
        self.handles = 0
        self.totals = _Totals()
        self.remainder_limit_pages = UNLIMITED
        self.rules = Rules()
        self._floors: dict[str, int] = {}
        self._unreserved_pages = capacity_pages
        self.pinners: dict[PageAccount, None] = {}  # the tenants with pinned pages
        self._lends = True
        # A snapshot goes whole, so an eviction may take this many pages more than it was allowed.
        # Each reserve gets a margin of as many.
        self.overshoot_pages = 0
        self.operator = self[OPERATOR.tenant_id]

    def __getitem__(self, tenant_id: str) -> PageAccount:
        if (account := self.by_tenant.get(tenant_id)) is None:
            account = self.by_tenant[tenant_id] = PageAccount(tenant_id)
            self._set_bounds(account)
        return account

    def configure(self, rules: Rules, *, keeps_reserves: bool, lends: bool) -> None:
        self.rules, self._lends = rules, lends
        self._floors = self._fitted_reserves() if keeps_reserves else {}
        self._unreserved_pages = self.capacity_pages - sum(self._floors.values())
        self.remainder_limit_pages = UNLIMITED if lends else self._unreserved_pages
        for account in self.by_tenant.values():
            self._set_bounds(account)

    def floor_pages(self, tenant_id: str) -> int:
        return self._floors.get(tenant_id, 0)

    def count_pinned(self, account: PageAccount, pages: int) -> None:
        account.pinned_pages += pages
        self.changed[account] = None
        if account.pinned_pages and account is not self.operator:
            self.pinners[account] = None
        else:
            self.pinners.pop(account, None)

    def refresh(self) -> None:
        for account in self.changed:
            before, fixed_pages = account.in_totals, account.fixed_pages
            in_remainder = account.in_remainder
            account.in_totals = after = _Totals(
                account.spare_pages,
                max(min(account.used_pages, account.floor_pages), account.pinned_pages),
                account.used_pages if in_remainder else 0,
                fixed_pages if in_remainder else 0,
                account.pinned_pages if in_remainder else 0,
                account.is_borrowing,
                max(fixed_pages - account.resting_pinned_pages - account.floor_pages, 0),
            )
            if after != before:
                self.totals = _Totals(*map(add, self.totals, map(sub, after, before)))
            self._on_change(account)
        self.changed.clear()

    def limit_pages(self, account: PageAccount, granted_pages: int = 0) -> int:
        """The most that it may have. A request was granted its limit when it arrived."""
        if account is self.operator:
            return account.used_pages + self._unpledged_pages(account)
        return max(account.limit_pages, granted_pages)

    def running_allowance_pages(self) -> int:
        """How many more pages running requests may hold before cached pages can keep them out."""
        pool_pages = min(self.capacity_pages, self.remainder_limit_pages)
        return int(pool_pages * _RUNNING_FRACTION) - self.totals.borrowed_held_pages

    def shortage(
        self,
        account: PageAccount,
        granted_pages: int,
        new_pages: int,
        free_pages: int,
        *,
        own_path_pages: int = 0,
        published_path_pages: int = 0,
        leaves_room: bool = False,
    ) -> Shortage | None:
        """What keeps it from `new_pages`, once the evictable pages on its path are held too.

        With `leaves_room`, each running request must still have a page to grow into.
        """
        self.refresh()
        totals = self.totals
        evictable_pages = account.evictable_pages - own_path_pages
        fixed_pages = account.used_pages - evictable_pages + new_pages
        own_room = account.handles if leaves_room else 0
        if fixed_pages + own_room > self.limit_pages(account, granted_pages):
            return Shortage.OWN
        if account.in_remainder:
            more_pages = own_path_pages + published_path_pages + new_pages + own_room
            if totals.remainder_fixed_pages + more_pages > self._remainder_limit(granted_pages):
                return Shortage.REMAINDER

        others_pages = free_pages + totals.spare_pages - account.spare_pages - published_path_pages
        if fixed_pages > account.floor_pages:
            all_room = self.handles if leaves_room else 0
            fits = new_pages + all_room <= others_pages + evictable_pages
            return None if fits else Shortage.POOL
        # What it lacks of its reserve comes from borrowers before any of its own pages go.
        if min(new_pages, account.floor_pages - account.used_pages) <= others_pages:
            return None
        if totals.borrowers:
            return Shortage.OWED
        return None if new_pages <= others_pages + evictable_pages else Shortage.POOL

    def ceiling_pages(self, account: PageAccount, granted_pages: int, taken_pages: int) -> int:
        """The most unpinned pages that one request could have charged to it if nothing else ran.

        `taken_pages` are the operator's unpinned pages that the request would hold as well, less
        the pinned pages that would yield to it.
        """
        self.refresh()
        totals = self.totals
        kept_pages = totals.kept_pages - account.in_totals.kept_pages + account.pinned_pages
        ceilings = [
            self.limit_pages(account, granted_pages) - account.pinned_pages,
            self.capacity_pages - kept_pages - taken_pages,
        ]
        if account.in_remainder:
            unpinned_pages = self._remainder_limit(granted_pages) - totals.remainder_pinned_pages
            ceilings.append(unpinned_pages - taken_pages)
        return max(min(ceilings), 0)

    @property
    def tenants_pin_budget_pages(self) -> int:
        """The most that all tenants may pin together."""
        return int(self.capacity_pages * self.rules.max_pinned_fraction * _TENANTS_PIN_FRACTION)

    def pin_limit_pages(self, account: PageAccount) -> int:
        """The most that a tenant may pin, whatever others have. Its requests need room too."""
        if (own_tokens := account.share.max_pinned_tokens) is None:
            pages = int(self.tenants_pin_budget_pages * _DEFAULT_PIN_FRACTION)
        else:
            pages = own_tokens // self.page_tokens
        return min(pages, int(account.limit_pages * self.rules.max_pinned_fraction))

    def pin_room_pages(self, account: PageAccount) -> int:
        """What all pins so far leave it of the budgets that it shares. It may be negative."""
        bounds = [self._unpledged_pages(account)]
        if account is self.operator:
            bounds[0] += account.used_pages - account.pinned_pages
        else:
            pinned_pages = sum(each.pinned_pages for each in self.pinners)
            bounds.append(self.tenants_pin_budget_pages - pinned_pages)
        if account.in_remainder:
            self.refresh()
            budget_pages = int(self.remainder_limit_pages * self.rules.max_pinned_fraction)
            bounds.append(budget_pages - self.totals.remainder_pinned_pages)
        return min(bounds)

    def _unpledged_pages(self, account: PageAccount) -> int:
        """What pins and published prefixes have left of their budget, and of the unreserved pool.

        It is negative after the rules have shrunk either.
        """
        tenants = self.pinners
        pinned_pages = sum(each.pinned_pages for each in tenants)
        budget_pages = int(self.capacity_pages * self.rules.max_pinned_fraction) - pinned_pages
        outside_reserves = sum(max(each.pinned_pages - each.floor_pages, 0) for each in tenants)
        published_pages = self.operator.used_pages
        own_pages = max(account.floor_pages - account.pinned_pages, 0)
        outside_pages = self._unreserved_pages - outside_reserves - published_pages
        if own_pages:
            outside_pages = max(outside_pages, 0) + own_pages
        return min(budget_pages - published_pages, outside_pages)

    def _remainder_limit(self, granted_pages: int) -> int:
        return max(self.remainder_limit_pages, min(granted_pages, self.capacity_pages))

    def _fitted_reserves(self) -> dict[str, int]:
        """In pages. Reserves that add up to more than the pool shrink in proportion."""
        pages = {
            tenant_id: min(share.reserved_tokens // self.page_tokens, self._cap_pages(share))
            for tenant_id, share in self.rules.shares.items()
            if share.reserved_tokens >= self.page_tokens
        }
        wanted_pages = max(sum(pages.values()), self.capacity_pages, 1)
        # The margins take at most half of what the reserves leave.
        left_pages = wanted_pages - sum(pages.values())
        margin_pages = min(self.overshoot_pages, left_pages // max(2 * len(pages), 1))
        return {
            key: min(
                each * self.capacity_pages // wanted_pages + margin_pages,
                self._cap_pages(self.rules.shares[key]),
            )
            for key, each in pages.items()
        }

    def _cap_pages(self, share: Share) -> int:
        return UNLIMITED if share.max_tokens is None else share.max_tokens // self.page_tokens

    def _set_bounds(self, account: PageAccount) -> None:
        is_operator = account.tenant_id == OPERATOR.tenant_id
        account.share = Share() if is_operator else self.rules.share_of(account.tenant_id)
        account.floor_pages = self.floor_pages(account.tenant_id)
        account.in_remainder = not self._lends and account.tenant_id not in self._floors
        account.limit_pages = self._cap_pages(account.share)
        if not self._lends:
            partition = self.remainder_limit_pages if account.in_remainder else account.floor_pages
            account.limit_pages = min(account.limit_pages, partition)
        self.changed[account] = None
