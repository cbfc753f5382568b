"""A tenant's view of its recent requests, and the operator's of all that are open."""

import time

from litestar import delete, get
from msgspec import Struct

from kvgrove.api.admin_input import refuse_query
from kvgrove.api.context import READ, HttpRequest, admin_of, caller_of, gateway_of
from kvgrove.intake.records import RequestRecord
from kvgrove.intake.refusal import Cause, Refusal, shown
from kvgrove.intake.ticket import Stage, Ticket


class OpenRequest(Struct, kw_only=True):
    id: str
    tenant: str
    key_id: str
    stage: Stage
    age_seconds: float
    deadline_seconds: float
    prompt_tokens: int | None  # known from admission on


class OpenRequests(Struct, kw_only=True):
    object: str = "list"
    data: list[OpenRequest]


@get("/requests/{request_id:str}")
async def retrieve_request(request: HttpRequest) -> RequestRecord:
    gateway = gateway_of(request)
    request_id = request.path_params["request_id"]
    record = gateway.records.find(caller_of(request).tenant_id, request_id)
    if record is None:
        raise Refusal(
            Cause.NOT_FOUND,
            f"There is no record of the request {shown(request_id)}. Give the `x-request-id` of "
            f"one of this tenant's last {gateway.limits.records_per_tenant} admitted requests.",
        )
    return record


@get("/requests", opt=READ)
async def list_open_requests(request: HttpRequest) -> OpenRequests:
    """List the requests that are being read, prepared, queued or run, oldest first."""
    refuse_query(request)
    tickets = gateway_of(request).tickets.values()
    return OpenRequests(data=[_described(ticket) for ticket in tickets if not ticket.ended])


@delete("/requests/{request_id:str}", opt={"scope": "operate"})
async def cancel_request(request: HttpRequest) -> None:
    """Cancel an open request."""
    refuse_query(request)
    gateway = gateway_of(request)
    request_id = request.path_params["request_id"]
    ticket = gateway.tickets.get(request_id)
    if ticket is None or ticket.ended:
        raise Refusal(Cause.NOT_FOUND, f"There is no open request {shown(request_id)}.")
    # The log comes first: while the database is down, no admin change goes unrecorded.
    details: dict[str, object] = {"tenant": ticket.caller.tenant_name}
    await gateway.store.audit(admin_of(request), "request.cancel", request_id, details)
    ticket.abort(Refusal(Cause.CANCELLED, "The operator cancelled the request."))


def _described(ticket: Ticket) -> OpenRequest:
    generation = ticket.generation
    return OpenRequest(
        id=ticket.id,
        tenant=ticket.caller.tenant_name,
        key_id=ticket.caller.key_id,
        stage=ticket.stage,
        age_seconds=round(time.monotonic() - ticket.received_at, 3),
        deadline_seconds=ticket.deadline_seconds,
        prompt_tokens=None if generation is None else generation.account.record.prompt_tokens,
    )
