"""Whether a request may take the pages that it needs, and what others would have to give up."""

from typing import NamedTuple

from kvgrove_radix.accounting.accounts import PageAccount, Shortage
from kvgrove_radix.accounting.pool import PagePool
from kvgrove_radix.accounting.requests import CacheRequest


class Demand(NamedTuple):
    """What a request lacks, after all the cached pages that its tenant's share lets it take."""

    missing_pages: int
    level: float  # its tenant's, with the request
    fits: bool  # it could run at once, at the cost of cached pages that should be kept


class Need(NamedTuple):
    """The pages that a request would begin to hold."""

    new_pages: int
    own_path_pages: int = 0  # cached and evictable, of its tenant's
    published_path_pages: int = 0  # likewise, of the operator's


def shortage_of(
    pool: PagePool,
    request: CacheRequest,
    need: Need,
    leaves_room: bool,
    overrides_shares: bool = False,
) -> Shortage | None:
    """What keeps a request from these pages. None if it may take them."""
    account = request.account
    shortage = pool.accounts.shortage(
        account,
        request.limit_pages,
        need.new_pages,
        pool.allocator.free_pages,
        own_path_pages=need.own_path_pages,
        published_path_pages=need.published_path_pages,
        leaves_room=leaves_room,
    )
    if shortage or overrides_shares or not _exceeds_share(pool, account, need, leaves_room):
        return shortage
    return Shortage.SHARE


def _exceeds_share(pool: PagePool, account: PageAccount, need: Need, leaves_room: bool) -> bool:
    """Whether a tenant that is running already would evict pages inside others' shares."""
    if not (account.handles and pool.policy.keeps_shares):
        return False
    more_pages = need.own_path_pages + need.new_pages
    fixed_pages = account.fixed_pages + more_pages
    if fixed_pages <= account.floor_pages:
        return False
    if more_pages <= pool.accounts.running_allowance_pages():
        return False
    missing_pages = more_pages + need.published_path_pages
    if leaves_room:
        missing_pages += account.handles
    missing_pages -= pool.free_pages_for(account) + account.evictable_pages
    level = fixed_pages / account.share.weight
    return missing_pages > pool.shares.takeable_pages(account, level, missing_pages)


def demand_of(
    pool: PagePool, request: CacheRequest, need: Need, overrides_shares: bool
) -> Demand | None:
    """What other tenants' running requests would have to give up for it, if anything."""
    account = request.account
    shortage = shortage_of(pool, request, need, leaves_room=True, overrides_shares=overrides_shares)
    if shortage in (Shortage.OWN, Shortage.OWED):
        return None
    if shortage is None and not pool.policy.keeps_shares:
        return None
    # A request that cannot run gives up its tenant's cached pages before it asks for others'.
    own_pages = account.evictable_pages - need.own_path_pages
    if shortage is None:
        own_pages = min(own_pages, pool.shares.unprotected_pages(account))
    pages = account.used_pages - own_pages + need.new_pages
    if pages > account.limit_pages:
        own_pages += pages - account.limit_pages
        pages = account.limit_pages
    level = pages / account.share.weight
    missing_pages = need.new_pages + need.published_path_pages + pool.accounts.handles
    missing_pages -= pool.free_pages_for(account) + own_pages
    if shortage is None or shortage is Shortage.SHARE:
        missing_pages -= pool.shares.takeable_pages(account, level, missing_pages)
    else:
        missing_pages -= pool.accounts.totals.spare_pages - account.spare_pages
    return Demand(missing_pages, level, shortage is None) if missing_pages > 0 else None
