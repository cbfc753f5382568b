"""Every key and its holder in memory, kept current by following the audit log."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.cache import purges as cache_purges
from kvgrove_tenants.cache.purges import CachePurgeRow, Purges
from kvgrove_tenants.cache.values import cache_values, settings_of
from kvgrove_tenants.cache.versions import last_version
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.audit import EVERYTHING
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import AdminKeyRow, AuditRow, PlanRow, TenantKeyRow, TenantRow
from kvgrove_tenants.directory.admin_keys import scopes_of
from kvgrove_tenants.directory.callers import Admin, Caller
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.directory.own_values import Values, config_of, loaded, quota_of, read_values
from kvgrove_tenants.directory.tenant_keys import decode_scopes

# Further behind than this, reading everything is the cheaper way to catch up.
_MAX_ENTRIES = 1000

RevocationKind = Literal["key", "admin_key", "tenant"]
# It gets the tenants whose cache values or isolation may have changed, and the new ones.
CacheSubscriber = Callable[[Collection[str], Collection[str]], object]


class Revocation(NamedTuple):
    """Access that is taken away: a tenant's key or an admin key is revoked, a tenant suspended."""

    kind: RevocationKind
    id: str


@dataclass(eq=False)
class _Plan:
    """Shared by its tenants, so that editing it costs the same for any number of them."""

    name: str | None  # None stands for no plan
    own_json: str
    cache_values: Values


@dataclass(slots=True)
class _Tenant:
    id: str
    name: str
    own_json: str
    wrapped_data_key: bytes
    plan: _Plan
    cache_values: Values
    purges: Purges
    digests: list[str] = field(default_factory=list)
    key_rows: list[Any] = field(default_factory=list)


class CacheValues(NamedTuple):
    """The cache fields that are set for one tenant. The dictionaries never change."""

    name: str
    plan: Values
    own: Values

    @property
    def in_effect(self) -> Values:
        return self.plan | self.own


@dataclass(slots=True)
class TenantSecret:
    tenant: _Tenant
    key_id: str
    quota_json: str
    scopes_json: str | None
    expires_at: int | None
    # Built on first use, and again once the plan's values are not the ones it was built from.
    caller: Caller | None = None
    plan_json: str = ""


@dataclass(frozen=True, slots=True)
class _Rows:
    """What the database holds for `ids`, or for everything if that is None."""

    ids: set[str] | None
    tenants: Sequence[Any]
    keys: Sequence[Any]
    plans: Sequence[Any]
    admins: Sequence[Any]
    cache_version: tuple[int, str]
    generation_of_all: str


