"""The cache's state for people, in tokens of whole pages."""

from dataclasses import dataclass, field

from kvgrove_radix.accounting.accounts import UNLIMITED, PageAccount
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.node import Session


@dataclass(frozen=True, slots=True)
class TenantReport:
    cached_tokens: int = 0
    held_tokens: int = 0
    leased_tokens: int = 0  # a part of `cached_tokens`
    pinned_tokens: int = 0  # cached or held
    reserved_tokens: int = 0  # in force: none under a policy that keeps no reserves
    limit_tokens: int | None = None  # its cap or partition
    sessions: int = 0
    snapshots: int = 0
    snapshot_tokens: int = 0  # what their pages could hold; a part of `cached_tokens`
    host_tokens: int = 0  # in the tiers below the pool, which may hold the same pages as it does
    disk_tokens: int = 0
    # Since the worker started:
    prompt_tokens: int = 0
    hit_tokens: int = 0
    restored_tokens: int = 0  # from those tiers
    evicted_tokens: int = 0
    expired_tokens: int = 0
    purged_tokens: int = 0
    evicted_by: dict[str, int] = field(default_factory=dict)  # the largest evictors, by tenant id


@dataclass(frozen=True, slots=True)
class SessionReport:
    id: str
    age_seconds: float
    idle_seconds: float
    expires_in_seconds: float
    requests: int
    open_requests: int
    branches: int
    leased_tokens: int  # on all its branches, each page once
    own_tokens: int  # used by it alone, and so freed when it ends


def tenant_report(cache: PrefixCache, account: PageAccount) -> TenantReport:
    size = cache.page_tokens
    return TenantReport(
        cached_tokens=account.cached_pages * size,
        held_tokens=(account.used_pages - account.cached_pages) * size,
        leased_tokens=account.leased_pages * size,
        pinned_tokens=account.pinned_pages * size,
        reserved_tokens=account.floor_pages * size,
        limit_tokens=None if account.limit_pages == UNLIMITED else account.limit_pages * size,
        sessions=len(cache.leases.sessions.get(account.tenant_id, ())),
        snapshots=account.snapshots,
        snapshot_tokens=account.snapshot_pages * size,
        prompt_tokens=account.prompt_tokens,
        hit_tokens=account.hit_tokens,
        evicted_tokens=account.removed_pages["evicted"] * size,
        expired_tokens=account.removed_pages["expired"] * size,
        purged_tokens=account.removed_pages["purged"] * size,
        evicted_by={tenant_id: pages * size for tenant_id, pages in account.evictors.most_common()},
    )


def session_report(cache: PrefixCache, session: Session) -> SessionReport:
    now = cache.pool.clock.seconds
    leases = (lease for branch in session.branches for lease in (branch, *branch.parts))
    leased = {node for lease in leases for node in lease.node.path()}
    return SessionReport(
        id=session.id,
        age_seconds=now - session.created_at,
        idle_seconds=0.0 if session.open_requests else now - session.used_at,
        expires_in_seconds=cache.leases.expires_at(session) - now,
        requests=session.requests,
        open_requests=session.open_requests,
        branches=len(session.branches),
        leased_tokens=sum(len(node.pages) for node in leased) * cache.page_tokens,
        own_tokens=sum(len(node.pages) for node in session.nodes) * cache.page_tokens,
    )
