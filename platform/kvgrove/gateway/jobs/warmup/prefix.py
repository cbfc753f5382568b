"""Finds the tokens that every request which begins with a warmup's prompt will begin with."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from kvgrove.gateway.jobs.warmup.script import WarmupPrompt
from kvgrove.gateway.preparation.lengths import ContextLimit
from kvgrove.gateway.preparation.prepare import render
from kvgrove.prompts.conversation import Conversation, Rendered
from kvgrove.prompts.renderer import Renderer
from kvgrove_radix.tree.tokens import as_tokens, common_tokens
from kvgrove_tenants.directory.callers import Caller

# The chat dialect's reading of a body, so that a warmup cannot differ from a request.
ReadChat = Callable[[bytes, Caller], Conversation]

# A turn's first characters may merge with the template's last ones into one token.
_NEXT_TEXTS = ("Hello", " 1", "\n\n{}", "\n?", "\t-")


def continuations(
    prompt: WarmupPrompt, caller: Caller, read_chat: ReadChat
) -> Iterator[Conversation]:
    """Requests that begin with `prompt`, and then differ as early as they can."""
    system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    messages = [*system, *prompt.messages]
    for turns in _next_turns(messages[-1] if messages else {}):
        body = {
            "model": "warmup",
            "messages": [*messages, *turns],
            "tools": prompt.tools or None,
            "chat_template_kwargs": prompt.chat_template_kwargs or None,
        }
        yield read_chat(json.dumps(body, ensure_ascii=False).encode(), caller)


def common_prefix(
    prompt: WarmupPrompt,
    caller: Caller,
    read_chat: ReadChat,
    renderer: Renderer,
    context: ContextLimit,
) -> tuple[Conversation, Rendered]:
    """Templates put tools and system text where they like, so only rendering can tell."""
    first, *others = continuations(prompt, caller, read_chat)
    rendered = render(first, "messages", renderer, caller, context)
    # A request's last token is computed even if it is cached.
    common = as_tokens(rendered.token_ids[:-1])
    for other in others:
        tokens = as_tokens(render(other, "messages", renderer, caller, context).token_ids)
        del common[common_tokens(common.tobytes(), tokens.tobytes()) :]
    messages = first.messages[: len(prompt.messages) + (prompt.system is not None)]
    spans = [
        span
        for span in rendered.spans
        if span.stop <= len(common) and (span.kind == "tool" or span.index < len(messages))
    ]
    prefix = replace(rendered, token_ids=common.tolist(), spans=spans)
    return replace(first, messages=messages), prefix


def _next_turns(last: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    calls = last.get("tool_calls")
    if is_whole_request := last.get("role") in ("user", "tool"):
        yield []
    for text in _NEXT_TEXTS:
        question = {"role": "user", "content": text}
        if is_whole_request:
            yield [{"role": "assistant", "content": text}, question]
        elif calls and isinstance(calls, list):
            ids = [call.get("id") for call in calls if isinstance(call, dict)]
            yield [{"role": "tool", "tool_call_id": each, "content": text} for each in ids]
        else:
            yield [question]
