"""Lets a tenant's creation be repeated with the same result, first key included.

That key is not stored. It is derived from the tenant's data key, the client's idempotency key,
of which only a digest is stored, and a salt that is deleted once the time for retries is over.
"""

import hmac
import secrets

import msgspec
from sqlalchemy import delete

from kvgrove_tenants.crypto import api_keys as keys
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.audit import AuditedChange
from kvgrove_tenants.db.tables import IdempotencyRow, TenantRow
from kvgrove_tenants.errors import RetryDiffers

RETRY_SECONDS = 24 * 3600


class Attempt:
    """One admin key's use of an idempotency key, within one transaction."""

    def __init__(
        self, change: AuditedChange, vault: Vault, idempotency_key: str, request: object
    ) -> None:
        self._change = change
        self._vault = vault
        self._idempotency_key = idempotency_key
        self._digest = keys.digest(f"{change.admin.name}/{idempotency_key}")
        self._request_digest = keys.digest(msgspec.json.encode(request, order="sorted").decode())

    async def earlier(self) -> tuple[TenantRow, str] | None:
        """The tenant and the first key that an earlier attempt made."""
        session = self._change.session
        over = IdempotencyRow.created_at <= self._change.now - RETRY_SECONDS
        await session.execute(delete(IdempotencyRow).where(over))
        row = await session.get(IdempotencyRow, self._digest)
        if row is None:
            return None
        if row.request_digest != self._request_digest:
            raise RetryDiffers(
                "This Idempotency-Key was used with another body. Send the same body to retry, "
                "or a new Idempotency-Key to create another tenant."
            )
        tenant = await session.get_one(TenantRow, row.tenant_id)
        return tenant, self._key(tenant, row.salt)

    def remember(self, tenant: TenantRow) -> str:
        """Return the tenant's first key."""
        row = IdempotencyRow(
            digest=self._digest,
            request_digest=self._request_digest,
            salt=secrets.token_hex(32),
            tenant_id=tenant.id,
            created_at=self._change.now,
        )
        self._change.session.add(row)
        return self._key(tenant, row.salt)

    def _key(self, tenant: TenantRow, salt: str) -> str:
        secret = self._vault.derive(tenant.id, tenant.wrapped_data_key, "first key")
        message = (salt + self._idempotency_key).encode()
        return keys.tenant_key_from(hmac.digest(secret, message, "sha256"))
