"""Plans as the leader sends them to the other ranks: of a page table, only what has changed."""

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.engine.plan import PAGE_NUMBER_BYTES, Plan
from kvgrove.kernels.page_tables import count_common_pages


class ShortPlan(Struct, tag=True):
    """A plan whose page tables lack their beginnings."""

    plan: Plan
    kept_bytes: list[int]  # for each chunk: so much of its table in the plan before goes in front


class PlanLink:
    """One end of the link. The other end must get every `ShortPlan`, in order."""

    def __init__(self) -> None:
        self._tables: dict[int, bytes] = {}  # of the last plan, by sequence id

    def shorten(self, plan: Plan) -> ShortPlan:
        chunks, kept_bytes = [], []
        for chunk in plan.chunks:
            table, last_table = chunk.page_table, self._tables.get(chunk.sequence_id, b"")
            kept = len(table)
            if table is not last_table:
                kept = count_common_pages(last_table, table) * PAGE_NUMBER_BYTES
            chunks.append(replace(chunk, page_table=table[kept:]))
            kept_bytes.append(kept)
        self._remember(plan)
        return ShortPlan(replace(plan, chunks=chunks), kept_bytes)

    def complete(self, short: ShortPlan) -> Plan:
        """In place. An unchanged table stays the same object, which a `TableStore` skips."""
        for chunk, kept in zip(short.plan.chunks, short.kept_bytes, strict=True):
            chunk.page_table = self._tables.get(chunk.sequence_id, b"")[:kept] + chunk.page_table
        self._remember(short.plan)
        return short.plan

    def _remember(self, plan: Plan) -> None:
        self._tables = {chunk.sequence_id: chunk.page_table for chunk in plan.chunks}
