"""Tells observers of each HTTP call when it has ended. Nothing in a `Call` is a client's text."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from http import HTTPMethod

from litestar.types import ASGIApp, Message, Receive, Scope, Send
from msgspec import structs

from kvgrove.gateway.insight.records import RecordBook, RequestRecord

_POLLED_PATHS = ("/live", "/health", "/metrics")


@dataclass(frozen=True, slots=True)
class Call:
    request_id: str
    method: str
    route: str  # as it is declared, without the ids in it; empty if there is none
    status: int  # 0 if the client left before the answer
    started_at: float  # a `time.time()`
    seconds: float
    tenant: str | None
    record: RequestRecord | None
    traceparent: str

    def facts(self) -> dict[str, str | int | float]:
        facts = {"request_id": self.request_id, "tenant": self.tenant}
        if (record := self.record) is None:
            return _present(facts)
        names = ("replica", "error_code", "prompt_tokens", "output_tokens")
        facts |= {"outcome": record.status, **{name: getattr(record, name) for name in names}}
        if record.cache is not None:
            names = ("cached_tokens", "computed_tokens", "miss_reason", "lost_tokens")
            facts |= {name: getattr(record.cache, name) for name in names}
        return _present(facts | (structs.asdict(record.timings) if record.timings else {}))


CallObserver = Callable[[Call], None]


def observed(app: ASGIApp, records: RecordBook, observers: Sequence[CallObserver]) -> ASGIApp:
    async def observing(scope: Scope, receive: Receive, send: Send) -> None:
        status, started_at, began = 0, time.time(), time.monotonic()
        method = scope.get("method")

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            return send(message)

        try:
            await app(scope, receive, send_and_note)
        finally:
            if status != 200 or scope["path"] not in _POLLED_PATHS:
                request_id, caller = scope["state"]["request_id"], scope["state"].get("caller")
                call = Call(
                    request_id,
                    str(method) if method in HTTPMethod.__members__ else "OTHER",
                    scope.get("path_template", ""),
                    status,
                    started_at,
                    time.monotonic() - began,
                    caller.tenant_name if caller else None,
                    records.find(caller.tenant_id, request_id) if caller else None,
                    dict(scope["headers"]).get(b"traceparent", b"").decode("latin-1"),
                )
                for observer in observers:
                    observer(call)

    return observing if observers else app


def log_call(call: Call) -> None:
    fields = {"method": call.method, "route": call.route, "status": call.status}
    fields |= {"duration_ms": round(call.seconds * 1000, 3), **call.facts()}
    logging.getLogger("kvgrove.requests").info("request", extra={"fields": fields})


def _present(facts: dict[str, str | None]) -> dict[str, str | int | float]:
    return {name: value for name, value in facts.items() if value is not None}
