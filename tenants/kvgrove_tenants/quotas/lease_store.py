"""Renews and releases leases in the database.

Each function runs inside a `Database.writing()` transaction, which excludes other writers. Each
stores whole values, not differences, so it may be repeated after a commit whose answer was lost.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, bindparam, delete, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from kvgrove_tenants.db.tables import ErasureRow
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.peers.membership import GatewayRow
from kvgrove_tenants.quotas.lease import (
    ABANDONED_LEASE_SECONDS,
    Grant,
    LeaseRequest,
    QuotaLease,
    RateShare,
    grant,
    sole_budget_tokens,
)
from kvgrove_tenants.quotas.tables import EVERY_SCOPE, POOL, QuotaLeaseRow
from kvgrove_tenants.usage.scopes import Budget, month_of
from kvgrove_tenants.usage.tables import UsageMonthRow

_VALUES_A_QUERY = 1000
_decode_lease = msgspec.json.Decoder(QuotaLease).decode


class StoredLease(NamedTuple):
    scope: str
    gateway_id: str
    tenant_id: str
    lease: QuotaLease
    abandoned_at: int | None = None

    def abandoned(self, unix_now: float) -> "StoredLease":
        """The lease as it counts once its holder has gone without releasing it."""
        return self._replace(lease=self.lease.used_up(unix_now), abandoned_at=int(unix_now))


@dataclass(frozen=True, slots=True, kw_only=True)
class Renewal:
    """What a gateway asks of the database in one transaction."""

    unix_now: float
    requests: Sequence[LeaseRequest]
    # Remove all of its rows first, the one for every scope among them. `requests` has what stays.
    gives_up_sole: bool
    tries_for_sole: bool


@dataclass(slots=True)
class Renewed:
    grants: dict[str, Grant] = field(default_factory=dict)  # by scope
    totals: dict[Budget, int] = field(default_factory=dict)
    lost_sole: bool = False
    # Set if it has become the only gateway: by scope, the unowned leases that have not drained.
    inherited: dict[str, list[QuotaLease]] | None = None


async def renew_leases(
    connection: AsyncConnection, gateway_id: str, renewal: Renewal, totals: Mapping[Budget, int]
) -> Renewed:
    """Renew a gateway's leases.

    `totals` are the monthly totals that this transaction has read already.
    """
    renewed = Renewed(totals=dict(totals))
    given_up: list[StoredLease] = []
    if renewal.gives_up_sole:
        own = QuotaLeaseRow.gateway_id == gateway_id
        given_up = await _read(connection, own)
        await connection.execute(delete(QuotaLeaseRow).where(own))
    if not (renewal.requests or renewal.tries_for_sole):
        return renewed
    peers = set(await connection.scalars(select(GatewayRow.id))) - {gateway_id}
    if renewal.requests:
        await _renew_scopes(connection, gateway_id, peers, renewal, given_up, renewed)
    if renewal.tries_for_sole and not peers:
        renewed.inherited = await _become_sole(connection, gateway_id, renewal.unix_now)
    return renewed


async def release_leases(
    connection: AsyncConnection, gateway_id: str, newer: Iterable[StoredLease], unix_now: float
) -> None:
    """Free all that a gateway holds, once all of its usage is stored.

    The levels of its per-minute limits stay until they have drained. `newer` are levels from its
    journal, and replace those that were stored before them.
    """
    own = QuotaLeaseRow.gateway_id == gateway_id
    rows = await _read(connection, own)
    stored = {row.scope: row.lease for row in rows}
    for row in newer:
        lease = row.lease.with_unseen_levels(stored.get(row.scope, row.lease))
        rows.append(row._replace(lease=lease))
    rows.sort(key=lambda row: (row.lease.at, row.lease.requests.level, row.lease.tokens.level))
    latest: dict[str, StoredLease] = {}
    for row in rows:
        if row.lease.requests.limit or row.lease.tokens.limit:
            latest[row.scope] = row
    undrained = [row for row in latest.values() if not row.lease.is_drained(unix_now)]
    erased = await _erased_tenants(connection, {row.tenant_id for row in undrained})
    await connection.execute(delete(QuotaLeaseRow).where(own))
    released = [
        row._replace(lease=replace(row.lease, budget_tokens=0), abandoned_at=int(unix_now))
        for row in undrained
        if row.tenant_id not in erased
    ]
    await _store(connection, released)


async def expire_leases(connection: AsyncConnection, gateway_id: str, unix_now: float) -> None:
    """Note which leases have lost their holder, and remove those that lost it long ago."""
    row = QuotaLeaseRow
    gone = row.gateway_id.not_in(select(GatewayRow.id)) & (row.gateway_id != gateway_id)
    unmarked = await _read(connection, gone & row.abandoned_at.is_(None))
    await _store(connection, [each.abandoned(unix_now) for each in unmarked])
    expired = row.abandoned_at < int(unix_now) - ABANDONED_LEASE_SECONDS
    await connection.execute(delete(row).where(expired))


async def _renew_scopes(
    connection: AsyncConnection,
    gateway_id: str,
    peers: Collection[str],
    renewal: Renewal,
    given_up: Sequence[StoredLease],
    renewed: Renewed,
) -> None:
    now, month = int(renewal.unix_now), month_of(renewal.unix_now)
    before: list[StoredLease] = []
    for scopes in _chunks([EVERY_SCOPE, *(request.scope for request in renewal.requests)]):
        before += await _read(connection, QuotaLeaseRow.scope.in_(scopes))
    own_sole = [row for row in before if row[:2] == (EVERY_SCOPE, gateway_id)]
    renewed.lost_sole = not own_sole or own_sole[0].abandoned_at is not None

    foreign: defaultdict[str, list[StoredLease]] = defaultdict(list)
    for row in before:
        if row.gateway_id == gateway_id:
            continue
        if row.abandoned_at is None and row.gateway_id not in peers:
            foreign[row.scope].append(row.abandoned(renewal.unix_now))
        elif row.abandoned_at is None or row.abandoned_at >= now - ABANDONED_LEASE_SECONDS:
            foreign[row.scope].append(row)

    budgeted = [each for each in renewal.requests if each.quota.monthly_token_budget is not None]
    unread = [each.scope for each in budgeted if (each.scope, month) not in renewed.totals]
    renewed.totals |= await _read_totals(connection, unread, month)
    erased = await _erased_tenants(connection, {each.tenant_id for each in renewal.requests})

    after = [*own_sole, *foreign[EVERY_SCOPE]]
    stored = {row.scope: row.lease for row in (*given_up, *before) if row.gateway_id == gateway_id}
    for request in renewal.requests:
        if request.scope in stored:
            held = request.held.with_unseen_levels(stored[request.scope])
            request = dataclasses.replace(request, held=held)
        spent_tokens = renewed.totals.get((request.scope, month), 0)
        renewed.grants[request.scope], rows = _renew_scope(
            gateway_id, request, spent_tokens, foreign[request.scope], foreign[EVERY_SCOPE], peers
        )
        if request.tenant_id not in erased:
            after += rows
    await _remove(connection, {row[:2] for row in before} - {row[:2] for row in after})
    await _store(connection, set(after) - set(before))


def _renew_scope(
    gateway_id: str,
    request: LeaseRequest,
    spent_tokens: int,
    foreign: Sequence[StoredLease],
    foreign_sole: Sequence[StoredLease],
    peers: Collection[str],
) -> tuple[Grant, list[StoredLease]]:
    """Returns the grant, and all of the scope's rows as they are to be."""
    scope = request.scope
    tenant_id = request.tenant_id
    unix_now = request.held.at
    budget = request.quota.monthly_token_budget
    rows = [row for row in foreign if row.abandoned_at is None]
    abandoned = [row for row in foreign if row.abandoned_at is not None]
    others = [row.lease for row in rows]
    for sole in foreign_sole:
        if sole.abandoned_at is None:
            others.append(_whole(request.quota, unix_now))
        elif budget is not None and all(row.gateway_id != sole.gateway_id for row in foreign):
            # It gets a row, since the amount must not shrink as the total grows.
            implied = QuotaLease(at=0, budget_tokens=sole_budget_tokens(budget, spent_tokens))
            abandoned.append(sole._replace(scope=scope, tenant_id=tenant_id, lease=implied))

    unowned = [row.lease for row in abandoned]
    granted = grant(request, spent_tokens, others, unowned, len(peers) + 1)

    # The abandoned rows' levels have gone into the pool.
    for row in abandoned:
        if row.lease.budget_tokens:
            rows.append(row._replace(lease=QuotaLease(at=0, budget_tokens=row.lease.budget_tokens)))
    if not granted.pool.is_drained(unix_now):
        rows.append(StoredLease(scope, POOL, tenant_id, granted.pool, int(unix_now)))
    # What was admitted before a limit was lowered is held too, until it ends.
    lease = replace(
        granted.lease,
        budget_tokens=max(granted.lease.budget_tokens, granted.lease.used_tokens),
        concurrency=max(granted.lease.concurrency, granted.lease.running_requests),
    )
    if not lease.is_empty:
        rows.append(StoredLease(scope, gateway_id, tenant_id, lease))
    return granted, rows


