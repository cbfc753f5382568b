"""Turns a system prompt and turns of content blocks into the messages that a template reads."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec
from msgspec.structs import replace

from kvgrove.api.anthropic import signatures
from kvgrove.api.anthropic.body import Block, Turn
from kvgrove.api.fields.cache_hints import longest
from kvgrove.api.fields.images import image_text
from kvgrove.api.http.body import not_supported
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.prompts.conversation import Message, Role, ToolCall, join_blocks
from kvgrove_tenants.directory.config import TenantConfig

# Claude Code opens its system prompt with this line, and it differs in every request.
_BILLING_LINE = "x-anthropic-billing-header:"
_BETWEEN_TURNS = "\n\n"
_PLACES = {
    "tool_result": "a user's turn",
    "tool_use": "an assistant's turn",
    "thinking": "an assistant's turn",
    "redacted_thinking": "an assistant's turn",
}


def neutral_messages(
    system: str | list[Block], turns: list[Turn], config: TenantConfig
) -> list[Message]:
    messages = [*_system(system, "system", "system", config)]
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
    placed = [
        (f"messages[{at}]", turn)
        for at, turn in enumerate(turns)
        if turn.clear_at != "next_user_message" or turn.role != "system" or at > last_user
    ]
    for role, group in groupby(placed, lambda pair: pair[1].role):
        run = list(group)
        if role == "system":
            for source, turn in run:
                messages += _system(turn.content, source, f"{source}.content", config)
        elif role == "user":
            messages += _user(run, config)
        else:
            messages.append(_assistant(run, config))
    return messages


class _Draft:
    """One message, from the turns in a row that have its role."""

    def __init__(self) -> None:
        self._source = ""
        self._lease_seconds: float | None = None
        self._dropped_images = 0
        self._texts: dict[str, list[str]] = {}  # by turn
        self._unmarked: dict[str, list[str]] = {}  # those after the last marker

    def add(self, source: str, block: Block, text: str = "") -> None:
        self._source = self._source or source
        if block.cache_control:
            self._lease_seconds = longest([self._lease_seconds, block.cache_control.seconds])
            self._unmarked = {}
        elif text and self._lease_seconds is not None:
            self._unmarked.setdefault(source, []).append(text)
        if block.type == "image":
            self._dropped_images += 1
        if text:
            self._texts.setdefault(source, []).append(text)

    def message(self, role: Role) -> Message:
        return Message(
            role,
            _joined(self._texts),
            lease_seconds=self._lease_seconds,
            source=self._source,
            dropped_images=self._dropped_images,
            unmarked_chars=len(_joined(self._unmarked)),
        )


def _joined(texts_by_turn: dict[str, list[str]]) -> str:
    return _BETWEEN_TURNS.join(map(join_blocks, texts_by_turn.values()))


def _system(
    content: str | list[Block] | None, source: str, path: str, config: TenantConfig
) -> Iterator[Message]:
    draft = _Draft()
    for at, block in _blocks(content, path):
        text = _text(block, at, config)
        draft.add(
            source, block, text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text
        )
    message = draft.message("system")
    if message.content:
        yield message


def _user(run: Iterable[tuple[str, Turn]], config: TenantConfig) -> list[Message]:
    """Results come first, since templates expect them straight after their calls."""
    draft, results = _Draft(), []
    for source, turn in run:
        for at, block in _blocks(turn.content, f"{source}.content"):
            if block.type == "tool_result":
                results.append(_result(block, source, at, config))
            else:
                draft.add(source, block, _text(block, at, config))
    message = draft.message("user")
    if results and not message.content:
        return results
    return [*results, message]


def _result(block: Block, source: str, path: str, config: TenantConfig) -> Message:
    if isinstance(block.content, dict):
        raise invalid(f"{path}.content", "must be a string or a list of blocks")
    if block.status not in (None, "completed", "failed"):
        raise not_supported(f"{path}.status", f"A result with the status {shown(block.status)}")
    draft = _Draft()
    # No template has a place for the flag, and the model must know that its call failed.
    draft.add(source, block, "Error: " if block.is_error or block.status == "failed" else "")
    for at, part in _blocks(block.content, f"{path}.content"):
        draft.add(source, part, _text(part, at, config))
    call_id = _required(block.tool_use_id, f"{path}.tool_use_id")
    return replace(draft.message("tool"), tool_call_id=call_id)


def _assistant(run: Iterable[tuple[str, Turn]], config: TenantConfig) -> Message:
    draft, calls, thoughts = _Draft(), [], []
    for source, turn in run:
        for at, block in _blocks(turn.content, f"{source}.content"):
            text = ""
            if block.type == "tool_use":
                calls.append(_call(block, at))
            elif block.type == "thinking":
                thoughts.append(block.thinking or signatures.carried(block.signature or ""))
            elif block.type != "redacted_thinking":  # which only Anthropic can read
                text = _text(block, at, config)
            draft.add(source, block, text)
    message = draft.message("assistant")
    return replace(message, tool_calls=tuple(calls), reasoning=join_blocks(thoughts))


def _call(block: Block, path: str) -> ToolCall:
    """Clients write an input anew, so it is spaced as models and templates space it."""
    given = bytes(block.input)
    if not given.startswith(b"{"):
        raise invalid(f"{path}.input", "must be an object")
    try:
        arguments = msgspec.json.format(given, indent=0).decode()
    except UnicodeDecodeError:
        raise invalid(f"{path}.input", "is not valid UTF-8") from None
    return ToolCall(
        _required(block.id, f"{path}.id"), _required(block.name, f"{path}.name"), arguments
    )


def _blocks(content: str | list[Block] | None, path: str) -> Iterator[tuple[str, Block]]:
    """Each block with its place. There is always one."""
    if isinstance(content, str) or not content:
        yield path, Block("text", text=content if isinstance(content, str) else "")
    else:
        yield from ((f"{path}[{at}]", block) for at, block in enumerate(content))


def _text(block: Block, path: str, config: TenantConfig) -> str:
    if block.type == "text":
        return _required(block.text, f"{path}.text")
    if block.type == "image":
        return image_text(path, block.type, config)
    if block.type in _PLACES:
        raise invalid(path, f"is a `{block.type}` block, which belongs in {_PLACES[block.type]}")
    raise not_supported(path, f"Content of the type {shown(block.type)}")


def _required(value: str | None, path: str) -> str:
    if value is None:
        raise invalid(path, "is required")
    return value
