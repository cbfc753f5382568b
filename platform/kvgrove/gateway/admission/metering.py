"""Takes requests and tokens from tenants' quotas, and turns a denial into a `Refusal`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.gateway.refusal import Cause, Refusal, TooLong
from kvgrove.gateway.state import ServerState
from kvgrove.gateway.usage import UsageCounter
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.quotas.denial import Denial, DenialReason
from kvgrove_tenants.quotas.limiter import Quotas
from kvgrove_tenants.quotas.reservation import Reservation, discounted
from kvgrove_tenants.quotas.status import Rates
from kvgrove_tenants.usage.ledger import Ledger

# A client that hangs up and sends again at once may be heard in the other order.
_HANG_UP_SECONDS = 0.02
_CAUSES = {
    DenialReason.BUDGET_SPENT: Cause.BUDGET_SPENT,
    DenialReason.NO_DATABASE: Cause.STORE_FAILED,
}
# The server's own state is the cause of these, and not the request.
_FREE_REFUSALS = (
    Cause.QUEUE_FULL,
    Cause.LOADING,
    Cause.DRAINING,
    Cause.ENGINE_FAILED,
    Cause.STORE_FAILED,
)


class Metering:
    """The gateway's side of quotas. Its methods raise `Refusal`."""

    def __init__(self, quotas: Quotas, ledger: Ledger, state: ServerState) -> None:
        self.quotas = quotas
        self.ledger = ledger
        self._state = state

    async def reserve(
        self, request_id: str, ref: CallerRef, prepared: PreparedRequest
    ) -> UsageCounter:
        """Reserve an inference request's quota, and return the counter that spends it.

        Nothing is awaited once the reservation is made, so a cancellation cannot lose it.
        """
        cached_tokens = [0] * len(prepared.prompts)
        may_ask_cache = may_wait = True

        def prompt_cost(caller: Caller) -> int:
            discount = caller.config.cached_token_discount
            return discounted(prepared.prompt_tokens, sum(cached_tokens), discount)

        while True:
            try:
                caller, reservation = await self.quotas.reserve(
                    ref.require, prepared.end_user, prompt_cost, prepared.max_output_tokens
                )
                break
            except Denial as denial:
                caller = ref.require()
                if may_ask_cache and caller.config.cached_token_discount and denial.about_tokens:
                    may_ask_cache = False
                    cached_tokens = await self._cached_tokens(caller, prepared)
                elif may_wait and denial.reason is DenialReason.CONCURRENCY:
                    may_wait = False
                    await asyncio.sleep(_HANG_UP_SECONDS)
                else:
                    rates = self.quotas.rates(caller, prepared.end_user)
                    tokens = prompt_cost(caller)
                    raise _refusal(denial, rates, prepared.prompt_param, tokens) from None
        return UsageCounter(
            request_id, ref, caller, prepared, cached_tokens, reservation, self.quotas, self.ledger
        )

    @asynccontextmanager
    async def one_request(self, ref: CallerRef) -> AsyncIterator[Rates]:
        """Charge the block as a request of no tokens, which holds a concurrency slot."""
        reservation = await self._reserve_request(ref)
        try:
            yield self.quotas.rates(ref.require(), "")
        finally:
            reservation.settle(0)

    async def require_request(self, ref: CallerRef) -> None:
        """Check that the quotas have a request left, without taking it."""
        reservation = await self._reserve_request(ref)
        reservation.withdraw()

    async def charge_refusal(self, ref: CallerRef, refusal: Refusal) -> None:
        """Take a request for costly work that was refused, unless the server was at fault."""
        if refusal.cause not in _FREE_REFUSALS:
            with suppress(Refusal):  # other requests have used up the quota meanwhile
                reservation = await self._reserve_request(ref)
                reservation.settle(0)

    async def _reserve_request(self, ref: CallerRef) -> Reservation:
        try:
            _, reservation = await self.quotas.reserve(ref.require, "", lambda caller: 0, 0)
        except Denial as denial:
            raise _refusal(denial, self.quotas.rates(ref.require(), ""), "", 0) from None
        return reservation

    async def _cached_tokens(self, caller: Caller, prepared: PreparedRequest) -> list[int]:
        """The worker answers between two steps, so all the questions go together."""
        look_ups = [
            self._state.fleet.look_up(caller.tenant_id, each.caching, each.token_ids, each.route)
            for each in prepared.prompts
        ]
        return [answer.cached_tokens for answer in await asyncio.gather(*look_ups)]


def _refusal(denial: Denial, rates: Rates, prompt_param: str, prompt_tokens: int) -> Refusal:
    if denial.reason is DenialReason.PROMPT_TOO_LARGE:
        return TooLong(str(denial), prompt_param, prompt_tokens, denial.most_tokens, rates=rates)
    cause = _CAUSES.get(denial.reason, Cause.RATE_LIMITED)
    return Refusal(cause, str(denial), retry_seconds=denial.retry_seconds, rates=rates)
