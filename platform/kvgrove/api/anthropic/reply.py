"""Writes a generation as one message, or as the events that build it."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw

from kvgrove.api.anthropic import signatures
from kvgrove.api.anthropic.body import MessagesBody
from kvgrove.api.anthropic.shapes import (
    Diagnostics,
    MessageReply,
    MessageUsage,
    OutputTokensDetails,
    ReplyBlock,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from kvgrove.api.http.errors import anthropic_error_body
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.refusal import Refusal

PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_NO_INPUT = Raw(b"{}")
_NO_USAGE = Usage(prompt_tokens=0, cached_tokens=0, cache_write_tokens=0, output_tokens=0)


class MessagesReply:
    """A `exchange.Reply`."""

    def __init__(self, body: MessagesBody, request_id: str) -> None:
        self.streamed = body.stream
        previous_id = body.diagnostics.previous_message_id if body.diagnostics else None
        # The request to compare this one with, and what the route found by that.
        self.previous_request_id = previous_id and "req_" + previous_id.removeprefix("msg_")
        self.diagnostics: Diagnostics | None = None
        self._model = body.model
        self._has_thinking_blocks = body.shows_reasoning
        self._hides_thinking = body.omits_thinking
        self._request_id = request_id
        self._last: Delta | None = None
        self._block: ReplyBlock | None = None  # the open one, as it was announced
        self._block_index = -1
        self._hidden: list[str] = []

    def whole(self, choices: list[Delta], usage: Usage) -> bytes:
        (choice,) = choices
        message = self._message(usage)
        if choice.reasoning and self._has_thinking_blocks:
            shown = "" if self._hides_thinking else choice.reasoning
            message.content.append(ThinkingBlock(shown, self._signature(choice.reasoning)))
        for part in choice.parts or (choice,):
            if part.text:
                message.content.append(TextBlock(part.text))
            for call in part.calls:
                message.content.append(ToolUseBlock(call.id, call.name, _input(call.arguments)))
        message.stop_reason, message.stop_sequence = _ending(choice)
        return msgspec.json.encode(message)

    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join([event for delta in deltas for event in self._events(delta)])

    def closing(self, usage: Usage) -> bytes:
        assert self._last is not None
        reason, sequence = _ending(self._last)
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        ending |= {"stop_details": None, "container": None}
        last = _event("message_delta", delta=ending, usage=_usage(usage)), _event("message_stop")
        return b"".join([*self._close_block(), *last])

    def failure(self, refusal: Refusal) -> bytes:
        return b"event: error\ndata: %b\n\n" % anthropic_error_body(refusal, self._request_id)

    def _message(self, usage: Usage) -> MessageReply:
        return MessageReply(
            id="msg_" + self._request_id.removeprefix("req_"),
            model=self._model,
            content=[],
            usage=_usage(usage),
            diagnostics=self.diagnostics,
        )

    def _signature(self, reasoning: str) -> str:
        return signatures.carrying(reasoning) if self._hides_thinking else signatures.PLAIN

    def _events(self, delta: Delta) -> Iterator[bytes]:
        if self._last is None:
            yield _event("message_start", message=self._message(delta.prompt_usage or _NO_USAGE))
        self._last = delta
        if delta.reasoning and self._has_thinking_blocks:
            if not isinstance(self._block, ThinkingBlock):
                yield from self._open_block(ThinkingBlock("", ""))
            if self._hides_thinking:
                self._hidden.append(delta.reasoning)
            else:
                yield self._addition("thinking_delta", thinking=delta.reasoning)
        if delta.text:
            if not isinstance(self._block, TextBlock):
                yield from self._open_block(TextBlock(""))
            yield self._addition("text_delta", text=delta.text)
        for call in delta.calls:
            if call.id:
                yield from self._open_block(ToolUseBlock(call.id, call.name, _NO_INPUT))
            if call.arguments:
                yield self._addition("input_json_delta", partial_json=call.arguments)

    def _open_block(self, block: ReplyBlock) -> Iterator[bytes]:
        yield from self._close_block()
        self._block = block
        self._block_index += 1
        yield _event("content_block_start", index=self._block_index, content_block=block)

    def _addition(self, kind: str, **fields: str) -> bytes:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _close_block(self) -> Iterator[bytes]:
        if isinstance(self._block, ThinkingBlock):
            reasoning, self._hidden = "".join(self._hidden), []
            yield self._addition("signature_delta", signature=self._signature(reasoning))
        if self._block is not None:
            yield _event("content_block_stop", index=self._block_index)


def _event(kind: str, **fields: object) -> bytes:
    data = msgspec.json.encode({"type": kind, **fields})
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def _input(arguments: str) -> Raw:
    """An input must be an object, which arguments that were cut short are not."""
    try:
        msgspec.json.decode(arguments, type=dict[str, Raw])
    except (msgspec.DecodeError, RecursionError):
        return _NO_INPUT
    return Raw(arguments)


def _ending(choice: Delta) -> tuple[StopReason, str | None]:
    if choice.finish_reason == "tool_calls":
        return "tool_use", None
    if choice.finish_reason == "length":
        return "max_tokens", None
    return "end_turn" if choice.stop_string is None else "stop_sequence", choice.stop_string


def _usage(usage: Usage) -> MessageUsage:
    """Every prompt is cached, but clients take only what they marked for cache creation."""
    return MessageUsage(
        input_tokens=usage.prompt_tokens - usage.cached_tokens - usage.marked_write_tokens,
        cache_creation_input_tokens=usage.marked_write_tokens,
        cache_read_input_tokens=usage.cached_tokens,
        output_tokens=usage.output_tokens,
        output_tokens_details=OutputTokensDetails(usage.reasoning_tokens),
    )
