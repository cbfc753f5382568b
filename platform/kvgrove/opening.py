"""Answers HTTP while the database is checked and migrated, before there is a gateway.

That can take minutes, and a supervisor would kill a server whose /live did not answer.
"""

from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from kvgrove.api.errors import error_body
from kvgrove.intake.refusal import Cause, Refusal


class OpeningApp:
    def __init__(self) -> None:
        self.app: ASGIApp | None = None  # once set, it gets every request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.app or _answer(scope["path"]))(scope, receive, send)


def _answer(path: str) -> ASGIApp:
    if path == "/live":
        return ASGIResponse(body=b'{"status":"live"}')
    body = error_body(Refusal(Cause.LOADING, "The server is opening its database."))
    return ASGIResponse(body=body, status_code=503, headers={"retry-after": "1"})
