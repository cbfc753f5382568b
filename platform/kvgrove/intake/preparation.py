"""Turns prompts into tokens that fit the context. It blocks, so it runs in a thread."""

from msgspec import Struct

from kvgrove.intake.refusal import Cause, Refusal, invalid
from kvgrove.intake.request import Conversation, InferenceRequest, Prompt
from kvgrove.intake.validation import check_token_ids
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import ModelInfo


class PreparedPrompt(Struct, frozen=True):
    token_ids: list[int]
    continued: bool  # the output continues this text, where a chat reply starts a new one
    echo: str  # what precedes the output in each choice


def prepare(request: InferenceRequest, renderer: Renderer, info: ModelInfo) -> list[PreparedPrompt]:
    param = request.spelt("prompt")
    prepared = []
    for prompt in request.prompts:
        try:
            token_ids = _tokenise(prompt, param, renderer, info)
        except PromptError as error:
            raise Refusal(Cause.INVALID_VALUE, str(error), param) from error
        if not token_ids:
            raise invalid(param, "must not be empty, and this one has no tokens")
        if len(token_ids) >= info.context_tokens:
            raise _too_long(f"{len(token_ids)} tokens", param, info)
        check_token_ids(param, token_ids, info)
        echo = ""
        if request.echo:
            echo = prompt if isinstance(prompt, str) else renderer.decode(token_ids)
        prepared.append(PreparedPrompt(token_ids, not isinstance(prompt, Conversation), echo))
    return prepared


def _tokenise(prompt: Prompt, param: str, renderer: Renderer, info: ModelInfo) -> list[int]:
    if isinstance(prompt, list):
        return prompt
    texts = [prompt] if isinstance(prompt, str) else [each.content for each in prompt.messages]
    chars = sum(map(len, texts))
    fewest_tokens = chars // renderer.max_token_bytes
    if fewest_tokens >= info.context_tokens:
        raise _too_long(f"at least {fewest_tokens} tokens ({chars} characters)", param, info)
    if isinstance(prompt, str):
        return renderer.text(prompt)
    return renderer.chat([{"role": each.role, "content": each.content} for each in prompt.messages])


def _too_long(size: str, param: str, info: ModelInfo) -> Refusal:
    if info.capacity_tokens < info.max_model_len:
        limit = (
            f"This server's maximum context length is {info.capacity_tokens} tokens, the size of "
            f"its KV cache pool (--kv-cache-tokens); the model allows {info.max_model_len}"
        )
    else:
        limit = f"This model's maximum context length is {info.max_model_len} tokens"
    return Refusal(
        Cause.TOO_LONG,
        f"{limit}. The prompt has {size}, and the reply needs at least 1. Shorten `{param}`.",
        param,
    )
