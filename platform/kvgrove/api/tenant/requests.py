"""A tenant's view of its recent requests, and the operator's of all that are open."""

from litestar import delete, get

from kvgrove.api.http.context import OPERATE, READ, USAGE, HttpRequest, admin_of, caller_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.peers import OpenRequests, PeerQueries
from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove_tenants.directory.store import TenantStore


@get("/requests/{request_id:str}", opt=USAGE)
async def retrieve_request(request: HttpRequest) -> RequestRecord:
    request_id = request.path_params["request_id"]
    record = await part(request, PeerQueries).record(caller_of(request).tenant_id, request_id)
    if record is None:
        kept = part(request, Limits).records_per_tenant
        raise Refusal(
            Cause.NOT_FOUND,
            f"There is no record of the request {shown(request_id)}. Give the `x-request-id` of "
            f"one of this tenant's last {kept} admitted requests.",
        )
    return record


@get("/requests", opt=READ)
async def list_open_requests(request: HttpRequest) -> OpenRequests:
    return await part(request, PeerQueries).open_requests()


@delete("/requests/{request_id:str}", opt=OPERATE)
async def cancel_request(request: HttpRequest) -> None:
    request_id = request.path_params["request_id"]
    if (found := await part(request, PeerQueries).open_request(request_id)) is None:
        raise Refusal(Cause.NOT_FOUND, f"There is no open request {shown(request_id)}.")
    # The log comes first: while the database is down, no admin change goes unrecorded.
    details: dict[str, object] = {"tenant": found.tenant}
    await part(request, TenantStore).audit(admin_of(request), "request.cancel", request_id, details)
    await part(request, PeerQueries).cancel(request_id)


FEATURE = Feature(
    for_tenants={
        retrieve_request: Operation("Get a recent request's timings and cache use"),
    },
    for_admins={
        list_open_requests: Operation("List the requests that are open, oldest first"),
        cancel_request: Operation("Cancel an open request"),
    },
)
