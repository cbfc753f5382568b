"""What the OpenAPI document says of a route, beyond what its handler's signature tells."""

from dataclasses import dataclass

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


def inference(summary: str, body: type[Struct], reply: object, **fields: object) -> Operation:
    example = {"model": "MODEL", **fields}
    headers = ("x-deadline-seconds", *SESSION_HEADERS)
    return Operation(
        summary, body, example, headers=headers, reply=reply, text_type="text/event-stream"
    )
