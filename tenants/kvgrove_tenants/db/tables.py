"""The rows. A change here needs a revision in `kvgrove_migrations`; a test compares the two.

JSON is kept as text: PostgreSQL's own JSON types reject an escaped NUL or reorder keys.
"""

import time
import uuid

from sqlalchemy import BigInteger, Boolean, ForeignKey, Integer, LargeBinary, MetaData, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

MAX_NAME_CHARS = 128


class Row(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )


class Identified:
    # Random, not counted: a tenant's id is its cache namespace, so it must not come round again,
    # even after a delete or a restore from backup.
    id: Mapped[str] = mapped_column(String(32), primary_key=True, default=lambda: uuid.uuid4().hex)
    created_at: Mapped[int] = mapped_column(BigInteger, default=lambda: int(time.time()))


class InstallationRow(Row):
    """Facts about the database as a whole."""

    __tablename__ = "installation"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    value: Mapped[str] = mapped_column(Text)


class PlanRow(Identified, Row):
    __tablename__ = "plans"

    name: Mapped[str] = mapped_column(String(MAX_NAME_CHARS), unique=True)
    own_json: Mapped[str] = mapped_column(Text)


class TenantRow(Identified, Row):
    __tablename__ = "tenants"

    name: Mapped[str] = mapped_column(String(MAX_NAME_CHARS), unique=True)
    plan_id: Mapped[str | None] = mapped_column(String(32), ForeignKey("plans.id"), index=True)
    own_json: Mapped[str] = mapped_column(Text)
    wrapped_data_key: Mapped[bytes] = mapped_column(LargeBinary)


class ErasureRow(Row):
    """A deleted tenant. The row stays, since usage may arrive for it at any later time."""

    __tablename__ = "erasures"

    tenant_id: Mapped[str] = mapped_column(String(32), primary_key=True)
    finished: Mapped[bool] = mapped_column(Boolean)


class TenantKeyRow(Identified, Row):
    """A tenant's API key.

    A rotation changes the digest and keeps the id, to which quotas and usage are charged.
    """

    __tablename__ = "tenant_keys"

    tenant_id: Mapped[str] = mapped_column(
        String(32), ForeignKey("tenants.id", ondelete="CASCADE"), index=True
    )
    name: Mapped[str] = mapped_column(String(MAX_NAME_CHARS))
    digest: Mapped[str] = mapped_column(String(64), unique=True)
    hint: Mapped[str] = mapped_column(String(32))
    expires_at: Mapped[int | None] = mapped_column(BigInteger)
    quota_json: Mapped[str] = mapped_column(Text)
    # The digests that rotations replaced, each with the end of its grace period.
    retired_json: Mapped[str] = mapped_column(Text)
    scopes_json: Mapped[str | None] = mapped_column(Text)  # None is every scope


class AdminKeyRow(Identified, Row):
    __tablename__ = "admin_keys"

    name: Mapped[str] = mapped_column(String(MAX_NAME_CHARS), unique=True)
    digest: Mapped[str] = mapped_column(String(64), unique=True)
    hint: Mapped[str] = mapped_column(String(32))
    scopes_json: Mapped[str] = mapped_column(Text)


class IdempotencyRow(Row):
    """A tenant's creation that may still be retried."""

    __tablename__ = "idempotency"

    digest: Mapped[str] = mapped_column(String(64), primary_key=True)
    request_digest: Mapped[str] = mapped_column(String(64))
    salt: Mapped[str] = mapped_column(String(64))
    tenant_id: Mapped[str] = mapped_column(
        String(32), ForeignKey("tenants.id", ondelete="CASCADE"), index=True
    )
    created_at: Mapped[int] = mapped_column(BigInteger, index=True)


class AuditRow(Row):
    """An audit entry.

    Writers exclude each other, so ids rise in commit order and gateways can follow them.
    """

    __tablename__ = "audit"

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    # Tells this entry from one that takes its id after a restore from backup.
    nonce: Mapped[str] = mapped_column(String(32), default=lambda: uuid.uuid4().hex)
    created_at: Mapped[int] = mapped_column(BigInteger)
    actor: Mapped[str] = mapped_column(String(MAX_NAME_CHARS))
    action: Mapped[str] = mapped_column(String(64))
    target: Mapped[str] = mapped_column(String(MAX_NAME_CHARS), index=True)
    details_json: Mapped[str] = mapped_column(Text)
    # The id of the tenant, plan or admin key that gateways must read again.
    subject_id: Mapped[str | None] = mapped_column(String(32))