def _whole(quota: Quota, unix_now: float) -> QuotaLease:
    return QuotaLease(
        at=unix_now,
        budget_tokens=quota.monthly_token_budget or 0,
        concurrency=quota.max_concurrent_requests or 0,
        requests=RateShare(share=quota.requests_per_minute or 0),
        tokens=RateShare(share=quota.tokens_per_minute or 0),
    )


async def _become_sole(
    connection: AsyncConnection, gateway_id: str, unix_now: float
) -> dict[str, list[QuotaLease]] | None:
    """Take the lease for every scope.

    None while a gateway that has gone may have spent from a budget without storing it.
    """
    await expire_leases(connection, gateway_id, unix_now)
    foreign = await _read(connection, QuotaLeaseRow.gateway_id != gateway_id)
    if any(row.scope == EVERY_SCOPE or row.lease.budget_tokens for row in foreign):
        return None
    await _store(connection, [StoredLease(EVERY_SCOPE, gateway_id, "", QuotaLease(at=unix_now))])
    inherited: dict[str, list[QuotaLease]] = {}
    for row in foreign:
        if not row.lease.is_drained(unix_now):
            inherited.setdefault(row.scope, []).append(row.lease)
    return inherited


async def _read(connection: AsyncConnection, condition: ColumnElement[bool]) -> list[StoredLease]:
    row = QuotaLeaseRow
    query = select(row.scope, row.gateway_id, row.tenant_id, row.lease_json, row.abandoned_at)
    found = await connection.execute(query.where(condition))
    return [
        StoredLease(scope, gateway_id, tenant_id, _decode_lease(text), abandoned_at)
        for scope, gateway_id, tenant_id, text, abandoned_at in found
    ]


