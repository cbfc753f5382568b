"""The usage rows. They name tenants and keys without foreign keys, so they outlive both."""

from datetime import date

from sqlalchemy import BigInteger, Date, Index, Integer, String, Text
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.db.tables import Row

COUNTS = (
    "prompt_tokens",
    "cached_tokens",
    "computed_tokens",
    "output_tokens",
    "overhead_tokens",
    "sampled_choices",
    "quota_tokens",
)
PRICES = ("input_price_nanos", "cached_input_price_nanos", "output_price_nanos")
# The outcome of a deleted tenant's row. Its request id stays, so that no retry is counted again.
ERASED = "erased"


class Counted:
    tenant_name: Mapped[str] = mapped_column(Text)
    prompt_tokens: Mapped[int] = mapped_column(BigInteger)
    cached_tokens: Mapped[int] = mapped_column(BigInteger)
    computed_tokens: Mapped[int] = mapped_column(BigInteger)
    output_tokens: Mapped[int] = mapped_column(BigInteger)
    overhead_tokens: Mapped[int] = mapped_column(BigInteger)
    sampled_choices: Mapped[int] = mapped_column(BigInteger)
    quota_tokens: Mapped[int] = mapped_column(BigInteger)


class UsageRequestRow(Counted, Row):
    __tablename__ = "usage_requests"
    __table_args__ = (
        Index("ix_usage_requests_tenant_id", "tenant_id", "position"),
        {"sqlite_autoincrement": True},
    )

    # The export's cursor. Writers exclude each other, so positions become visible in order, and
    # none comes round again after old rows are removed.
    position: Mapped[int] = mapped_column(
        BigInteger().with_variant(Integer, "sqlite"), primary_key=True
    )
    request_id: Mapped[str] = mapped_column(Text, unique=True)
    ended_at_ms: Mapped[int] = mapped_column(BigInteger, index=True)
    tenant_id: Mapped[str] = mapped_column(String(32))
    key_id: Mapped[str] = mapped_column(String(32))
    end_user: Mapped[str] = mapped_column(Text)
    outcome: Mapped[str] = mapped_column(String(16))
    input_price_nanos: Mapped[int] = mapped_column(BigInteger)
    cached_input_price_nanos: Mapped[int] = mapped_column(BigInteger)
    output_price_nanos: Mapped[int] = mapped_column(BigInteger)


class UsageDayRow(Counted, Row):
    """The sum of a UTC day's requests that had one key, one outcome and the same prices."""

    __tablename__ = "usage_days"

    tenant_id: Mapped[str] = mapped_column(String(32), primary_key=True)
    day: Mapped[date] = mapped_column(Date, primary_key=True, index=True)
    key_id: Mapped[str] = mapped_column(String(32), primary_key=True)
    outcome: Mapped[str] = mapped_column(String(16), primary_key=True)
    input_price_nanos: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    cached_input_price_nanos: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    output_price_nanos: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    requests: Mapped[int] = mapped_column(BigInteger)


class UsageMonthRow(Row):
    """What a scope has spent of its budget."""

    __tablename__ = "usage_months"

    month: Mapped[str] = mapped_column(String(7), primary_key=True)
    scope: Mapped[str] = mapped_column(Text, primary_key=True)
    quota_tokens: Mapped[int] = mapped_column(BigInteger)
