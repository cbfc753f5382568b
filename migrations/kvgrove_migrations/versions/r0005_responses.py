"""Stored responses, encrypted."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"
compatible_from = "0001"


def _of_a_tenant(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        ["tenant_id"], ["tenants.id"], name=f"fk_{table}_tenant_id", ondelete="CASCADE"
    )


def upgrade() -> None:
    op.create_table(
        "responses",
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("tenant_id", sa.String(32), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.Column("reply_bytes", sa.BigInteger(), nullable=False),
        sa.Column("output_bytes", sa.BigInteger(), nullable=False),
        sa.Column("input_bytes", sa.BigInteger(), nullable=False),
        sa.Column("sealed_reply", sa.LargeBinary(), nullable=False),
        sa.Column("sealed_output", sa.LargeBinary(), nullable=False),
        sa.Column("sealed_input", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("position", name="pk_responses"),
        sa.UniqueConstraint("id", name="uq_responses_id"),
        _of_a_tenant("responses"),
    )
    op.create_index("ix_responses_tenant_id", "responses", ["tenant_id", "position"])
    op.create_index("ix_responses_expires_at", "responses", ["expires_at"])
    op.create_table(
        "response_totals",
        sa.Column("tenant_id", sa.String(32), nullable=False),
        sa.Column("responses", sa.BigInteger(), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tenant_id", name="pk_response_totals"),
        _of_a_tenant("response_totals"),
    )


def downgrade() -> None:
    op.drop_table("response_totals")
    op.drop_table("responses")
