"""Tenants' purges, for the disks of workers that were offline."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"
compatible_from = "0001"


def upgrade() -> None:
    op.create_table(
        "cache_purges",
        sa.Column("tenant_id", sa.String(32), nullable=False),
        sa.Column("generation", sa.String(32), nullable=False),
        sa.Column("closes", sa.BigInteger(), nullable=False),
        sa.Column("closed_sessions", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("tenant_id", name="pk_cache_purges"),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name="fk_cache_purges_tenant_id", ondelete="CASCADE"
        ),
    )


def downgrade() -> None:
    op.drop_table("cache_purges")
