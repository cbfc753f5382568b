"""Folds items into messages. An assistant's reasoning, text and calls make one, as in a chat."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvgrove.api.fields.cache_hints import PromptCacheOptions, longest, unmarked_chars
from kvgrove.api.openai.responses.items import (
    CallItem,
    CallOutputItem,
    ContentPart,
    Item,
    MessageItem,
    ReasoningItem,
    parts_of,
)
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.prompts.conversation import Message, Role, ToolCall, join_blocks


@dataclass(slots=True)
class _Turn:
    role: Role
    source: str
    parts: list[ContentPart] = field(default_factory=list)
    thoughts: list[ContentPart] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""

    def takes(self, item: Item) -> bool:
        """Nothing may come between calls and their outputs, so all after a call joins its turn."""
        return self.role == "assistant" and (
            isinstance(item, CallItem) or bool(self.calls) or not self.parts
        )

    def message(self, cache_options: PromptCacheOptions | None) -> Message:
        breakpoints = [part.prompt_cache_breakpoint for part in self.parts]
        texts = [part.text or "" for part in self.parts]
        return Message(
            self.role,
            join_blocks(texts),
            tool_calls=tuple(self.calls),
            tool_call_id=self.call_id,
            reasoning=join_blocks(part.text or "" for part in self.thoughts),
            lease_seconds=longest(each.seconds(cache_options) for each in breakpoints if each),
            source=self.source,
            dropped_images=sum(part.dropped_image for part in self.parts),
            unmarked_chars=unmarked_chars(texts, breakpoints),
        )


def messages_of(
    items: Iterable[tuple[str, Item]], cache_options: PromptCacheOptions | None
) -> list[Message]:
    """The messages that items spell. Each item comes with its path in the client's body."""
    turns: list[_Turn] = []
    call_ids: set[str] = set()
    for source, item in items:
        role = _role(item)
        if not (role == "assistant" and turns and turns[-1].takes(item)):
            turns.append(_Turn(role, source))
        turn = turns[-1]
        match item:
            case MessageItem():
                turn.parts += parts_of(item.content)
            case ReasoningItem():
                turn.thoughts += item.content or item.summary or []
            case CallItem():
                turn.calls.append(ToolCall(item.call_id, item.name, item.arguments or "{}"))
                call_ids.add(item.call_id)
            case CallOutputItem():
                if item.call_id not in call_ids:
                    raise invalid(
                        f"{source}.call_id",
                        f"is {shown(item.call_id)}, and no `function_call` before it has that id. "
                        "Send the call too, or name its response in `previous_response_id`",
                    )
                turn.parts, turn.call_id = parts_of(item.output), item.call_id
    # Reasoning that another server encrypted has no text, and is no turn by itself.
    kept = (t for t in turns if t.role != "assistant" or t.parts or t.thoughts or t.calls)
    return [turn.message(cache_options) for turn in kept]


def _role(item: Item) -> Role:
    if isinstance(item, MessageItem):
        return "system" if item.role == "developer" else item.role
    return "tool" if isinstance(item, CallOutputItem) else "assistant"
