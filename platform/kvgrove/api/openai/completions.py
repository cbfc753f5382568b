"""OpenAI's legacy completions."""

import codecs
from collections import defaultdict
from typing import cast

from litestar import post
from litestar.types import ASGIApp

from kvgrove.api.fields.common import CommonBody
from kvgrove.api.fields.refused import refused_fields
from kvgrove.api.http.body import decode, not_supported
from kvgrove.api.http.context import INFERENCE, HttpRequest
from kvgrove.api.http.exchange import Origin, already_sent, answer
from kvgrove.api.openai.reply import OpenAIReply, finite_logprob, token_text
from kvgrove.api.openapi import reply_shapes
from kvgrove.api.openapi.operation import Feature, inference
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import invalid
from kvgrove.gateway.request import InferenceRequest, Prompt
from kvgrove.protocol import TokenLogprobs

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(CommonBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | None = None


_UNSUPPORTED = refused_fields(CompletionBody) | {"add_special_tokens": (True,)}


@post("/completions", opt=INFERENCE)
async def create_completion(request: HttpRequest) -> ASGIApp:
    await answer(request, translate)
    return already_sent


def translate(
    data: bytes, limits: Limits, origin: Origin
) -> tuple[InferenceRequest, "CompletionReply"]:
    body = decode(data, CompletionBody, _UNSUPPORTED, limits)
    return _neutral_request(body), CompletionReply(body, origin)


def _neutral_request(body: CompletionBody) -> InferenceRequest:
    if body.echo and body.logprobs is not None:
        raise not_supported("echo", "`echo` together with `logprobs`")
    return body.request(
        _prompts(body.prompt),
        {"top_logprobs": "logprobs"},
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        top_logprobs=body.logprobs,
        echo=body.echo,
        prompt_only=body.output_limit() in (("max_tokens", 0), ("n_predict", 0)),
    )


def _prompts(prompt: str | list[int | str | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds == {int}:
        return [cast(list[int], prompt)]
    if int in kinds:
        raise invalid("prompt", "mixes token ids with prompts; give a list of one or the other")
    return cast(list[Prompt], prompt)


class _TextOffsets:
    """Where each token begins in one choice's text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chars = 0

    def advance(self, utf8: bytes) -> int:
        start = self._chars
        self._chars += len(self._decoder.decode(utf8))
        return start


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, origin: Origin) -> None:
        super().__init__(body, origin)
        self._with_logprobs = body.logprobs is not None
        self._offsets: defaultdict[int, _TextOffsets] = defaultdict(_TextOffsets)

    def whole_choice(self, choice: Delta) -> object:
        return {
            "index": choice.index,
            "text": choice.text,
            "logprobs": self._logprobs(choice) if self._with_logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def first_chunk_choices(self, delta: Delta) -> list[object]:
        return [self.chunk_choice(delta)]

    def chunk_choice(self, delta: Delta) -> object:
        return self.whole_choice(delta)

    def _logprobs(self, delta: Delta) -> object:
        offsets = self._offsets[delta.index]
        return {
            "tokens": [token_text(entry.chosen) for entry in delta.logprobs],
            "token_logprobs": [finite_logprob(entry.chosen) for entry in delta.logprobs],
            "top_logprobs": [_alternatives(entry) for entry in delta.logprobs],
            "text_offset": [offsets.advance(entry.chosen.utf8) for entry in delta.logprobs],
        }


def _alternatives(entry: TokenLogprobs) -> dict[str, float]:
    """The likeliest tokens and, in this shape, always the chosen one."""
    return {token_text(token): finite_logprob(token) for token in (*entry.top, entry.chosen)}


FEATURE = Feature(
    for_tenants={
        create_completion: inference(
            "Complete a prompt",
            CompletionBody,
            reply_shapes.Completion,
            max_tokens=32,
            prompt="Once upon a time",
        ),
    },
)
