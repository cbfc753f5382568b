"""Every meter that this gateway keeps, and which of their leases the next write renews."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.quotas.lease import QuotaLease
from kvgrove_tenants.quotas.lease_store import Renewal, Renewed
from kvgrove_tenants.quotas.meter import Meter
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.scopes import (
    END_USER_PREFIX,
    budgets_of,
    end_user_scope,
    key_scope,
    tenant_scope,
)
from kvgrove_tenants.usage.spending import Spending

# A lease that has not been used for this long goes back. End users are many, so theirs go sooner.
IDLE_SECONDS = 600
END_USER_IDLE_SECONDS = 60


class MeterTable:
    """This gateway's meters, by scope.

    While it `is_sole`, the gateway holds a lease for every scope, and new meters need none.
    """

    def __init__(
        self, spending: Spending, clock: Callable[[], float], unix_clock: Callable[[], float]
    ) -> None:
        self.is_sole = False
        self._spending = spending
        self._clock = clock
        self._unix_clock = unix_clock
        self._meters: OrderedDict[str, Meter] = OrderedDict()  # by scope, in the order of the sweep
        self._changed: set[Meter] = set()
        self._inherited: dict[str, list[QuotaLease]] = {}
        self._tries_for_sole = False
        self._gives_up_sole = False

    def __len__(self) -> int:
        return len(self._meters)

    @property
    def needs_renewal(self) -> bool:
        return bool(self._changed) or self._tries_for_sole or self._gives_up_sole

    def of(self, caller: Caller, end_user: str) -> list[Meter]:
        """The caller's meters, brought up to date. A new one is not kept until `keep` is called."""
        now, unix_now = self._clock(), self._unix_clock()
        meters = []
        for scope, quota in _scopes(caller, end_user):
            meter = self._meters.get(scope)
            if meter is None:
                meter = Meter(scope, caller.tenant_id, self._spending, self._changed)
            meter.advance(now, unix_now)
            meter.apply(quota)
            if self.is_sole and meter.is_limited:
                if inherited := self._inherited.pop(scope, ()):
                    self._meters[scope] = meter
                meter.hold_as_sole(inherited)
            meters.append(meter)
        return meters

    def keep(self, meters: Iterable[Meter]) -> None:
        for meter in meters:
            self._meters[meter.scope] = meter

    def advance(self, meters: Iterable[Meter]) -> float:
        """Bring meters to the present, and return it."""
        now, unix_now = self._clock(), self._unix_clock()
        for meter in meters:
            meter.advance(now, unix_now)
        return now

    def sweep(self, count: int, *, returns_leases: bool) -> None:
        """Look at `count` meters. An idle one gives its lease back, and is then forgotten."""
        now, unix_now = self._clock(), self._unix_clock()
        for _ in range(min(count, len(self._meters))):
            scope, meter = self._meters.popitem(last=False)
            is_end_user = scope.startswith(END_USER_PREFIX)
            idle_at = meter.used_at + (END_USER_IDLE_SECONDS if is_end_user else IDLE_SECONDS)
            if not meter.is_limited or now >= idle_at:
                meter.advance(now, unix_now)
                if not meter.is_in_use:
                    if not meter.has_row and meter not in self._changed:
                        continue
                    if returns_leases:
                        meter.recall()
            self._meters[scope] = meter

    def recall(self, scopes: Iterable[str]) -> None:
        """Another gateway needs these, so the next renewal gives back what is not in use."""
        self.give_up_sole()
        for scope in scopes:
            if (meter := self._meters.get(scope)) is not None:
                meter.recall()

    def try_for_sole(self) -> None:
        """Have the next renewal take the lease for every scope, if no other gateway holds any."""
        self._tries_for_sole = not self.is_sole

    def give_up_sole(self) -> None:
        self._tries_for_sole = False
        if self.is_sole:
            self.is_sole = False
            self._gives_up_sole = True
            self._inherited = {}
            for meter in self._meters.values():
                meter.is_sole = False
                meter.recall()

    def begin_renewal(self, batch: Sequence[UsageEntry]) -> Renewal:
        """Begin a renewal in the transaction that stores `batch`.

        End it with `finish_renewal` or `retry_renewal`.
        """
        storing_tokens: Counter[str] = Counter()
        for entry in batch:
            for scope, _ in budgets_of(entry):
                storing_tokens[scope] += entry.quota_tokens
        for scope in storing_tokens:
            if (meter := self._meters.get(scope)) is not None:
                meter.schedule_renewal()
        self.advance(self._changed)
        requests = [meter.begin_renewal(storing_tokens[meter.scope]) for meter in self._changed]
        renewal = Renewal(
            unix_now=self._unix_clock(),
            requests=requests,
            gives_up_sole=self._gives_up_sole,
            tries_for_sole=self._tries_for_sole and not self.is_sole,
        )
        self._changed.clear()
        self._gives_up_sole = self._tries_for_sole = False
        return renewal

    def finish_renewal(self, renewal: Renewal, renewed: Renewed) -> None:
        """Apply a renewal. Call it in the step in which the batch's tokens become stored ones."""
        if renewed.lost_sole:
            self.give_up_sole()
        meters = [self._meters[request.scope] for request in renewal.requests]
        self.advance(meters)
        for meter, request in zip(meters, renewal.requests, strict=True):
            meter.finish_renewal(request, renewed.grants[meter.scope])
        if renewed.inherited is not None:
            self.is_sole = True
            self._inherited = renewed.inherited
        else:
            for request in renewal.requests:
                self._inherited.pop(request.scope, None)

    def retry_renewal(self, renewal: Renewal) -> None:
        """Schedule a renewal again, after its transaction failed or its answer was lost."""
        self._changed.update(self._meters[request.scope] for request in renewal.requests)
        self._gives_up_sole |= renewal.gives_up_sole
        if renewal.tries_for_sole:
            # It may have the row without knowing, and would never give it up. So it starts anew.
            self._gives_up_sole = self._tries_for_sole = True
        if self._gives_up_sole:
            for meter in self._meters.values():
                meter.schedule_renewal()


def _scopes(caller: Caller, end_user: str) -> list[tuple[str, Quota]]:
    scopes: list[tuple[str, Quota]] = [
        (tenant_scope(caller.tenant_id), caller.config),
        (key_scope(caller.key_id), caller.key_quota),
    ]
    if end_user:
        scope = end_user_scope(caller.tenant_id, end_user)
        scopes.append((scope, caller.config.end_user_quota))
    return scopes
