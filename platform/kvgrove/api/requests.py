"""A tenant's view of its recent requests, and the operator's of all that are open."""

from litestar import delete, get

from kvgrove.api.admin_input import refuse_query
from kvgrove.api.context import READ, HttpRequest, admin_of, caller_of, gateway_of
from kvgrove.intake.everywhere import OpenRequests
from kvgrove.intake.records import RequestRecord
from kvgrove.intake.refusal import Cause, Refusal, shown


@get("/requests/{request_id:str}")
async def retrieve_request(request: HttpRequest) -> RequestRecord:
    gateway = gateway_of(request)
    request_id = request.path_params["request_id"]
    record = await gateway.everywhere.record(caller_of(request).tenant_id, request_id)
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
    return await gateway_of(request).everywhere.open_requests()


@delete("/requests/{request_id:str}", opt={"scope": "operate"})
async def cancel_request(request: HttpRequest) -> None:
    """Cancel an open request."""
    refuse_query(request)
    gateway = gateway_of(request)
    request_id = request.path_params["request_id"]
    if (found := await gateway.everywhere.open_request(request_id)) is None:
        raise Refusal(Cause.NOT_FOUND, f"There is no open request {shown(request_id)}.")
    # The log comes first: while the database is down, no admin change goes unrecorded.
    details: dict[str, object] = {"tenant": found.tenant}
    await gateway.store.audit(admin_of(request), "request.cancel", request_id, details)
    await gateway.everywhere.cancel(request_id)
