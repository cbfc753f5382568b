"""Each gateway's leases of tenants', keys' and end users' limits."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"
compatible_from = "0001"


def upgrade() -> None:
    op.create_table(
        "quota_leases",
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("gateway_id", sa.String(32), nullable=False),
        sa.Column("tenant_id", sa.String(32), nullable=False),
        sa.Column("lease_json", sa.Text(), nullable=False),
        sa.Column("abandoned_at", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("scope", "gateway_id", name="pk_quota_leases"),
    )


def downgrade() -> None:
    op.drop_table("quota_leases")
