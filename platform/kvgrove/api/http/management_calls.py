"""Limits how many of a tenant's management calls run at once.

Reports, purges, sessions and stored responses use no quota, but they use the database's few
connections and the workers' time between steps, which all tenants share.
"""

import asyncio
from collections import Counter
from typing import cast

from litestar.types import ASGIApp, Receive, Scope, Send

from kvgrove.api.http.context import Connection
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal

_HOLDER = "management_tenant_id"  # in the scope's state, while the call runs


class ManagementCalls:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._open_calls: Counter[str] = Counter()  # by tenant, running or waiting
        self._slots: dict[str, asyncio.Semaphore] = {}

    async def enter(self, scope: Scope, tenant_id: str) -> None:
        """Wait for a slot, which `releasing` gives back. Raises `Refusal` if too many wait."""
        if self._open_calls[tenant_id] >= self._limits.open_management_calls:
            raise Refusal(
                Cause.QUEUE_FULL,
                f"This tenant has {self._open_calls[tenant_id]} calls waiting, apart from "
                "inference. Try again shortly.",
            )
        if tenant_id not in self._slots:
            self._slots[tenant_id] = asyncio.Semaphore(self._limits.running_management_calls)
        self._open_calls[tenant_id] += 1
        try:
            await self._slots[tenant_id].acquire()
        except BaseException:
            self._leave(tenant_id)
            raise
        scope["state"][_HOLDER] = tenant_id

    def releasing(self, app: ASGIApp) -> ASGIApp:
        async def released(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await app(scope, receive, send)
            finally:
                if (tenant_id := scope["state"].pop(_HOLDER, None)) is not None:
                    self._slots[tenant_id].release()
                    self._leave(tenant_id)

        return released

    def _leave(self, tenant_id: str) -> None:
        self._open_calls[tenant_id] -= 1
        if not self._open_calls[tenant_id]:
            del self._open_calls[tenant_id], self._slots[tenant_id]


def is_management_call(scope: Scope) -> bool:
    """Every other POST runs or tokenises a prompt, under the tenant's quotas."""
    return scope.get("method") != "POST" or scope["path_template"] == "/v1/cache/purge"


def management_calls_of(connection: Connection) -> ManagementCalls:
    return cast(ManagementCalls, connection.app.state["management_calls"])
