"""The operator's view of the audit log."""

from litestar import get

from kvgrove.api.admin.input import read_query
from kvgrove.api.http.context import READ, HttpRequest, gateway_of
from kvgrove.api.openapi.feature import Feature
from kvgrove.api.openapi.operation import Operation
from kvgrove_tenants.db.audit import AuditEntry, AuditQuery
from kvgrove_tenants.db.paging import Page


@get("/audit", opt=READ)
async def list_audit_entries(request: HttpRequest) -> Page[AuditEntry]:
    return await gateway_of(request).store.log.page(read_query(request, AuditQuery))


FEATURE = Feature(
    for_admins={
        list_audit_entries: Operation("List admin changes, newest first", query=AuditQuery),
    },
)