class TenantDirectory:
    def __init__(self, database: Database, vault: Vault) -> None:
        self.log_position = 0  # how far it has read the audit log; compares between servers
        self.generation_of_all = ""  # changes with each purge of all tenants
        self.cache_version = 0
        self.cache_settings: Values = {}  # those that were set over REST
        self._database = database
        self._vault = vault
        self._turn = asyncio.Lock()
        self._loaded = False
        self._last_entry: tuple[int, str] | None = None  # its id and nonce
        self._tenants: dict[str, _Tenant] = {}
        self._plans: WeakValueDictionary[str | None, _Plan] = WeakValueDictionary()
        self._admin_digests: dict[str, str] = {}
        self._holders: dict[str, TenantSecret | Admin] = {}
        self._enforced: Counter[Revocation] = Counter()  # ahead of the database
        self._cache_subscribers: list[CacheSubscriber] = []
        self._deletion_subscribers: list[Callable[[str], object]] = []

    def subscribe_to_cache_changes(self, subscriber: CacheSubscriber) -> None:
        self._cache_subscribers.append(subscriber)

    def subscribe_to_deletions(self, subscriber: Callable[[str], object]) -> None:
        """`subscriber` gets the id of each tenant that is deleted."""
        self._deletion_subscribers.append(subscriber)

    def holder(self, key_digest: str) -> TenantSecret | Admin | None:
        if self._enforced and self.is_revoked(key_digest):
            return None
        return self._holders.get(key_digest)

    def enforce(self, revocation: Revocation) -> None:
        """Act as if the database held the revocation, until `lift` has been called as often."""
        self._enforced[revocation] += 1
        self._rebuild_callers(revocation)

    def lift(self, revocation: Revocation) -> None:
        self._enforced -= Counter([revocation])
        self._rebuild_callers(revocation)

    def _rebuild_callers(self, revocation: Revocation) -> None:
        if (tenant := self._tenants.get(revocation.id)) is None:
            return
        for digest in tenant.digests:
            if isinstance(secret := self._holders.get(digest), TenantSecret):
                secret.caller = None
        for on_change in self._cache_subscribers:
            on_change({tenant.id}, ())

    def is_revoked(self, key_digest: str) -> bool:
        """Whether the key is known, and a revocation is enforced against it."""
        holder = self._holders.get(key_digest)
        if isinstance(holder, TenantSecret):
            return Revocation("key", holder.key_id) in self._enforced
        return any(self._admin_digests.get(each.id) == key_digest for each in self._enforced)

    def _config(self, tenant: _Tenant) -> TenantConfig:
        layers = [tenant.plan.own_json, tenant.own_json]
        if Revocation("tenant", tenant.id) in self._enforced:
            layers.append('{"suspended": true}')
        return config_of(*layers)

    def caller(self, secret: TenantSecret) -> Caller:
        tenant = secret.tenant
        if secret.caller is None or secret.plan_json is not tenant.plan.own_json:
            secret.caller = self._caller(
                tenant, secret.key_id, secret.quota_json, secret.scopes_json
            )
            secret.plan_json = tenant.plan.own_json
        return secret.caller

    def keyless_caller(self, tenant_id: str) -> Caller | None:
        """For work that the server does in a tenant's name."""
        tenant = self._tenants.get(tenant_id)
        return None if tenant is None else self._caller(tenant, "", "{}", None)

    def _caller(
        self, tenant: _Tenant, key_id: str, quota_json: str, scopes_json: str | None
    ) -> Caller:
        derive = partial(self._vault.derive, tenant.id, tenant.wrapped_data_key)
        return Caller(
            tenant_id=tenant.id,
            tenant_name=tenant.name,
            config=self._config(tenant),
            key_id=key_id,
            key_quota=quota_of(loaded(quota_json)),
            end_user_hash_key=derive("end user"),
            prompt_hash_key=derive("prompt hashes"),
            storage_key=derive("storage"),
            scopes=frozenset(decode_scopes(scopes_json)),
        )

    def has_tenant(self, tenant_id: str) -> bool:
        return tenant_id in self._tenants

    def tenant_names(self) -> dict[str, str]:
        """By id."""
        return {tenant.id: tenant.name for tenant in self._tenants.values()}

    def tenants_on_plan(self, plan_name: str) -> dict[str, str]:
        """Their names, by id."""
        return {
            each.id: each.name for each in self._tenants.values() if each.plan.name == plan_name
        }

    def tenant_id(self, name: str) -> str | None:
        return next((tenant.id for tenant in self._tenants.values() if tenant.name == name), None)

    def key_rows(self, tenant_name: str) -> Sequence[Any] | None:
        """The tenant's rows of `tenant_keys` as they were last read, or None for no tenant."""
        tenant_id = self.tenant_id(tenant_name)
        return None if tenant_id is None else self._tenants[tenant_id].key_rows

    def admins(self) -> dict[str, Admin]:
        """The stored admin keys as they were last read, by id."""
        holders = {each: self._holders[digest] for each, digest in self._admin_digests.items()}
        return {each: holder for each, holder in holders.items() if isinstance(holder, Admin)}

    def tenant_config(self, tenant_id: str) -> TenantConfig | None:
        tenant = self._tenants.get(tenant_id)
        return None if tenant is None else self._config(tenant)

    def is_dedicated(self, tenant_id: str) -> bool:
        if (tenant := self._tenants.get(tenant_id)) is None:
            return False
        return (_isolation(tenant.own_json) or _isolation(tenant.plan.own_json)) == "dedicated"

    def cache_values(self, tenant_id: str) -> CacheValues | None:
        tenant = self._tenants.get(tenant_id)
        return None if tenant is None else _cache_values_of(tenant)

    def purges(self, tenant_id: str) -> Purges:
        """Of a known tenant."""
        return self._tenants[tenant_id].purges

    def cache_key(self, tenant_id: str) -> bytes:
        """The key of a known tenant's cache on disk and closed sessions. May raise StoreError."""
        tenant = self._tenants[tenant_id]
        return self._vault.derive(tenant.id, tenant.wrapped_data_key, "cache")

    def all_cache_values(self) -> dict[str, CacheValues]:
        """By tenant id."""
        return {tenant.id: _cache_values_of(tenant) for tenant in self._tenants.values()}

    async def catch_up(self) -> None:
        """Take in all that was committed before the call. One query, if that is nothing new."""
        async with self._turn:
            async with self._database.reading() as session:
                # The log is read first. Rows that are newer than it are read again next time.
                last_entry, ids = await self._changes(session)
                rows = None if ids == set() else await _read(session, ids)
            self.log_position = last_entry[0] if last_entry else 0
            if rows is not None:
                self._apply(rows)
            self._last_entry, self._loaded = last_entry, True

    async def _changes(
        self, session: AsyncSession
    ) -> tuple[tuple[int, str] | None, set[str] | None]:
        """The log's last entry, and the ids changed since the last call; None if unknown."""
        seen = self._last_entry
        query = (
            select(AuditRow.id, AuditRow.nonce, AuditRow.subject_id)
            .where(AuditRow.id >= (seen[0] if seen else 0))
            .order_by(AuditRow.id.desc())
            .limit(_MAX_ENTRIES)
        )
        entries = (await session.execute(query)).all()
        marks = [(entry.id, entry.nonce) for entry in entries]
        if not entries:
            return None, set() if self._loaded and seen is None else None
        if marks[-1] != seen:  # a first load, a long absence or a database restored from backup
            return marks[0], None
        ids = {entry.subject_id for entry in entries[:-1] if entry.subject_id}
        return marks[0], None if EVERYTHING in ids else ids

    def _apply(self, rows: _Rows) -> None:
        """Does not yield, so a request sees all of a change or none of it."""
        ids = {*self._tenants, *self._admin_digests} if rows.ids is None else rows.ids
        dropped = [self._tenants.pop(each) for each in ids if each in self._tenants]
        digests = [self._admin_digests.pop(each) for each in ids if each in self._admin_digests]
        for digest in [*digests, *(digest for tenant in dropped for digest in tenant.digests)]:
            self._holders.pop(digest, None)

        kept_keys = self._keys_to_keep(dropped, rows.tenants)
        for row in rows.tenants:
            tenant_id, name, own_json, stored_key, plan_id, plan_name, plan_json, *purges = row
            wrapped = kept_keys.get(tenant_id, stored_key)
            if (plan := self._plans.get(plan_id)) is None:
                plan_json = plan_json or "{}"
                plan = self._plans[plan_id] = _Plan(plan_name, plan_json, cache_values(plan_json))
            self._tenants[tenant_id] = _Tenant(
                tenant_id, name, own_json, wrapped, plan, cache_values(own_json), Purges(*purges)
            )
        on_edited_plans = self._edit_plans(rows.plans)
        for key in rows.keys:
            self._add_key(key)
        for admin_id, name, digest, scopes_json in rows.admins:
            self._admin_digests[admin_id] = digest
            self._holders[digest] = Admin(name, frozenset(scopes_of(scopes_json)))

        self.generation_of_all = rows.generation_of_all
        self.cache_version, settings_json = rows.cache_version
        self.cache_settings = settings_of(settings_json)

        old_ids, read_ids = {each.id for each in dropped}, {each[0] for each in rows.tenants}
        for on_change in self._cache_subscribers:
            on_change(old_ids | read_ids | on_edited_plans, read_ids - old_ids)
        for tenant in dropped:
            if tenant.id not in self._tenants:
                for on_deleted in self._deletion_subscribers:
                    on_deleted(tenant.id)

    def _keys_to_keep(self, old: Sequence[_Tenant], rows: Sequence[Any]) -> dict[str, bytes]:
        """A server that lacks a new master key goes on with the data keys that it had."""
        had = {tenant.id: tenant.wrapped_data_key for tenant in old}
        kept = {
            tenant_id: had[tenant_id]
            for tenant_id, _, _, wrapped, *_ in rows
            if had.get(tenant_id, wrapped) != wrapped and not self._vault.opens(tenant_id, wrapped)
        }
        if kept:
            logging.getLogger(__name__).error(
                "The master key was rotated, and this server lacks the new one. Until it is in the "
                "key file, or the server restarts with it, only tenants from before are served."
            )
        return kept

    def _edit_plans(self, rows: Sequence[Any]) -> set[str]:
        """Returns the tenants on the plans whose cache values or isolation have changed."""
        edited = set()
        for plan_id, own_json in rows:
            if (plan := self._plans.get(plan_id)) is not None:
                if _isolation(plan.own_json) != _isolation(own_json):
                    edited.add(plan)
                plan.own_json = own_json
                if plan.cache_values != (values := cache_values(own_json)):
                    plan.cache_values = values
                    edited.add(plan)
        if not edited:
            return set()
        return {tenant.id for tenant in self._tenants.values() if tenant.plan in edited}

    def _add_key(self, key: Any) -> None:
        if (tenant := self._tenants.get(key.tenant_id)) is None:
            return
        tenant.key_rows.append(key)
        ends = {old: min(at, key.expires_at or at) for old, at in loaded(key.retired_json).items()}
        for digest, expires_at in {**ends, key.digest: key.expires_at}.items():
            tenant.digests.append(digest)
            self._holders[digest] = TenantSecret(
                tenant, key.id, key.quota_json, key.scopes_json, expires_at
            )


