"""Tenants, plans and keys. Any method may raise an error of `kvgrove_tenants.errors`."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sqlalchemy import select

from kvgrove_tenants.cache.reserves import Reserves
from kvgrove_tenants.cache.settings import CacheSettings
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.audit import AuditLog
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import AdminKeyRow, TenantRow
from kvgrove_tenants.directory import names
from kvgrove_tenants.directory.admin_keys import (
    FIRST_START,
    SCOPES,
    AdminKeys,
    NewAdminKey,
    all_scope_names,
    insert_admin_key,
)
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.plans import Plans
from kvgrove_tenants.directory.tenant_keys import TenantKeys
from kvgrove_tenants.directory.tenants import Tenants


@dataclass(frozen=True, slots=True)
class FirstKeys:
    """Secrets that were just made. They cannot be read again."""

    admin_key: str | None = None
    tenant_key: str | None = None


class TenantStore:
    def __init__(
        self,
        database: Database,
        vault: Vault,
        clock: Callable[[], float] = time.time,
        *,
        reserves: Reserves | None = None,
    ) -> None:
        self.database = database
        self.vault = vault
        self.clock = clock
        self.log = AuditLog(database, clock)
        reserves = reserves or Reserves()
        self.plans = Plans(self.log, reserves)
        self.tenants = Tenants(self.log, vault, reserves)
        self.cache = CacheSettings(self.log, reserves)
        self.keys = TenantKeys(self.log)
        self.admin_keys = AdminKeys(self.log)

    async def tenant_id(self, name: str) -> str:
        async with self.database.reading() as session:
            return (await names.require(session, TenantRow, name)).id

    async def audit(
        self, admin: Admin, action: str, target: str, details: Mapping[str, object]
    ) -> None:
        """Log a change that was made outside the store."""
        async with self.log.change(admin) as change:
            change.note(action, target, details)

    async def ensure_admin_key(self, first_tenant: str) -> FirstKeys:
        """If no admin key has every scope, make one, and `first_tenant` if there is no tenant."""
        async with self.log.change(FIRST_START) as change:
            if await all_scope_names(change.session):
                return FirstKeys()
            taken = await names.find(change.session, AdminKeyRow, "admin")
            name = f"admin-{secrets.token_hex(4)}" if taken else "admin"
            admin_key = await insert_admin_key(change, NewAdminKey(name, list(SCOPES)))
            if await change.session.scalar(select(TenantRow.id).limit(1)):
                return FirstKeys(admin_key.api_key)
            tenant = await self.tenants.insert(change, first_tenant, {})
            return FirstKeys(admin_key.api_key, tenant.api_key)
