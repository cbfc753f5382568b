"""Usage: a row a request, sums by day, and what each budget has spent by month."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
compatible_from = "0001"

_PRICES = ("input_price_nanos", "cached_input_price_nanos", "output_price_nanos")
_COUNTS = (
    "prompt_tokens",
    "cached_tokens",
    "computed_tokens",
    "output_tokens",
    "overhead_tokens",
    "sampled_choices",
    "quota_tokens",
)


def _usage_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("tenant_id", sa.String(32), nullable=False),
        sa.Column("tenant_name", sa.Text(), nullable=False),
        sa.Column("key_id", sa.String(32), nullable=False),
        sa.Column("outcome", sa.String(16), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in _PRICES + _COUNTS),
    ]


def upgrade() -> None:
    op.create_table(
        "usage_requests",
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("request_id", sa.Text(), nullable=False),
        sa.Column("ended_at_ms", sa.BigInteger(), nullable=False),
        sa.Column("end_user", sa.Text(), nullable=False),
        *_usage_columns(),
        sa.PrimaryKeyConstraint("position", name="pk_usage_requests"),
        sa.UniqueConstraint("request_id", name="uq_usage_requests_request_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_usage_requests_tenant_id", "usage_requests", ["tenant_id", "position"])
    op.create_index("ix_usage_requests_ended_at_ms", "usage_requests", ["ended_at_ms"])
    op.create_table(
        "usage_days",
        sa.Column("day", sa.Date(), nullable=False),
        sa.Column("requests", sa.BigInteger(), nullable=False),
        *_usage_columns(),
        sa.PrimaryKeyConstraint(
            "tenant_id", "day", "key_id", "outcome", *_PRICES, name="pk_usage_days"
        ),
    )
    op.create_index("ix_usage_days_day", "usage_days", ["day"])
    op.create_table(
        "usage_months",
        sa.Column("month", sa.String(7), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("quota_tokens", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("month", "scope", name="pk_usage_months"),
    )


def downgrade() -> None:
    op.drop_table("usage_months")
    op.drop_table("usage_days")
    op.drop_table("usage_requests")
