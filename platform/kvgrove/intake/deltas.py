"""The one event stream that every dialect reads, and how a choice's outputs become it."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from kvgrove.intake.records import Usage
from kvgrove.prompts.replies.formats import ReplyShape
from kvgrove.prompts.replies.parser import CallDelta, Piece, ReplyParser
from kvgrove.protocol import Output, TokenLogprobs

_PLAIN_TEXT = ReplyShape(reasoning="absent")


class Delta(Struct, gc=False):
    """What was added to one choice. A choice's last delta, and no other, has a `finish_reason`.

    Within one delta, `reasoning` came first, then `text`, then `calls`.
    """

    index: int
    text: str
    logprobs: list[TokenLogprobs]
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()  # in a whole choice, each call is one piece
    stop_string: str | None = None  # the one that ended the choice
    prompt_usage: Usage | None = None  # with the choice's first output; no output tokens yet


class ChoiceReader:
    def __init__(self, index: int, shape: ReplyShape | None) -> None:
        """Without a shape, all is text."""
        self.reasoning_tokens = 0
        self._index = index
        self._shape = shape or _PLAIN_TEXT
        self._parser = ReplyParser(self._shape)
        self._tokens = 0

    def read(self, output: Output, end: Literal["stop", "length"] | None) -> list[Delta]:
        """At least one delta."""
        parser = self._parser
        was_reasoning = parser.in_reasoning
        if end is None:
            pieces = parser.push(output.text)
        else:
            pieces = parser.finish(output.text, is_cut=end == "length")
        self._tokens += len(output.token_ids)
        if was_reasoning or parser.in_reasoning or (pieces and pieces[0].reasoning):
            self.reasoning_tokens = self._tokens
        deltas = self._deltas(pieces)
        deltas[0].logprobs = output.logprobs
        if end == "stop" and parser.parsed_calls:
            deltas[-1].finish_reason = "tool_calls"
        elif end is not None:
            deltas[-1].finish_reason = end
            if output.finish and output.finish.stop_string not in self._shape.stops:
                deltas[-1].stop_string = output.finish.stop_string
        return deltas

    def whole(self, deltas: list[Delta]) -> Delta:
        return Delta(
            self._index,
            "".join(delta.text for delta in deltas),
            [entry for delta in deltas for entry in delta.logprobs],
            deltas[-1].finish_reason,
            "".join(delta.reasoning for delta in deltas),
            _whole_calls(deltas, self._parser.broken_calls),
            deltas[-1].stop_string,
            next((delta.prompt_usage for delta in deltas if delta.prompt_usage), None),
        )

    def _deltas(self, pieces: list[Piece]) -> list[Delta]:
        deltas = [Delta(self._index, "", [])]
        for piece in pieces:
            last, call = deltas[-1], piece.call
            if last.calls and call and not call.id:
                last.calls[0].arguments += call.arguments
                continue
            if last.calls:
                deltas.append(last := Delta(self._index, "", []))
            last.reasoning += piece.reasoning
            last.text += piece.text
            last.calls = (call,) if call else ()
        return deltas


def _whole_calls(deltas: list[Delta], broken: Collection[int]) -> tuple[CallDelta, ...]:
    calls: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        for piece in delta.calls:
            if piece.index not in broken:
                calls.setdefault(piece.index, []).append(piece)
    return tuple(
        CallDelta(index, pieces[0].id, pieces[0].name, "".join(each.arguments for each in pieces))
        for index, pieces in enumerate(calls.values())
    )
