"""Admits requests within this gateway's leases, and gets more when a lease falls short."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager

from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.peers.rpc import Method
from kvgrove_tenants.quotas import wording
from kvgrove_tenants.quotas.denial import Denial, DenialReason
from kvgrove_tenants.quotas.lease import LeaseDemand
from kvgrove_tenants.quotas.meter import Meter
from kvgrove_tenants.quotas.reservation import OUTPUT_STEP_TOKENS, Reservation
from kvgrove_tenants.quotas.status import Allowance, QuotaStatus, Rates
from kvgrove_tenants.usage.coalescing import Coalesced
from kvgrove_tenants.usage.ledger import Ledger

logger = logging.getLogger(__name__)

# Asks the other gateways to give back what they hold and do not use of some scopes.
_RECALL = Method[list[str], bool]("recall leases", list[str], bool)
# Refused requests cause recalls, so this bounds the work that a flood of them gives the database.
_RECALL_PAUSE_SECONDS = 0.05
# Gateways that are all short may take from each other in turn.
_MAX_RECALLS = 6
_MAX_DEMANDS = 3
# Twice what a reservation can add, so idle meters go faster than new ones come.
_SWEPT_A_REQUEST = 6
_SWEPT_A_SECOND = 500
_SOLE_RETRY_SECONDS = 30


class Quotas:
    """This gateway's rate limiter and budget keeper.

    Limits are read from each `Caller`, so give the newest. `end_user` is an `end_user_hash`.
    """

    def __init__(self, ledger: Ledger, peers: PeerGroup) -> None:
        self._ledger = ledger
        self._table = ledger.meters
        self._peers = peers
        self._recalled_scopes: set[str] = set()
        self._recalls = Coalesced(self._send_recall, _RECALL_PAUSE_SECONDS)
        self._seconds_until_sole = 0
        peers.rpc.handle(_RECALL, self._answer_recall)

    def running(self) -> AbstractAsyncContextManager[None]:
        """Run `maintain` once a second. It works in memory, and the ledger writes what changed."""

        async def maintain() -> None:
            self.maintain()

        return repeating(maintain, lambda: asyncio.sleep(1))

    def maintain(self) -> None:
        """Return idle leases, and hold the lease for every scope exactly while alone."""
        self._sweep(_SWEPT_A_SECOND)
        if self._peers.membership.others:
            self._table.give_up_sole()
            self._seconds_until_sole = 0
        elif self._seconds_until_sole:
            self._seconds_until_sole -= 1
        elif not self._table.is_sole:
            self._table.try_for_sole()
            self._seconds_until_sole = _SOLE_RETRY_SECONDS

    async def reserve(
        self,
        current_caller: Callable[[], Caller],
        end_user: str,
        prompt_cost: Callable[[Caller], int],
        max_output_tokens: int,
    ) -> tuple[Caller, Reservation]:
        """Reserve from every scope, or from none and raise the `Denial` that lasts longest.

        It waits only if a lease falls short, and nothing is awaited once the reservation is made.
        Limits and discounts may change during a wait, so the caller as admitted is returned too.
        """
        tried: list[tuple[Caller, LeaseDemand]] = []
        while True:
            caller = current_caller()
            prompt_tokens = prompt_cost(caller)
            meters = self._table.of(caller, end_user)
            limited = [meter for meter in meters if meter.is_limited]
            estimate = _output_estimate(limited, prompt_tokens, max_output_tokens)
            demand = LeaseDemand(1, prompt_tokens + estimate, prompt_tokens + 1)
            denials = _denials(limited, demand, prompt_tokens)
            if not denials:
                for meter in limited:
                    estimate = int(min(estimate, meter.spendable_tokens() - prompt_tokens))
                self._table.keep(meters)
                reservation = Reservation(
                    self._table, meters, prompt_tokens, estimate, max_output_tokens
                )
                self._sweep(_SWEPT_A_REQUEST)
                return caller, reservation
            worst = max(denials, key=_severity)
            # A renewal can change the estimate, and an admin the limits.
            is_tried = (caller, demand) in tried or len(tried) >= _MAX_DEMANDS
            if is_tried or any(denial.is_certain for denial in denials):
                raise worst
            tried.append((caller, demand))
            try:
                await self._lease(limited, demand)
            except StoreError:
                is_unknown = worst.reason is DenialReason.NOT_LEASED
                raise (wording.no_database() if is_unknown else worst) from None

    async def extend(self, reservation: Reservation, shortfall: LeaseDemand) -> None:
        """Try to lease what a running request lacks. Its `take` then says whether it may go on."""
        try:
            await self._lease(reservation.meters, shortfall)
        except StoreError:
            pass  # the ledger reports it
        except Exception:
            logger.exception("Could not lease more of a budget.")

    def apply(self, caller: Caller, end_user: str) -> None:
        """Put changed limits in force for running requests."""
        self._table.of(caller, end_user)

    def rates(self, caller: Caller, end_user: str) -> Rates:
        meters = self._table.of(caller, end_user)
        return Rates(
            _tightest(wording.rate_allowance(each.requests, each.unix_now) for each in meters),
            _tightest(wording.rate_allowance(each.tokens, each.unix_now) for each in meters),
        )

    async def status(self, caller: Caller) -> QuotaStatus:
        """What is left of the caller's limits. Raises `StoreError`."""
        tenant, key = meters = self._table.of(caller, "")
        if not self._table.is_sole:
            self._table.keep(meters)
            await self._renew(meters)
        return QuotaStatus(wording.allowances(tenant), wording.allowances(key))

    async def _lease(self, meters: Sequence[Meter], demand: LeaseDemand) -> None:
        """Renew the leases for a demand, and recall the other gateways' if that is not enough."""
        self._table.keep(meters)
        for meter in meters:
            meter.demands.append(demand)
        try:
            await self._renew(meters)
            for attempt in range(_MAX_RECALLS):
                short = [each for each in meters if not (each.covers(demand) and each.fits(demand))]
                # After a recall, the others hold only what they use.
                is_full = attempt > 0 and not all(meter.fits(demand) for meter in short)
                if not short or is_full:
                    return
                scopes = [meter.scope for meter in short if meter.elsewhere.holds_leases]
                if scopes:
                    self._recalled_scopes.update(scopes)
                    await self._recalls.run()
                elif not all(meter.fits(demand) for meter in short):
                    return
                await self._renew(meters)
        finally:
            for meter in meters:
                meter.demands.remove(demand)

    async def _renew(self, meters: Sequence[Meter]) -> None:
        for meter in meters:
            meter.schedule_renewal()
        await self._ledger.renew_leases()
        self._table.advance(meters)

    async def _send_recall(self) -> None:
        scopes, self._recalled_scopes = self._recalled_scopes, set()
        await self._peers.rpc.call(_RECALL, list(scopes), caller="leases")

    async def _answer_recall(self, scopes: list[str]) -> bool:
        self._table.recall(scopes)
        await self._ledger.renew_leases()
        return True

    def _sweep(self, count: int) -> None:
        # In an outage, an idle lease is all that its tenant could be served from.
        is_down = self._ledger.is_failing or self._peers.changes.failing
        self._table.sweep(count, returns_leases=not is_down)


