"""Limits a reply that the gateway keeps whole until its end, before any of it is computed."""

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Refusal, invalid
from kvgrove.gateway.request import InferenceRequest


def most_choice_tokens(request: InferenceRequest, limits: Limits) -> int:
    """The most tokens that each choice of a whole reply may have."""
    tokens = limits.reply_tokens
    if (alternatives := request.options.top_logprobs) is not None:
        tokens = min(tokens, limits.reply_logprobs // (1 + alternatives))
    return max(tokens // _choices(request), 1)


def reply_too_large(request: InferenceRequest, choice_tokens: int, limits: Limits) -> Refusal:
    tokens = _choices(request) * choice_tokens
    size, limit = f"{tokens} tokens", limits.reply_tokens
    if (alternatives := request.options.top_logprobs) is not None:
        size, limit = f"{tokens * (1 + alternatives)} logprobs", limits.reply_logprobs
    return invalid(
        request.spelt("max_tokens"),
        f"allows {size} in all choices together, and the limit for a reply that is sent whole is "
        f"{limit}. Lower it to {most_choice_tokens(request, limits)}, or ask for fewer choices "
        "or logprobs",
    )


def _choices(request: InferenceRequest) -> int:
    return len(request.prompts) * request.n
