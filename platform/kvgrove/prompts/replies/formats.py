"""Settles how a model writes calls and reasoning, and what one reply may hold."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.prompts.conversation import Conversation
from kvgrove.prompts.renderer import Renderer
from kvgrove.prompts.replies.parameter_types import parameter_types
from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove.reply_parser.table import HERMES, MISTRAL_THINK, THINK

_LAST_THINK_TAG = re.compile(r"<([\w:|]*think\w*)>\Z")


class ModelFormat(Struct, frozen=True):
    """The formats of one model's replies."""

    calls: CallFormat | None  # None is a format that cannot be read
    tags: ReasoningFormat = THINK
    reasons: bool = False


def probe(renderer: Renderer) -> ModelFormat:
    """The formats that the model's template, or else its vocabulary, shows."""
    if renderer.reasoning_format is not None:
        return ModelFormat(renderer.call_format, renderer.reasoning_format, reasons=True)
    for tags in (THINK, MISTRAL_THINK):
        # A model whose template drops all reasoning still has a token for it.
        if tags.closer in (renderer.decode([each]) for each in renderer.text(tags.closer)):
            return ModelFormat(renderer.call_format, tags, reasons=True)
    return ModelFormat(renderer.call_format)


def reply_shape(model: ModelFormat, conversation: Conversation, prompt_end: str) -> ReplyShape:
    """`prompt_end` is the text of the prompt's last tokens."""
    tags, choice = model.tags, conversation.tool_choice
    begun = conversation.messages[-1].content if conversation.continues_last else ""
    prompt_end = prompt_end.rstrip()
    if not begun and not prompt_end.endswith(tags.opener):
        tags = _with_variant_tag(tags, prompt_end)
    is_in_answer = bool(tags.answer_opener) and prompt_end.endswith(tags.answer_opener)
    reasoning: Literal["absent", "possible", "open"] = "possible"
    if prompt_end.endswith(tags.opener) or (
        begun.lstrip().startswith(tags.opener) and tags.closer not in begun
    ):
        reasoning = "open"
    elif begun or is_in_answer or prompt_end.endswith(tags.closer):
        reasoning = "absent"
    names = frozenset(choice.names or [tool.name for tool in conversation.tools])
    if choice.mode == "none":
        names = frozenset()
    calls = model.calls or HERMES
    typed_tools = conversation.tools if calls.arguments == "tags" else ()
    is_named = choice.mode == "required" and len(choice.names) == 1
    return ReplyShape(
        tags=tags,
        reasoning=reasoning,
        continues=bool(begun) or is_in_answer,
        calls=calls,
        names=names,
        strict_names=frozenset(tool.name for tool in conversation.tools if tool.strict),
        parameter_types={
            tool.name: parameter_types(tool.parameters)
            for tool in typed_tools
            if tool.name in names
        },
        parallel=choice.parallel and not is_named,
        calls_follow_text=conversation.json_format is None,
    )


def _with_variant_tag(tags: ReasoningFormat, prompt_end: str) -> ReasoningFormat:
    """Some templates have a tag for each effort, such as `<think_fast>` beside `<think>`."""
    found = _LAST_THINK_TAG.search(prompt_end)
    if found and found[0].startswith(tags.opener[:-1]):
        return replace(tags, opener=found[0], closer=f"</{found[1]}>")
    return tags
