"""The rows. A change here needs a revision in `kvgrove_migrations`; a test compares the two."""

import time
import uuid

from sqlalchemy import BigInteger, ForeignKey, MetaData, String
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


class TenantRow(Identified, Row):
    __tablename__ = "tenants"

    name: Mapped[str] = mapped_column(String(MAX_NAME_CHARS), unique=True)


class TenantKeyRow(Identified, Row):
    __tablename__ = "tenant_keys"

    tenant_id: Mapped[str] = mapped_column(
        String(32), ForeignKey("tenants.id", ondelete="CASCADE"), index=True
    )
    digest: Mapped[str] = mapped_column(String(64), unique=True)


class AdminKeyRow(Identified, Row):
    __tablename__ = "admin_keys"

    digest: Mapped[str] = mapped_column(String(64), unique=True)
