"""Warmup scripts, encrypted."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"
compatible_from = "0001"


def upgrade() -> None:
    op.create_table(
        "warmups",
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("owner_id", sa.String(32), nullable=False),
        sa.Column("name", sa.String(128), nullable=False),
        sa.Column("version", sa.String(32), nullable=False),
        sa.Column("tenant_id", sa.String(32), nullable=True),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_warmups"),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name="fk_warmups_tenant_id", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_warmups_owner_id", "warmups", ["owner_id"])
    op.create_index("ix_warmups_tenant_id", "warmups", ["tenant_id"])


def downgrade() -> None:
    op.drop_table("warmups")
