"""A tenant's view of its recent requests, and the operator's of all that are open."""

from litestar import delete, get

from kvgrove.api.http.context import OPERATE, READ, HttpRequest, admin_of, caller_of, gateway_of
from kvgrove.api.openapi.feature import Feature
from kvgrove.api.openapi.operation import Operation
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.open_requests import OpenRequests
from kvgrove.gateway.refusal import Cause, Refusal, shown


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
    return await gateway_of(request).everywhere.open_requests()


@delete("/requests/{request_id:str}", opt=OPERATE)
async def cancel_request(request: HttpRequest) -> None:
    gateway = gateway_of(request)
    request_id = request.path_params["request_id"]
    if (found := await gateway.everywhere.open_request(request_id)) is None:
        raise Refusal(Cause.NOT_FOUND, f"There is no open request {shown(request_id)}.")
    # The log comes first: while the database is down, no admin change goes unrecorded.
    details: dict[str, object] = {"tenant": found.tenant}
    await gateway.store.audit(admin_of(request), "request.cancel", request_id, details)
    await gateway.everywhere.cancel(request_id)


FEATURE = Feature(
    for_tenants={
        retrieve_request: Operation("Get a recent request's timings and cache use"),
    },
    for_admins={
        list_open_requests: Operation("List the requests that are open, oldest first"),
        cancel_request: Operation("Cancel an open request"),
    },
)
