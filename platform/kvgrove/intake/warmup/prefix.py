"""Finds the tokens that every request which begins with a warmup's prompt will begin with."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from kvgrove.intake.context_limit import ContextLimit
from kvgrove.intake.preparation import render
from kvgrove.intake.request import Prompt
from kvgrove.intake.warmup.script import WarmupPrompt
from kvgrove.prompts.renderer import Renderer
from kvgrove_radix.tokens import as_tokens, common_tokens
from kvgrove_tenants.callers import Caller

# The chat dialect's reading of a body, so that a warmup cannot differ from a request.
ReadChat = Callable[[bytes, Caller], Prompt]

# A turn's first characters may merge with the template's last ones into one token.
_NEXT_TEXTS = ("Hello", " 1", "\n\n{}", "\n?", "\t-")


def continuations(prompt: WarmupPrompt, caller: Caller, read_chat: ReadChat) -> Iterator[Prompt]:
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
    requests: Iterator[Prompt], renderer: Renderer, caller: Caller, context: ContextLimit
) -> list[int]:
    """Templates put tools and system text where they like, so only rendering can tell."""
    # A request's last token is computed even if it is cached.
    first, *others = (
        as_tokens(render(each, "messages", renderer, caller, context).token_ids[:-1])
        for each in requests
    )
    return first[: min(common_tokens(first.tobytes(), each.tobytes()) for each in others)].tolist()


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
