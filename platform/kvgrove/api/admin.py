"""The operator's view of the audit log."""

from litestar import get

from kvgrove.api.admin_input import read_query
from kvgrove.api.context import READ, HttpRequest, gateway_of
from kvgrove.api.feature import Feature
from kvgrove.api.operation import Operation
from kvgrove_tenants.audit import AuditEntry, AuditQuery
from kvgrove_tenants.paging import Page


@get("/audit", opt=READ)
async def list_audit_entries(request: HttpRequest) -> Page[AuditEntry]:
    return await gateway_of(request).store.log.page(read_query(request, AuditQuery))


FEATURE = Feature(
    for_admins={
        list_audit_entries: Operation("List admin changes, newest first", query=AuditQuery),
    },
)
