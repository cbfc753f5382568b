"""The one event stream that every dialect reads, and how a choice's outputs become it."""

from collections import deque
from io import StringIO
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from kvgrove.gateway.insight.records import Usage
from kvgrove.prompts.conversation import Message, ToolCall
from kvgrove.protocol import Output, TokenLogprobs
from kvgrove.reply_parser.parser import ReplyParser
from kvgrove.reply_parser.pieces import CallDelta, Piece
from kvgrove.reply_parser.shape import ReplyShape

_PLAIN_TEXT = ReplyShape(reasoning="absent")


class Delta(Struct, gc=False):
    """What was added to one choice. A choice's last delta, and no other, has a `finish_reason`.

    Within one delta, `reasoning` came first, then `text`, then `calls`.
    """

    index: int
    text: str
    logprobs: list[TokenLogprobs]  # of the tokens that `text` comes from
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()  # in a whole choice, each call is one piece
    stop_string: str | None = None  # the one that ended the choice
    prompt_usage: Usage | None = None  # with the choice's first output; no output tokens yet
    # A whole choice that has text after a call, split as a stream would have given it.
    parts: tuple["Delta", ...] = ()


class ChoiceReader:
    """Turns one choice's outputs into deltas."""

    def __init__(self, index: int, shape: ReplyShape | None) -> None:
        """Without a shape, all is text."""
        self.reasoning_tokens = 0
        self._index = index
        self._parser = ReplyParser(shape or _PLAIN_TEXT)
        self._is_completion = shape is None
        self._tokens = 0
        self._logprobs: deque[TokenLogprobs] = deque()  # of tokens whose text the parser holds

    def read(self, output: Output, end: Literal["stop", "length"] | None) -> list[Delta]:
        """At least one delta."""
        parser = self._parser
        was_reasoning = parser.in_reasoning
        if end is None:
            pieces = parser.push(output.text)
        else:
            pieces = parser.finish(output.text, is_cut=end == "length")
        self._tokens += len(output.token_ids)
        # Reasoning that begins and ends within one output shows only in its pieces.
        has_first_reasoning = not self.reasoning_tokens and pieces and pieces[0].reasoning
        if was_reasoning or parser.in_reasoning or has_first_reasoning:
            self.reasoning_tokens = self._tokens
        if output.logprobs:
            self._logprobs += (entry for entry in output.logprobs if entry.start < entry.end)
        deltas = self._deltas(pieces)
        if end is not None:
            self._finish(deltas[-1], end, output.finish.stop_string if output.finish else None)
        return deltas

    def whole(self, deltas: list[Delta]) -> Delta:
        whole = self._joined(deltas)
        if whole.text and whole.calls:
            written = [at for at, delta in enumerate(deltas) if delta.text or delta.calls]
            starts = [
                at for last, at in pairwise(written) if deltas[last].calls and deltas[at].text
            ]
            if starts:
                edges = pairwise([0, *starts, len(deltas)])
                whole.parts = tuple(self._joined(deltas[start:stop]) for start, stop in edges)
        return whole

    def _joined(self, deltas: list[Delta]) -> Delta:
        return Delta(
            self._index,
            "".join(delta.text for delta in deltas),
            [entry for delta in deltas for entry in delta.logprobs],
            deltas[-1].finish_reason,
            "".join(delta.reasoning for delta in deltas),
            _whole_calls(deltas),
            deltas[-1].stop_string,
            next((delta.prompt_usage for delta in deltas if delta.prompt_usage), None),
        )

    def _finish(self, last: Delta, end: Literal["stop", "length"], stop_string: str | None) -> None:
        stop_string = self._parser.stop_string or stop_string
        if self._is_completion and stop_string is None:
            last.logprobs += self._logprobs  # of tokens at the end that show no text
        if end == "length" and stop_string is None:
            last.finish_reason = "length"
        elif self._parser.calls:
            last.finish_reason = "tool_calls"
        else:
            last.finish_reason = "stop"
            last.stop_string = stop_string

    def _deltas(self, pieces: list[Piece]) -> list[Delta]:
        deltas = [Delta(self._index, "", [])]
        for piece in pieces:
            last, call = deltas[-1], piece.call
            logprobs = self._take_logprobs(piece) if self._logprobs else ()
            if last.calls and call and not call.id:
                last.calls[0].arguments += call.arguments
                continue
            if last.calls:
                deltas.append(last := Delta(self._index, "", []))
            last.reasoning += piece.reasoning
            last.text += piece.text
            last.logprobs += logprobs
            last.calls = (call,) if call else ()
        return deltas

    def _take_logprobs(self, piece: Piece) -> list[TokenLogprobs]:
        """Those of the tokens that have a part in the piece's text. Earlier ones are dropped."""
        waiting, start = self._logprobs, piece.end - len(piece.text)
        while waiting and waiting[0].end <= start:
            waiting.popleft()
        taken = []
        while piece.text and waiting and waiting[0].start < piece.end:
            taken.append(waiting.popleft())
        return taken


class ReplyMessage:
    """Collects one choice's deltas as the message that a client would send back."""

    def __init__(self) -> None:
        self._text = StringIO()
        self._reasoning = StringIO()
        self._calls: dict[int, tuple[str, str, StringIO]] = {}  # id, name and arguments

    def add(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._text.write(delta.text)
            self._reasoning.write(delta.reasoning)
            for piece in delta.calls:
                if piece.index not in self._calls:
                    self._calls[piece.index] = piece.id, piece.name, StringIO()
                self._calls[piece.index][2].write(piece.arguments)

    def message(self) -> Message:
        calls = (ToolCall(id_, name, text.getvalue()) for id_, name, text in self._calls.values())
        reasoning = self._reasoning.getvalue()
        return Message("assistant", self._text.getvalue(), tuple(calls), reasoning=reasoning)


def _whole_calls(deltas: list[Delta]) -> tuple[CallDelta, ...]:
    calls: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        for piece in delta.calls:
            calls.setdefault(piece.index, []).append(piece)
    return tuple(
        CallDelta(index, pieces[0].id, pieces[0].name, "".join(each.arguments for each in pieces))
        for index, pieces in calls.items()
    )
