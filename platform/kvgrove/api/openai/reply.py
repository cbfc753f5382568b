"""What chat completions and completions share: usage and the stream's frame."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec

from kvgrove.api.fields.common import CommonBody
from kvgrove.api.http.errors import error_body
from kvgrove.api.http.exchange import Origin
from kvgrove.api.openapi.reply_shapes import TokenLogprob, TopLogprob
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.refusal import Refusal
from kvgrove.protocol import Logprob, TokenLogprobs

# JSON has no infinity; this is OpenAI's value for a token that could not have been chosen.
_LOWEST_LOGPROB = -9999.0


class OpenAIReply(ABC):
    """A `exchange.Reply`. A dialect adds its names and the shape of a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: CommonBody, origin: Origin) -> None:
        self.streamed = body.stream
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": self.id_prefix + origin.request_id.removeprefix("req_"),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": origin.checkpoint,
        }
        # All of a chunk but its one choice is the same each time, so it is encoded once.
        self._chunk_start = b'data: %b,"choices":[' % msgspec.json.encode(self._head)[:-1]
        self._chunk_end = b'],"usage":null}\n\n' if self._include_usage else b"]}\n\n"
        self._begun: set[int] = set()

    @abstractmethod
    def whole_choice(self, choice: Delta) -> object: ...

    @abstractmethod
    def chunk_choice(self, delta: Delta) -> object: ...

    @abstractmethod
    def first_chunk_choices(self, delta: Delta) -> list[object]:
        """A choice's first token is always announced, even when its text is held back."""

    def whole(self, choices: list[Delta], usage: Usage) -> bytes:
        # One at a time, since encoding holds the interpreter's lock and a choice's dicts are large.
        encoded = (msgspec.json.encode(self.whole_choice(choice)) for choice in choices)
        return self._with_usage([*map(msgspec.Raw, encoded)], usage)

    def events(self, deltas: list[Delta]) -> bytes:
        choices: list[object] = []
        for delta in deltas:
            if delta.index not in self._begun:
                self._begun.add(delta.index)
                choices += self.first_chunk_choices(delta)
            elif any(
                (delta.text, delta.reasoning, delta.calls, delta.logprobs, delta.finish_reason)
            ):
                choices.append(self.chunk_choice(delta))
        start, end = self._chunk_start, self._chunk_end
        return b"".join([start + msgspec.json.encode(choice) + end for choice in choices])

    def closing(self, usage: Usage) -> bytes:
        usage_event = b"data: %b\n\n" % self._with_usage([], usage) if self._include_usage else b""
        return usage_event + b"data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        return b"data: %b\n\ndata: [DONE]\n\n" % error_body(refusal)

    def _with_usage(self, choices: list[object], usage: Usage) -> bytes:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return msgspec.json.encode({**self._head, "choices": choices, "usage": counts})


def token_logprob(entry: TokenLogprobs) -> TokenLogprob:
    """A token and its alternatives, as chat completions and Responses list them."""
    top = [TopLogprob(*_fields(token)) for token in entry.top]
    return TokenLogprob(*_fields(entry.chosen), top)


def _fields(token: Logprob) -> tuple[str, float, list[int]]:
    return token_text(token), finite_logprob(token), [*token.utf8]


def finite_logprob(token: Logprob) -> float:
    return max(_LOWEST_LOGPROB, token.logprob)


def token_text(token: Logprob) -> str:
    """A token that is only part of a character is spelt as OpenAI does: `bytes:\\xe2\\x80`."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
