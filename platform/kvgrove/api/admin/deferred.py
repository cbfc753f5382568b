"""The reply to a revocation or suspension that the database has not stored yet."""

from litestar import Response
from litestar.types import ExceptionHandlersMap
from msgspec import Struct

from kvgrove.api.http.context import HttpRequest
from kvgrove_tenants.directory.revocations import NotStoredYet


class Deferred(Struct):
    stored: bool = False
    message: str = (
        "The database is unavailable. The change is in force on this gateway, also after a "
        "restart, and is stored as soon as the database answers. Until then, repeat the call on "
        "each other gateway."
    )


def _accepted(_request: HttpRequest, _error: Exception) -> Response[Deferred]:
    return Response(Deferred(), status_code=202)


# The `exception_handlers` of a route that may answer so.
MAY_DEFER: ExceptionHandlersMap = {NotStoredYet: _accepted}
