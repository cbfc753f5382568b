"""Turns a checked request into what the worker takes. It is slow, so it runs in a thread."""

from typing import Literal

from msgspec import Struct

from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import Cause, Refusal, invalid, shown
from kvgrove.intake.request import Conversation, InferenceRequest, Prompt
from kvgrove.intake.validation import check_token_ids, sampling_for
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import ModelInfo, Sampling

_PIECE_CHARS = 65_536
# Text that fits the context is seldom longer than this for each token.
_USUAL_CHARS_PER_TOKEN = 8


class PreparedPrompt(Struct, frozen=True):
    token_ids: list[int]
    continued: bool  # the output continues this text, where a chat reply starts a new one
    echo: str  # what precedes the output in each choice
    choices: list[Sampling]


class PreparedRequest(Struct, frozen=True, kw_only=True):
    model: str
    cache_salt: str
    prompts: list[PreparedPrompt]
    prompt_param: str
    submitted_tokens: int  # the size of what the worker is sent: each choice carries its prompt
    clamped_to_tokens: int | None  # the lowest limit put in place of the client's `max_tokens`

    @property
    def choices_per_prompt(self) -> int:
        return len(self.prompts[0].choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def max_output_tokens(self) -> int:
        return sum(choice.max_tokens for prompt in self.prompts for choice in prompt.choices)


def prepare(
    request: InferenceRequest,
    renderer: Renderer,
    info: ModelInfo,
    limits: Limits,
    on_overflow: Literal["clamp", "refuse"],
) -> PreparedRequest:
    param, options = request.spelt("prompt"), request.options
    option_tokens = (
        len(options.logit_bias) + len(options.stop_token_ids) + sum(map(len, options.stop))
    )
    prompts, clamps, submitted_tokens = [], [], 0
    for prompt in request.prompts:
        token_ids = _fitting_token_ids(prompt, param, renderer, info)
        room_tokens = info.context_tokens - len(token_ids)
        if options.max_tokens is not None and options.max_tokens > room_tokens:
            if on_overflow == "refuse":
                raise _overflow(request, len(token_ids), info)
            clamps.append(room_tokens)
        submitted_tokens += request.n * (len(token_ids) + option_tokens)
        if submitted_tokens > limits.submitted_tokens:
            raise invalid(
                "n",
                f"of {request.n} times the prompts' tokens, stops and biases is at least "
                f"{submitted_tokens}; the limit is {limits.submitted_tokens}",
            )
        echo = ""
        if request.echo:
            echo = prompt if isinstance(prompt, str) else renderer.decode(token_ids)
        choices = [sampling_for(options, each, len(token_ids), info) for each in range(request.n)]
        prompts.append(
            PreparedPrompt(token_ids, not isinstance(prompt, Conversation), echo, choices)
        )
    return PreparedRequest(
        model=request.model,
        cache_salt=request.cache_salt,
        prompts=prompts,
        prompt_param=param,
        submitted_tokens=submitted_tokens,
        clamped_to_tokens=min(clamps, default=None),
    )


def _fitting_token_ids(
    prompt: Prompt, param: str, renderer: Renderer, info: ModelInfo
) -> list[int]:
    try:
        token_ids = _tokenise(prompt, param, renderer, info)
    except PromptError as error:
        raise Refusal(Cause.INVALID_VALUE, str(error), param) from error
    if not token_ids:
        raise invalid(param, "must not be empty, and this one has no tokens")
    if len(token_ids) >= info.context_tokens:
        raise _too_long(f"{len(token_ids)} tokens", param, info)
    check_token_ids(param, token_ids, info)
    return token_ids


def _tokenise(prompt: Prompt, param: str, renderer: Renderer, info: ModelInfo) -> list[int]:
    if isinstance(prompt, list):
        return prompt
    texts = [prompt] if isinstance(prompt, str) else [each.content for each in prompt.messages]
    chars = sum(map(len, texts))
    fewest_tokens = chars // renderer.max_token_bytes
    suspect_chars = max(_PIECE_CHARS, _USUAL_CHARS_PER_TOKEN * info.context_tokens)
    if fewest_tokens < info.context_tokens and chars > suspect_chars:
        fewest_tokens = _fewest_tokens("".join(texts), renderer, info.context_tokens)
    if fewest_tokens >= info.context_tokens:
        raise _too_long(f"at least {fewest_tokens} tokens ({chars} characters)", param, info)
    if isinstance(prompt, str):
        return renderer.text(prompt)
    return renderer.chat([{"role": each.role, "content": each.content} for each in prompt.messages])


def _fewest_tokens(text: str, renderer: Renderer, enough_tokens: int) -> int:
    """Count piece by piece, since tokenising megabytes at once takes gigabytes.

    Cuts and joins change the count a little, so only half of it is trusted.
    """
    tokens = 0
    for start in range(0, len(text), _PIECE_CHARS):
        tokens += len(renderer.text(text[start : start + _PIECE_CHARS])) // 2
        if tokens >= enough_tokens:
            break
    return tokens


def _too_long(size: str, param: str, info: ModelInfo) -> Refusal:
    problem = f"The prompt has {size}, and the reply needs at least 1. Shorten `{param}`."
    return Refusal(Cause.TOO_LONG, f"{_context_limit(info)}. {problem}", param)


def _overflow(request: InferenceRequest, prompt_tokens: int, info: ModelInfo) -> Refusal:
    param, limit_param = request.spelt("prompt"), request.spelt("max_tokens")
    return Refusal(
        Cause.TOO_LONG,
        f"{_context_limit(info)}. The prompt has {prompt_tokens} tokens and `{limit_param}` asks "
        f"for {shown(request.options.max_tokens)} more. Shorten `{param}`, or lower "
        f"`{limit_param}` to {info.context_tokens - prompt_tokens}.",
        param,
    )


def _context_limit(info: ModelInfo) -> str:
    if info.capacity_tokens < info.max_model_len:
        return (
            f"This server's maximum context length is {info.capacity_tokens} tokens, the size of "
            f"its KV cache pool (--kv-cache-tokens); the model allows {info.max_model_len}"
        )
    return f"This model's maximum context length is {info.max_model_len} tokens"
