"""Reserves a prepared request's quota, and says a denial in the terms of a refusal."""

import asyncio

from kvgrove.cluster.fleet import Fleet
from kvgrove.gateway.caller_ref import Standing
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.gateway.refusal import Cause, Refusal, TooLong
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.quotas.book import Quotas
from kvgrove_tenants.quotas.claim import discounted
from kvgrove_tenants.quotas.denial import Denial, Obstacle
from kvgrove_tenants.quotas.reservation import Reservation
from kvgrove_tenants.quotas.status import Rates

# A client that hangs up and sends again at once may be heard in the other order.
_HANG_UP_SECONDS = 0.02
_CAUSES = {Obstacle.BUDGET_SPENT: Cause.BUDGET_SPENT, Obstacle.NO_DATABASE: Cause.STORE_FAILED}


async def reserve(
    quotas: Quotas,
    fleet: Fleet,
    standing: Standing,
    end_user: str,
    prepared: PreparedRequest,
) -> tuple[Caller, Reservation, list[int]]:
    """Also returns the caller as admitted, and each prompt's tokens that were taken for cached.

    Nothing is awaited once the reservation is made, so a cancellation cannot lose it.
    """
    cached = [0] * len(prepared.prompts)
    may_ask_cache = may_wait = True

    def prompt_cost(caller: Caller) -> int:
        return discounted(prepared.prompt_tokens, sum(cached), caller.terms.cached_token_discount)

    while True:
        try:
            caller, reservation = await quotas.reserve(
                standing.require, end_user, prompt_cost, prepared.max_output_tokens
            )
            return caller, reservation, cached
        except Denial as denial:
            caller = standing.require()
            if may_ask_cache and caller.terms.cached_token_discount and denial.about_tokens:
                may_ask_cache = False
                cached = await _cached_tokens(fleet, caller, prepared)
            elif may_wait and denial.obstacle is Obstacle.CONCURRENCY:
                may_wait = False
                await asyncio.sleep(_HANG_UP_SECONDS)
            else:
                rates = quotas.rates(caller, end_user)
                raise refusal_of(
                    denial, prepared.prompt_param, prompt_cost(caller), rates
                ) from None


def refusal_of(denial: Denial, prompt_param: str, prompt_tokens: int, rates: Rates) -> Refusal:
    if denial.obstacle is Obstacle.PROMPT_TOO_LARGE:
        return TooLong(str(denial), prompt_param, prompt_tokens, denial.most_tokens, rates=rates)
    cause = _CAUSES.get(denial.obstacle, Cause.RATE_LIMITED)
    return Refusal(cause, str(denial), retry_seconds=denial.retry_seconds, rates=rates)


async def _cached_tokens(fleet: Fleet, caller: Caller, prepared: PreparedRequest) -> list[int]:
    """The worker answers between two steps, so all the questions go together."""
    answers = await asyncio.gather(
        *(
            fleet.look_up(caller.tenant_id, prompt.caching, prompt.token_ids, prompt.route)
            for prompt in prepared.prompts
        )
    )
    return [answer.cached_tokens for answer in answers]