async def _store(connection: AsyncConnection, rows: Collection[StoredLease]) -> None:
    if not rows:
        return
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    upsert = insert(QuotaLeaseRow)
    changes = {name: upsert.excluded[name] for name in ("lease_json", "abandoned_at")}
    values = [
        {
            "scope": row.scope,
            "gateway_id": row.gateway_id,
            "tenant_id": row.tenant_id,
            "lease_json": msgspec.json.encode(row.lease).decode(),
            "abandoned_at": row.abandoned_at,
        }
        for row in rows
    ]
    await connection.execute(
        upsert.on_conflict_do_update(index_elements=["scope", "gateway_id"], set_=changes), values
    )


async def _remove(connection: AsyncConnection, keys: Collection[tuple[str, str]]) -> None:
    if keys:
        one = delete(QuotaLeaseRow).filter_by(scope=bindparam("s"), gateway_id=bindparam("g"))
        await connection.execute(one, [{"s": scope, "g": gateway} for scope, gateway in keys])


async def _read_totals(
    connection: AsyncConnection, scopes: Sequence[str], month: str
) -> dict[Budget, int]:
    totals = {(scope, month): 0 for scope in scopes}
    query = select(UsageMonthRow.scope, UsageMonthRow.quota_tokens).filter_by(month=month)
    for some in _chunks(scopes):
        for scope, tokens in await connection.execute(query.where(UsageMonthRow.scope.in_(some))):
            totals[scope, month] = tokens
    return totals


async def _erased_tenants(connection: AsyncConnection, tenant_ids: Collection[str]) -> set[str]:
    erased: set[str] = set()
    for some in _chunks(list(tenant_ids)):
        query = select(ErasureRow.tenant_id).where(ErasureRow.tenant_id.in_(some))
        erased.update(await connection.scalars(query))
    return erased


def _chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(values), _VALUES_A_QUERY):
        yield values[start : start + _VALUES_A_QUERY]
