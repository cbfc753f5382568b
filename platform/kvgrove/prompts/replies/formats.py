"""How a model writes calls and reasoning, as its template shows, and what one reply may hold."""

import re
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from kvgrove.prompts.conversation import Conversation, Message, Tool, ToolCall
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.renderer import Renderer
from kvgrove.reply_parser.shape import CallFormat, ReplyShape, ThinkTags


class ModelFormat(Struct, frozen=True):
    calls: CallFormat | None  # None is a format that cannot be read
    tags: ThinkTags = ThinkTags()
    reasons: bool = False


_CALL_PATTERNS = {
    CallFormat.HERMES: r'<tool_call>\s*\{\s*"(name|arguments)"',
    CallFormat.MISTRAL_ARRAY: r'\[TOOL_CALLS\]\s*\[\s*\{\s*"name"',
    CallFormat.MISTRAL_ARGS: r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
    CallFormat.LLAMA: r'\{"name": "probe", "parameters": \{"city"',
}
_QUESTION = Message("user", "Hello")


def probe(renderer: Renderer) -> ModelFormat:
    """See how the template writes a call and a thought of the model's own."""
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
    tools = (Tool("probe", "Looks", schema),)
    call = ToolCall("a1b2c3d4e", "probe", '{"city": "Oslo"}')
    turns = [
        _QUESTION,
        Message("assistant", "", (call,), reasoning="Hm"),
        Message("tool", "Rain", tool_call_id=call.id),
    ]
    text = ""
    for conversation in (Conversation([_QUESTION]), Conversation(turns, tools)):
        with suppress(PromptError):
            text += renderer.render_text(conversation)
    calls = next((form for form, seen in _CALL_PATTERNS.items() if re.search(seen, text)), None)
    for tags in (ThinkTags(), ThinkTags("[THINK]", "[/THINK]")):
        # A model whose template drops all reasoning still has a token for it.
        pieces = [renderer.decode([token_id]) for token_id in renderer.text(tags.closer)]
        if tags.opener in text or tags.closer in pieces:
            return ModelFormat(calls, tags, reasons=True)
    return ModelFormat(calls)


def reply_shape(model: ModelFormat, conversation: Conversation, prompt_end: str) -> ReplyShape:
    """`prompt_end` is the text of the prompt's last tokens."""
    tags, choice = model.tags, conversation.tool_choice
    begun = conversation.messages[-1].content if conversation.continues_last else ""
    reasoning: Literal["absent", "possible", "open"] = "possible"
    if prompt_end.rstrip().endswith(tags.opener) or (
        begun.lstrip().startswith(tags.opener) and tags.closer not in begun
    ):
        reasoning = "open"
    elif begun or prompt_end.rstrip().endswith(tags.closer):
        reasoning = "absent"
    names = choice.names or [tool.name for tool in conversation.tools]
    is_named = choice.mode == "required" and len(choice.names) == 1
    return ReplyShape(
        tags=tags,
        reasoning=reasoning,
        continues=bool(begun),
        # Under a grammar, any model can write this format.
        calls=model.calls or CallFormat.HERMES,
        names=frozenset(() if choice.mode == "none" else names),
        strict_names=frozenset(tool.name for tool in conversation.tools if tool.strict),
        parallel=choice.parallel and not is_named,
        calls_follow_text=conversation.json_format is None,
    )
