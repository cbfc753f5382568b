"""Keeps each reserve within its tenant's cap, their sum within the pool, dedicated tenants
within the room for their workers, and blending off a model that cannot blend.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from sqlalchemy import ColumnElement, case, func, or_, select, true
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.db.tables import PlanRow, TenantRow
from kvgrove_tenants.directory.own_values import read_values
from kvgrove_tenants.errors import Conflict, InvalidField

_RESERVE, _CAP, _ISOLATION = "cache_reserved_tokens", "cache_max_tokens", "isolation"
_REUSE = "tool_response_reuse"
_FIELDS = (_RESERVE, _CAP, _ISOLATION, _REUSE)


class _Bounds(NamedTuple):
    reserved_tokens: int
    max_tokens: int | None
    is_dedicated: bool
    blends: bool

    @classmethod
    def of(cls, *layers_json: str) -> "_Bounds":
        values = {k: v for layer in layers_json for k, v in read_values(layer, _FIELDS).items()}
        is_dedicated = values.get(_ISOLATION) == "dedicated"
        blends = values.get(_REUSE) == "blend"
        return cls(values.get(_RESERVE, 0), values.get(_CAP), is_dedicated, blends)

    def check(self, whose: str) -> None:
        if self.max_tokens is not None and self.reserved_tokens > self.max_tokens:
            raise InvalidField(
                _RESERVE,
                f"of {whose} would be {self.reserved_tokens}, which is more than its `{_CAP}` of "
                f"{self.max_tokens}. Lower the reserve, or raise the cap",
            )


class _Census(NamedTuple):
    tenants: Counter[_Bounds]
    examples: dict[_Bounds, str]  # one tenant's name

    @property
    def reserved_tokens(self) -> int:
        """In the pool of each shared replica."""
        groups = self.tenants.items()
        return sum(each.reserved_tokens * count for each, count in groups if not each.is_dedicated)

    @property
    def reserves(self) -> int:
        """How many there are in the pool of each shared replica."""
        groups = self.tenants.items()
        return sum(n for each, n in groups if each.reserved_tokens and not each.is_dedicated)

    @property
    def dedicated(self) -> int:
        return sum(count for bounds, count in self.tenants.items() if bounds.is_dedicated)

    @property
    def blending(self) -> int:
        return sum(count for bounds, count in self.tenants.items() if bounds.blends)


class Reserves:
    def __init__(
        self,
        pool_tokens: Callable[[], int] | None = None,
        dedicated_obstacle: Callable[[int, int], str] = lambda dedicated, added: "",
        blending_obstacle: Callable[[], str] = lambda: "",
        margin_tokens: Callable[[], int] = lambda: 0,
    ) -> None:
        """`pool_tokens` is the KV pool's size, and may raise if that is not known yet.

        `dedicated_obstacle` says why more dedicated workers do not fit, from how many there are
        and how many more. `blending_obstacle` says why the model cannot blend. `margin_tokens` is
        what each reserve takes beside its own tokens, since a snapshot is evicted whole.
        """
        self._pool_tokens = pool_tokens
        self._dedicated_obstacle = dedicated_obstacle
        self._blending_obstacle = blending_obstacle
        self._margin_tokens = margin_tokens

    @asynccontextmanager
    async def guarding(
        self, session: AsyncSession, affected: ColumnElement[bool], fields: Iterable[str]
    ) -> AsyncIterator[None]:
        """Refuse what the block does to `fields` of the `affected` tenants, if it adds a fault.

        `session` is a writer's, so no other change comes between the sums and the commit.
        """
        if {"plan", *_FIELDS}.isdisjoint(fields):
            yield
            return
        before = await _census(session, affected)
        yield
        after = await _census(session, affected)
        for bounds in after.tenants - before.tenants:
            bounds.check(whose := f"the tenant {after.examples[bounds]!r}")
            if bounds.is_dedicated and bounds.reserved_tokens:
                self._check_own_pool(bounds, whose)
        if after.blending > before.blending:
            self._check_blending()
        if (added := after.dedicated - before.dedicated) > 0:
            total = (await _census(session)).dedicated
            if obstacle := self._dedicated_obstacle(total - added, added):
                raise Conflict(
                    f"There is no room for {total:,} dedicated worker{'s' * (total > 1)}, of which "
                    f"this change adds {added:,}: {obstacle}."
                )
        added_tokens = after.reserved_tokens - before.reserved_tokens
        if added_tokens <= 0 or self._pool_tokens is None:
            return
        everyone = await _census(session)
        pool_tokens, total_tokens = self._pool_tokens(), everyone.reserved_tokens
        if total_tokens > pool_tokens:
            raise InvalidField(
                _RESERVE,
                f"would add up to {total_tokens} over all tenants, and the KV pool holds "
                f"{pool_tokens} tokens: {total_tokens - added_tokens} are reserved now, and this "
                f"change adds {added_tokens}. Lower a reserve, or raise --kv-cache-tokens",
            )
        # Margins take at most half of what the reserves leave.
        margin_tokens = self._margin_tokens()
        if (needed_tokens := 2 * margin_tokens * everyone.reserves) > pool_tokens - total_tokens:
            raise InvalidField(
                _RESERVE,
                f"would leave {pool_tokens - total_tokens} of the KV pool's {pool_tokens} tokens "
                f"unreserved, and {needed_tokens} must be. This model's snapshots are evicted "
                f"whole, so each reserve needs a margin of {margin_tokens} tokens, and as many "
                "again stay shared. Lower or remove a reserve, or raise --kv-cache-tokens",
            )

    def check_plan_blending(self, before_json: str, after_json: str) -> None:
        """Refuse a plan that begins to blend, whether or not it has tenants."""
        if _Bounds.of(after_json).blends and not _Bounds.of(before_json).blends:
            self._check_blending()

    def _check_blending(self) -> None:
        if obstacle := self._blending_obstacle():
            raise InvalidField(_REUSE, f'cannot be "blend": {obstacle}. Use "exact"')

    def _check_own_pool(self, bounds: _Bounds, whose: str) -> None:
        if self._pool_tokens is not None and bounds.reserved_tokens > self._pool_tokens():
            raise InvalidField(
                _RESERVE,
                f"of {whose} would be {bounds.reserved_tokens}, and the KV pool of its dedicated "
                f"worker holds {self._pool_tokens()} tokens",
            )


def check_plan(name: str, before_json: str, after_json: str) -> None:
    if (bounds := _Bounds.of(after_json)) != _Bounds.of(before_json):
        bounds.check(f"the plan {name!r:.140}")


async def _census(session: AsyncSession, affected: ColumnElement[bool] | None = None) -> _Census:
    """Of tenants that may blend, or have a reserve or a worker. The database folds equal ones."""
    own, plan = TenantRow.own_json, PlanRow.own_json
    has_bounds = or_(*(own.contains(field) for field in _FIELDS))
    sought = (_RESERVE, _ISOLATION, _REUSE)
    rows = (
        select(TenantRow.name, plan.label("plan"), case((has_bounds, own), else_="{}").label("own"))
        .select_from(TenantRow)
        .outerjoin(PlanRow)
        .where(true() if affected is None else affected)
        .where(or_(*(each.contains(f) for each in (own, plan) for f in sought)))
        .subquery()
    )
    groups = select(rows.c.plan, rows.c.own, func.count(), func.min(rows.c.name))
    census = _Census(Counter(), {})
    for plan_json, own_json, count, name in await session.execute(
        groups.group_by(rows.c.plan, rows.c.own)
    ):
        bounds = _Bounds.of(plan_json or "{}", own_json)
        census.tenants[bounds] += count
        census.examples[bounds] = name
    return census
