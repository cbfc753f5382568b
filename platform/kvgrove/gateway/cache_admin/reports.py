"""The cache as an admin sees it, and as one tenant does. Tokens are counted in whole pages."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from msgspec import Struct, structs

from kvgrove.gateway.cache_admin.bounds import CacheBounds
from kvgrove.gateway.cache_admin.manager import CacheManager, SettingSource, Sourced
from kvgrove.gateway.insight.metrics import PUBLISHED
from kvgrove.gateway.insight.miss_report import MissCause, MissReport, Repeats
from kvgrove.protocol import Stats, TierReport
from kvgrove_radix.report import TenantReport
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.cache.values import CACHE_FIELDS
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.directory.directory import CacheValues, TenantDirectory
from kvgrove_tenants.directory.own_values import Values

DELETED = "/deleted"  # no tenant's name has a slash

_DEFAULTS = {field: getattr(TenantConfig(), field) for field in CACHE_FIELDS}
_UNMET = TenantReport()


class _Occupancy(Struct, kw_only=True):
    cached_tokens: int
    held_tokens: int
    pinned_tokens: int
    snapshots: int
    snapshot_tokens: int
    evicted_tokens: int
    purged_tokens: int


class PublishedCache(_Occupancy, kw_only=True):
    """The operator's prefixes, which every tenant hits."""

    evicted_by: dict[str, int]


class TenantCache(_Occupancy, kw_only=True):
    leased_tokens: int
    reserved_tokens: int
    limit_tokens: int | None
    sessions: int
    prompt_tokens: int
    hit_tokens: int
    hit_rate: float
    expired_tokens: int
    host_tokens: int
    disk_tokens: int
    restored_tokens: int

    weight: float
    cache_reserved_tokens: int
    cache_max_tokens: int | None
    cache_max_pinned_tokens: int | None
    cache_max_idle_seconds: float | None
    session_ttl_seconds: float
    max_sessions: int
    max_lease_seconds: float
    cache_max_tier_tokens: int | None
    persist_cache: bool


class NamedTenantCache(TenantCache, kw_only=True):
    evicted_by: dict[str, int]
    sources: dict[str, Literal["tenant", "plan", "default"]]


class OwnCache(TenantCache, kw_only=True):
    """A tenant's view of its cache, with nothing about others or the pool that they share."""

    policy: str
    context_tokens: int
    misses: list[MissCause]
    repeats: Repeats
    prefill_amplification: float | None


class CacheReport(Struct, kw_only=True):
    version: int
    policy: str
    max_pinned_fraction: float
    session_branches: int
    sources: dict[str, SettingSource]
    capacity_tokens: int
    free_tokens: int
    cached_tokens: int
    held_tokens: int
    reserved_tokens: int
    running_sequences: int
    waiting_sequences: int
    steps: int
    forward_tokens: int
    preemptions: int
    target_itl_ms: float | None = None
    tiers: dict[str, TierReport]
    published: PublishedCache
    tenants: dict[str, NamedTenantCache]


async def cache_report(
    cache: CacheManager, directory: TenantDirectory, only_name: str = ""
) -> CacheReport:
    """The values are read as the question is sent, so the worker answers under the same ones."""
    values = directory.cache_version, cache.settings(), directory.all_cache_values()
    fleet = cache.fleet
    owners = {each.tenant_id for each in fleet.replicas if fleet.is_dedicated(each.tenant_id)}
    bounds = {
        each: CacheBounds(fleet.info, cache.page_tokens, fleet.rules_of(each))
        for each in ("", *owners)
    }
    report = await asyncio.to_thread(_report, await cache.stats(), bounds, *values, only_name)
    return structs.replace(report, target_itl_ms=fleet.info.target_itl_ms)


def _report(
    stats: Stats,
    bounds: Mapping[str, CacheBounds],  # by dedicated tenant, and the shared replicas'
    version: int,
    settings: Sourced,
    tenants: Mapping[str, CacheValues],
    only_name: str,
) -> CacheReport:
    def evictors(report: TenantReport) -> dict[str, int]:
        tokens: Counter[str] = Counter()
        for tenant_id, lost_tokens in report.evicted_by.items():
            other = PUBLISHED if tenant_id == OPERATOR.tenant_id else DELETED
            tokens[tenants[tenant_id].name if tenant_id in tenants else other] += lost_tokens
        return dict(tokens.most_common())

    named = {}
    for tenant_id, values in sorted(tenants.items(), key=lambda item: item[1].name):
        if only_name in ("", values.name):
            # Its share is the same on each of its replicas, whether or not that has met it.
            empty = (bounds.get(tenant_id) or bounds[""]).empty_report(tenant_id)
            report = stats.tenants.get(tenant_id, empty)
            if report is not empty:
                share = empty.reserved_tokens, empty.limit_tokens
                report = replace(report, reserved_tokens=share[0], limit_tokens=share[1])
            named[values.name] = NamedTenantCache(
                **_tenant_fields(report, values.in_effect),
                evicted_by=evictors(report),
                sources={field: _source(field, values) for field in CACHE_FIELDS},
            )
    operator = stats.tenants.get(OPERATOR.tenant_id, _UNMET)
    occupancy = {field: getattr(operator, field) for field in _Occupancy.__struct_fields__}
    pool = {k: v for k, v in structs.asdict(stats).items() if k in CacheReport.__struct_fields__}
    pool |= {**settings.values, "tenants": named}
    return CacheReport(
        **pool,
        version=version,
        sources=settings.sources,
        reserved_tokens=sum(
            each.in_effect.get("cache_reserved_tokens", 0)
            for key, each in tenants.items()
            if key not in bounds
        ),
        published=PublishedCache(**occupancy, evicted_by=evictors(operator)),
    )


def own_cache(
    stats: Stats, tenant_id: str, config: TenantConfig, context_tokens: int, explained: MissReport
) -> OwnCache:
    values = {field: getattr(config, field) for field in CACHE_FIELDS}
    fields = _tenant_fields(stats.tenants[tenant_id], values)
    return OwnCache(
        **fields,
        policy=stats.policy,
        context_tokens=context_tokens,
        misses=explained.misses,
        repeats=explained.repeats,
        prefill_amplification=explained.prefill_amplification,
    )


_COUNTS = [field for field in TenantCache.__struct_fields__ if hasattr(_UNMET, field)]


def _tenant_fields(report: TenantReport, values: Values) -> Values:
    counts = {field: getattr(report, field) for field in _COUNTS}
    hit_rate = report.hit_tokens / report.prompt_tokens if report.prompt_tokens else 0.0
    return {**counts, "hit_rate": hit_rate, **_DEFAULTS, **values}


def _source(field: str, values: CacheValues) -> Literal["tenant", "plan", "default"]:
    if field in values.own:
        return "tenant"
    return "plan" if field in values.plan else "default"
