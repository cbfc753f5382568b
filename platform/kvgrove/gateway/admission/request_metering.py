"""Charges a request, and no tokens, for work that the gateway does without the model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvgrove.gateway.admission.reserving import refusal_of
from kvgrove.gateway.caller_ref import Standing
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.quotas.book import Quotas
from kvgrove_tenants.quotas.denial import Denial
from kvgrove_tenants.quotas.reservation import Reservation
from kvgrove_tenants.quotas.status import Rates

# The server's own state is the cause of these, and not the request.
_FREE_REFUSALS = (
    Cause.QUEUE_FULL,
    Cause.LOADING,
    Cause.DRAINING,
    Cause.ENGINE_FAILED,
    Cause.STORE_FAILED,
)


@asynccontextmanager
async def metered_request(quotas: Quotas, standing: Standing) -> AsyncIterator[Rates]:
    """Take one of the minute's requests, and hold a concurrency slot until the block ends."""
    reservation = await _reserve(quotas, standing)
    try:
        yield quotas.rates(standing.require(), "")
    finally:
        reservation.settle(0)


@asynccontextmanager
async def metered_refusal(quotas: Quotas, standing: Standing) -> AsyncIterator[None]:
    """For a costly admission: check first that a request is left, and take it if it is refused."""
    (await _reserve(quotas, standing)).withdraw()
    try:
        yield
    except Refusal as refusal:
        if refusal.cause not in _FREE_REFUSALS:
            with suppress(Refusal):  # other requests have used up the quota meanwhile
                (await _reserve(quotas, standing)).settle(0)
        raise


async def _reserve(quotas: Quotas, standing: Standing) -> Reservation:
    try:
        _, reservation = await quotas.reserve(standing.require, "", lambda caller: 0, 0)
    except Denial as denial:
        raise refusal_of(denial, "", 0, quotas.rates(standing.require(), "")) from None
    return reservation
