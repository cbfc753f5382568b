"""Whose budget a request counts against, and in which month. These strings are stored."""

import time
from functools import lru_cache

from kvgrove_tenants.usage.entry import UsageEntry

END_USER_PREFIX = "user:"
Budget = tuple[str, str]  # a scope and a month


def tenant_scope(tenant_id: str) -> str:
    return f"tenant:{tenant_id}"


def key_scope(key_id: str) -> str:
    return f"key:{key_id}"


def end_user_scope(tenant_id: str, end_user: str) -> str:
    """An end user's scope. `end_user` is the keyed hash, never the client's text."""
    return f"{END_USER_PREFIX}{tenant_id}:{end_user}"


def month_of(unix_seconds: float) -> str:
    """The UTC month, such as "2026-12". Months sort as text."""
    return _month_of_day(unix_seconds // 86_400)


@lru_cache(maxsize=8)
def _month_of_day(day: float) -> str:
    moment = time.gmtime(day * 86_400)
    return f"{moment.tm_year:04}-{moment.tm_mon:02}"


def budgets_of(entry: UsageEntry) -> list[Budget]:
    """Each scope and month that the entry counts against."""
    scopes = [tenant_scope(entry.tenant_id), key_scope(entry.key_id)]
    if entry.end_user:
        scopes.append(end_user_scope(entry.tenant_id, entry.end_user))
    month = month_of(entry.ended_at)
    return [(scope, month) for scope in scopes]