def _isolation(own_json: str) -> str | None:
    if "isolation" not in own_json:  # as for nearly all, which spares them the parsing
        return None
    return read_values(own_json, ["isolation"]).get("isolation")


def _cache_values_of(tenant: _Tenant) -> CacheValues:
    return CacheValues(tenant.name, tenant.plan.cache_values, tenant.cache_values)


async def _read(session: AsyncSession, ids: set[str] | None) -> _Rows:
    async def rows(query: Any, column: Any) -> Sequence[Any]:
        return (await session.execute(query if ids is None else query.where(column.in_(ids)))).all()

    tenant, plan, admin = TenantRow, PlanRow, AdminKeyRow
    tenants = select(tenant.id, tenant.name, tenant.own_json, tenant.wrapped_data_key)
    tenants = tenants.add_columns(plan.id, plan.name, plan.own_json, *cache_purges.COLUMNS)
    return _Rows(
        ids,
        await rows(tenants.select_from(tenant).outerjoin(plan).outerjoin(CachePurgeRow), tenant.id),
        await rows(select(TenantKeyRow.__table__), TenantKeyRow.tenant_id),
        await rows(select(plan.id, plan.own_json), plan.id),
        await rows(select(admin.id, admin.name, admin.digest, admin.scopes_json), admin.id),
        await last_version(session),
        await cache_purges.generation_of_all(session),
    )
