"""The limits on a prompt's length, and on a reply that is kept whole until its end."""

from typing import NamedTuple

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Refusal, TooLong, invalid
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import ModelInfo

# Tokenising costs by the character, and a run of spaces has few tokens for its length. Any prompt
# may have this many characters, and more if the context is large enough.
_PROMPT_CHARS = 2**20
_CHARS_PER_CONTEXT_TOKEN = 16

_PIECE_CHARS = 16_384
# The most tokens that cutting a text, and tokenising the piece as a prompt, is taken to add.
_CUT_TOKENS = 16
# Text that fits the context is seldom longer than this for each token, and so is tokenised once.
_USUAL_BYTES_PER_TOKEN = 6
_SHORT_BYTES = 65_536


class ContextLimit(NamedTuple):
    """How long a request may get, and how to say why."""

    tokens: int  # prompt and output together
    statement: str  # opens a refusal; it has no full stop


def model_limit(info: ModelInfo) -> ContextLimit:
    statement = f"This model's maximum context length is {info.max_model_len} tokens"
    if info.context_tokens < info.max_model_len:
        cause = "the size of its KV cache pool (--kv-cache-tokens)"
        if info.state is not None:
            cause += " less a sequence's state"
        statement = (
            f"This server's maximum context length is {info.context_tokens} tokens, {cause}; "
            f"the model allows {info.max_model_len}"
        )
    return ContextLimit(info.context_tokens, statement)


def check_length(text: str, param: str, renderer: Renderer, context: ContextLimit) -> None:
    """Refuse text that cannot fit, with little more tokenising than the context takes.

    Text that passes may still be a little too long.
    """
    fewest_tokens = len(text) // renderer.max_token_bytes
    most_chars = max(_PROMPT_CHARS, _CHARS_PER_CONTEXT_TOKEN * context.tokens)
    if fewest_tokens < context.tokens:
        if len(text) > most_chars:
            raise TooLong(
                f"{context.statement}, and a prompt may have {most_chars} characters. This one "
                f"has {len(text)}. Shorten `{param}`.",
                param,
                context.tokens * len(text) // most_chars,  # tells a client how much to cut
                context.tokens - 1,
            )
        if size_bytes(text) > max(_SHORT_BYTES, _USUAL_BYTES_PER_TOKEN * context.tokens):
            fewest_tokens = _count_up_to(context.tokens, text, renderer)
    if fewest_tokens >= context.tokens:
        size = f"at least {fewest_tokens} tokens ({len(text)} characters)"
        raise too_long(fewest_tokens, size, param, context)


def too_long(tokens: int, size: str, param: str, context: ContextLimit) -> Refusal:
    problem = f"The prompt has {size}, and the reply needs at least 1. Shorten `{param}`."
    return TooLong(f"{context.statement}. {problem}", param, tokens, context.tokens - 1)


def size_bytes(text: str) -> int:
    """The text's size in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _count_up_to(enough_tokens: int, text: str, renderer: Renderer) -> int:
    """A lower bound on the text's tokens. It is counted piece by piece, until it is enough."""
    tokens = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece_tokens = len(renderer.text(text[start : start + _PIECE_CHARS]))
        tokens += max(piece_tokens - _CUT_TOKENS, 0)
        if tokens >= enough_tokens:
            break
    return tokens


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
