"""The rows of stored responses. They go with their tenant."""

from sqlalchemy import BigInteger, ForeignKey, Index, Integer, LargeBinary, String
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.db.tables import Row


class ResponseRow(Row):
    __tablename__ = "responses"
    __table_args__ = (Index("ix_responses_tenant_id", "tenant_id", "position"),)

    position: Mapped[int] = mapped_column(
        BigInteger().with_variant(Integer, "sqlite"), primary_key=True
    )
    id: Mapped[str] = mapped_column(String(64), unique=True)
    tenant_id: Mapped[str] = mapped_column(String(32), ForeignKey("tenants.id", ondelete="CASCADE"))
    expires_at: Mapped[int] = mapped_column(BigInteger, index=True)
    stored_bytes: Mapped[int] = mapped_column(BigInteger)  # of the sealed parts together
    # Each part's size once opened, so that a reader can find room for it first.
    reply_bytes: Mapped[int] = mapped_column(BigInteger)
    output_bytes: Mapped[int] = mapped_column(BigInteger)
    input_bytes: Mapped[int] = mapped_column(BigInteger)
    # The largest part is last: SQLite reads through a row up to the column that is wanted.
    sealed_reply: Mapped[bytes] = mapped_column(LargeBinary)
    sealed_output: Mapped[bytes] = mapped_column(LargeBinary)
    sealed_input: Mapped[bytes] = mapped_column(LargeBinary)
    # The API key that made it. None if a release without scopes stored it.
    key_id: Mapped[str | None] = mapped_column(String(32))


class ResponseTotalsRow(Row):
    """The sums of a tenant's rows, so that checking its caps does not grow with their number."""

    __tablename__ = "response_totals"

    tenant_id: Mapped[str] = mapped_column(
        String(32), ForeignKey("tenants.id", ondelete="CASCADE"), primary_key=True
    )
    responses: Mapped[int] = mapped_column(BigInteger)
    stored_bytes: Mapped[int] = mapped_column(BigInteger)
