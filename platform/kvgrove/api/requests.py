"""A tenant's view of its own recent requests."""

from litestar import get

from kvgrove.api.context import HttpRequest, caller_of, gateway_of
from kvgrove.intake.records import RequestRecord
from kvgrove.intake.refusal import Cause, Refusal, shown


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
