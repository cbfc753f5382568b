"""Answers HTTP while the database is checked and migrated, before there is a gateway.

That can take minutes, and a supervisor would kill a server whose /live did not answer.
"""

from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from kvgrove.api.http.context import speaks_anthropic, with_request_ids
from kvgrove.api.http.errors import anthropic_error_body, error_body
from kvgrove.gateway.refusal import Cause, Refusal


class OpeningApp:
    def __init__(self) -> None:
        self.app: ASGIApp | None = None  # once set, it gets every request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.app or _while_opening)(scope, receive, send)


@with_request_ids
async def _while_opening(scope: Scope, receive: Receive, send: Send) -> None:
    await _answer(scope)(scope, receive, send)


def _answer(scope: Scope) -> ASGIApp:
    if scope["path"] == "/live":
        return ASGIResponse(body=b'{"status":"live"}')
    refusal = Refusal(Cause.LOADING, "The server is opening its database.")
    if speaks_anthropic(scope):
        body = anthropic_error_body(refusal, scope["state"]["request_id"])
    else:
        body = error_body(refusal)
    return ASGIResponse(body=body, status_code=503, headers={"retry-after": "1"})
