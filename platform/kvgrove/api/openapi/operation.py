"""What the OpenAPI document says of a route, beyond what its handler's signature tells."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from litestar.handlers import HTTPRouteHandler
from msgspec import Struct

SESSION_HEADERS = ("x-session-id", "x-claude-code-session-id")


@dataclass(frozen=True, slots=True)
class Operation:
    summary: str
    body: type[Struct] | None = None
    example: dict[str, object] | None = None  # of the body
    query: type[Struct] | None = None
    headers: tuple[str, ...] = ()
    reply: object = None  # in place of the handler's return type
    text_type: str = ""  # a media type of replies that are not JSON


@dataclass(frozen=True, slots=True)
class Feature:
    """The routes of one feature, each with its entry in the document."""

    for_tenants: Mapping[HTTPRouteHandler, Operation] = field(default_factory=dict)  # under /v1
    for_admins: Mapping[HTTPRouteHandler, Operation] = field(default_factory=dict)  # under /admin


def inference(summary: str, body: type[Struct], reply: object, **fields: object) -> Operation:
    example = {"model": "MODEL", **fields}
    headers = ("x-deadline-seconds", *SESSION_HEADERS)
    return Operation(
        summary, body, example, headers=headers, reply=reply, text_type="text/event-stream"
    )
