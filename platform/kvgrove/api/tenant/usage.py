"""Usage reports, for a tenant and for the operator, and the export of single requests."""

import asyncio
import time
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any, Literal

from litestar import Response, get
from msgspec import Meta, Struct, structs

from kvgrove.api.admin.input import read_query
from kvgrove.api.http.context import READ, USAGE, HttpRequest, caller_of, caller_ref_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.admission.metering import Metering
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove_tenants.db.paging import bad_cursor
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.quotas.status import QuotaStatus
from kvgrove_tenants.usage import reports
from kvgrove_tenants.usage.batches import day_of
from kvgrove_tenants.usage.export import RequestUsage, UsagePage, export_page
from kvgrove_tenants.usage.ledger import Ledger
from kvgrove_tenants.usage.reports import GROUP_FIELDS, Grouping, UsageReport
from kvgrove_tenants.usage.spreadsheet import as_csv

_MAX_CURSOR_DIGITS = 18  # what a 64-bit column always holds


class ReportQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    start: date | None = None
    end: date | None = None
    group_by: Annotated[str, Meta(description="Any of tenant,key,day,outcome.")] = ""
    format: Literal["json", "csv"] = "json"


class ExportQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cursor: Annotated[str, Meta(description="The `next_cursor` of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    tenant: str | None = None
    format: Literal["json", "csv"] = "json"


class OwnUsage(UsageReport, kw_only=True):
    limits: QuotaStatus


@get("/usage", opt={**USAGE, "while_suspended": True})
async def retrieve_own_usage(request: HttpRequest) -> Response[OwnUsage | bytes]:
    caller, query = caller_of(request), read_query(request, ReportQuery)
    groups = _groups(query, "day")
    report = await _report(request, query, groups, caller.tenant_id)
    if query.format == "csv":
        return await _csv(reports.columns(groups), report.data)
    caller = caller_ref_of(request).require(while_suspended=True)
    limits = await part(request, Metering).quotas.status(caller)
    return Response(OwnUsage(**structs.asdict(report), limits=limits))


@get("/tenants/{name:str}/usage", opt=READ)
async def retrieve_tenant_usage(request: HttpRequest) -> Response[UsageReport | bytes]:
    tenant_id = await part(request, TenantStore).tenant_id(request.path_params["name"])
    return await _admin_report(request, "day", tenant_id)


@get("/usage", opt=READ)
async def retrieve_usage(request: HttpRequest) -> Response[UsageReport | bytes]:
    return await _admin_report(request, "tenant", None)


@get("/usage/requests", opt=READ)
async def export_usage(request: HttpRequest) -> Response[UsagePage | bytes]:
    query = read_query(request, ExportQuery)
    cursor = query.cursor or "0"
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) <= _MAX_CURSOR_DIGITS):
        raise bad_cursor()
    store = part(request, TenantStore)
    tenant_id = None if query.tenant is None else await store.tenant_id(query.tenant)
    ledger = part(request, Ledger)
    await ledger.flush()
    page = await export_page(ledger.database, int(cursor), query.limit, tenant_id)
    if query.format == "json":
        return Response(page)
    response = await _csv(RequestUsage.__struct_fields__, page.data)
    response.set_header("x-next-cursor", page.next_cursor)
    return response


async def _admin_report(
    request: HttpRequest, default_group: Grouping, tenant_id: str | None
) -> Response[UsageReport | bytes]:
    query = read_query(request, ReportQuery)
    groups = _groups(query, default_group)
    report = await _report(request, query, groups, tenant_id)
    if query.format == "csv":
        return await _csv(reports.columns(groups), report.data)
    return Response(report)


async def _report(
    request: HttpRequest, query: ReportQuery, groups: list[Grouping], tenant_id: str | None
) -> UsageReport:
    end = query.end or day_of(time.time())
    start = query.start or end.replace(day=1)
    if start > end:
        raise invalid("start", f"is {start}, which is after `end`, {end}")
    ledger = part(request, Ledger)
    await ledger.flush()
    try:
        return await reports.usage_report(ledger.database, start, end, groups, tenant_id)
    except reports.ReportTooLarge as error:
        raise Refusal(Cause.INVALID_VALUE, str(error), "group_by") from error


def _groups(query: ReportQuery, default: Grouping) -> list[Grouping]:
    names = [name.strip() for name in (query.group_by or default).split(",")]
    for name in names:
        if name not in GROUP_FIELDS:
            raise invalid("group_by", f"takes any of {','.join(GROUP_FIELDS)}; got {shown(name)}")
    return [group for group in GROUP_FIELDS if group in names]


async def _csv(columns: Sequence[str], rows: Sequence[Struct]) -> Response[Any]:
    return Response(await asyncio.to_thread(as_csv, columns, rows), media_type="text/csv")


def _reporting(summary: str, query: type[Struct] = ReportQuery) -> Operation:
    return Operation(summary, query=query, text_type="text/csv")


FEATURE = Feature(
    for_tenants={
        retrieve_own_usage: _reporting("Get the caller's usage and limits"),
    },
    for_admins={
        retrieve_tenant_usage: _reporting("Get a tenant's usage"),
        retrieve_usage: _reporting("Get all tenants' usage"),
        export_usage: _reporting("Export the usage of single requests", ExportQuery),
    },
)
