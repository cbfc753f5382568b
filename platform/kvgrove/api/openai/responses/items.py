"""The items of a conversation: as clients send them, as they are stored, and as they are listed."""

import secrets
from typing import Any, Literal

from msgspec import Struct

from kvgrove.api.fields.cache_hints import Breakpoint
from kvgrove.api.fields.images import image_text
from kvgrove.api.http.body import convert, not_supported
from kvgrove.api.openai.responses.ids import ITEM_PREFIXES
from kvgrove.gateway.refusal import invalid, shown
from kvgrove_tenants.directory.config import TenantConfig

_TEXT_TYPES = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_MAX_ID_CHARS = 256


class ContentPart(Struct, gc=False, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    prompt_cache_breakpoint: Breakpoint | None = None
    dropped_image: bool = False  # `text` is the placeholder for an image


class _Item(Struct, kw_only=True, gc=False, omit_defaults=True):
    id: str | None = None


class MessageItem(_Item, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentPart] | None = None


class CallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str | None = None


class CallOutputItem(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[ContentPart] | None


class ReasoningItem(_Item, tag="reasoning"):
    summary: list[ContentPart] | None = None
    content: list[ContentPart] | None = None


class Reference(Struct, tag="item_reference"):
    id: str


Item = MessageItem | CallItem | CallOutputItem | ReasoningItem

_SHAPES: dict[str, type[Item] | type[Reference]] = {
    "message": MessageItem,
    "function_call": CallItem,
    "function_call_output": CallOutputItem,
    "reasoning": ReasoningItem,
    "item_reference": Reference,
}


def read_item(given: dict[str, Any], path: str, config: TenantConfig) -> Item | Reference:
    """Every part of the result is text."""
    kind = given.get("type") or (
        "item_reference" if "id" in given and "role" not in given else "message"
    )
    if not isinstance(kind, str) or kind not in _SHAPES:
        raise not_supported(f"{path}.type", f"An item of the type {shown(kind)}")
    item: Item | Reference = convert(given | {"type": kind}, _SHAPES[kind], path)
    for field in ("content", "output", "summary"):
        if isinstance(parts := getattr(item, field, None), list):
            for index, part in enumerate(parts):
                _make_text(part, f"{path}.{field}[{index}]", config)
    return item


def _make_text(part: ContentPart, path: str, config: TenantConfig) -> None:
    part.dropped_image = part.type == "input_image"
    if part.dropped_image:
        part.text, part.type = image_text(path, part.type, config), "input_text"
    elif part.type == "refusal":
        part.text, part.refusal, part.type = part.refusal or "", None, "output_text"
    elif part.type not in _TEXT_TYPES:
        raise not_supported(path, f"Content of the type {shown(part.type)}")
    elif part.text is None:
        raise invalid(f"{path}.text", "is missing")


def parts_of(content: str | list[ContentPart] | None) -> list[ContentPart]:
    return [ContentPart("input_text", content)] if isinstance(content, str) else content or []


def identify(items: list[Item]) -> None:
    """Give each item an id of its own, since a listing is paged by them."""
    taken: set[str] = set()
    for item in items:
        if not item.id or item.id in taken or len(item.id) > _MAX_ID_CHARS:
            item.id = f"{ITEM_PREFIXES[str(item.__struct_config__.tag)]}_{secrets.token_hex(12)}"
        taken.add(item.id)


def listed(item: Item) -> dict[str, Any]:
    """The item in the full form that clients expect back."""
    head = {"id": item.id, "type": item.__struct_config__.tag, "status": "completed"}
    match item:
        case MessageItem(role="assistant"):
            more: dict[str, Any] = {"annotations": [], "logprobs": []}
            content = [part | more for part in _listed_parts("output_text", item.content)]
            return head | {"role": item.role, "content": content}
        case MessageItem():
            return head | {"role": item.role, "content": _listed_parts("input_text", item.content)}
        case CallItem():
            call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments or ""}
            return head | call
        case CallOutputItem():
            given = item.output or ""
            output = given if isinstance(given, str) else _listed_parts("input_text", given)
            return head | {"call_id": item.call_id, "output": output}
        case ReasoningItem():
            return head | {
                "summary": _listed_parts("summary_text", item.summary),
                "content": _listed_parts("reasoning_text", item.content),
            }


def _listed_parts(kind: str, content: str | list[ContentPart] | None) -> list[dict[str, Any]]:
    return [{"type": kind, "text": part.text} for part in parts_of(content)]
