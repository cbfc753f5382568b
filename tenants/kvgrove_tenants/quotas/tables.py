"""The row of a lease."""

from sqlalchemy import BigInteger, String, Text
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.db.tables import Row

# As a scope: the lease of the only gateway. It covers every per-minute and concurrency limit, and
# `sole_budget_tokens` of every budget for which that gateway has no row.
EVERY_SCOPE = "*"
# As a gateway: the shares of a scope's per-minute limits that no gateway holds.
POOL = ""


class QuotaLeaseRow(Row):
    __tablename__ = "quota_leases"

    scope: Mapped[str] = mapped_column(Text, primary_key=True)
    gateway_id: Mapped[str] = mapped_column(String(32), primary_key=True)
    tenant_id: Mapped[str] = mapped_column(String(32))
    lease_json: Mapped[str] = mapped_column(Text)
    # When its holder released it or was found gone. From then on only its budget tokens are held.
    abandoned_at: Mapped[int | None] = mapped_column(BigInteger)