def _output_estimate(meters: Sequence[Meter], prompt_tokens: int, max_output_tokens: int) -> int:
    """The output tokens to reserve.

    It never makes a request larger than a limit, which would refuse it for ever.
    """
    estimate = min(max_output_tokens, OUTPUT_STEP_TOKENS)
    for meter in meters:
        if meter.tokens.limit is not None:
            estimate = max(0, min(estimate, meter.tokens.limit - prompt_tokens))
        estimate = int(min(estimate, max(1, meter.free_budget_tokens() - prompt_tokens)))
    return estimate


def _denials(meters: Sequence[Meter], demand: LeaseDemand, prompt_tokens: int) -> list[Denial]:
    estimate = demand.tokens - prompt_tokens
    denials = [each for meter in meters for each in wording.denials(meter, prompt_tokens, estimate)]
    return denials or [wording.not_leased(meter) for meter in meters if not meter.covers(demand)]


def _severity(denial: Denial) -> tuple[float, bool]:
    """The key that picks which denial to report.

    A caller who can run nothing is told so first, since a shorter prompt is no remedy.
    """
    seconds = math.inf if denial.retry_seconds is None else denial.retry_seconds
    return seconds, denial.reason is not DenialReason.PROMPT_TOO_LARGE


def _tightest(allowances: Iterable[Allowance | None]) -> Allowance | None:
    return min(filter(None, allowances), key=lambda each: each.remaining, default=None)
