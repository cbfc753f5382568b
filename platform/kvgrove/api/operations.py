"""Every route's entry in the OpenAPI document."""

from msgspec import Struct

from kvgrove.api import reply_shapes as replies
from kvgrove.api.admin_keys import RevokeQuery
from kvgrove.api.admin_tenants import NewPlan, NewTenant, PlanChanges, TenantChanges
from kvgrove.api.chat import ChatBody
from kvgrove.api.completions import CompletionBody
from kvgrove.api.features import FEATURES
from kvgrove.api.operation import Operation, inference
from kvgrove.api.usage import ExportQuery, ReportQuery
from kvgrove_tenants.admin_keys import NewAdminKey
from kvgrove_tenants.audit import AuditQuery
from kvgrove_tenants.paging import PageQuery
from kvgrove_tenants.tenant_keys import KeyChanges, NewKey, Rotation


def _report(summary: str, query: type[Struct] = ReportQuery) -> Operation:
    return Operation(summary, query=query, text_type="text/csv")


# By the handler's name, which is also the `operationId` that generated clients depend on.
OPERATIONS = {
    **{name: each for feature in FEATURES for name, each in feature.operations.items()},
    "live": Operation("Whether the process answers", reply=replies.Probe),
    "health": Operation("Whether requests can be served", reply=replies.Probe),
    "retrieve_schema": Operation("This document"),
    "scrape": Operation("Prometheus metrics", text_type="text/plain"),
    "create_chat_completion": inference(
        "Complete a chat",
        ChatBody,
        replies.ChatCompletion,
        max_tokens=32,
        messages=[{"role": "user", "content": "Hello"}],
    ),
    "create_completion": inference(
        "Complete a prompt",
        CompletionBody,
        replies.Completion,
        max_tokens=32,
        prompt="Once upon a time",
    ),
    "list_models": Operation("List the served model's names", reply=replies.ModelList),
    "retrieve_model": Operation("Get the model by one of its names", reply=replies.Model),
    "retrieve_request": Operation("Get a recent request's timings and cache use"),
    "retrieve_own_usage": _report("Get the caller's usage and limits"),
    "create_tenant": Operation(
        "Create a tenant", NewTenant, {"name": "acme"}, headers=("Idempotency-Key",)
    ),
    "list_tenants": Operation("List tenants", query=PageQuery),
    "retrieve_tenant": Operation("Get a tenant"),
    "update_tenant": Operation(
        "Change a tenant; null restores its plan's value",
        TenantChanges,
        {"tokens_per_minute": "unlimited"},
    ),
    "delete_tenant": Operation("Delete a tenant and its keys"),
    "create_plan": Operation("Create a plan", NewPlan),
    "list_plans": Operation("List plans", query=PageQuery),
    "retrieve_plan": Operation("Get a plan"),
    "update_plan": Operation(
        "Change a plan, and with it its tenants", PlanChanges, {"requests_per_minute": 60}
    ),
    "delete_plan": Operation("Delete a plan that no tenant is on"),
    "create_key": Operation("Add a key to a tenant", NewKey),
    "list_keys": Operation("List a tenant's keys", query=PageQuery),
    "update_key": Operation("Change a key's name, expiry or quota", KeyChanges),
    "rotate_key": Operation("Give a key a new secret", Rotation, {"grace_seconds": 3600}),
    "revoke_key": Operation("Revoke a tenant's key"),
    "create_admin_key": Operation("Create an admin key", NewAdminKey),
    "list_admin_keys": Operation("List admin keys", query=PageQuery),
    "revoke_admin_key": Operation("Revoke an admin key", query=RevokeQuery),
    "list_audit_entries": Operation("List admin changes, newest first", query=AuditQuery),
    "list_open_requests": Operation("List the requests that are open, oldest first"),
    "cancel_request": Operation("Cancel an open request"),
    "retrieve_tenant_usage": _report("Get a tenant's usage"),
    "retrieve_usage": _report("Get all tenants' usage"),
    "export_usage": _report("Export the usage of single requests", ExportQuery),
}
