"""Builds a response's output items from deltas, and tells each step as an event."""

from typing import Any, cast

import msgspec

from kvgrove.api.openai.reply import token_logprob
from kvgrove.api.openai.responses.ids import output_item_id
from kvgrove.api.openai.responses.shapes import (
    ItemStatus,
    OutputCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
    SummaryText,
)
from kvgrove.api.openapi.reply_shapes import TokenLogprob
from kvgrove.gateway.deltas import Delta
from kvgrove.protocol import TokenLogprobs

_Part = OutputText | ReasoningText | SummaryText

# For each kind of part: the stem of its own events, that of its text's, and its index's name.
_EVENTS: dict[type[_Part], tuple[str, str, str]] = {
    OutputText: ("content_part", "output_text", "content_index"),
    ReasoningText: ("content_part", "reasoning_text", "content_index"),
    SummaryText: ("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}


class Events:
    """Numbers a stream's events, and holds them until they are sent."""

    def __init__(self, *, wanted: bool) -> None:
        self._wanted = wanted
        self._sequence_number = 0
        self._unsent: list[bytes] = []

    def add(self, kind: str, **fields: object) -> None:
        """The fields are encoded at once, so they may go on changing."""
        if self._wanted:
            event = {"type": kind, "sequence_number": self._sequence_number, **fields}
            self._sequence_number += 1
            data = msgspec.json.encode(event)
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def take(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)


class OutputBuilder:
    """One item is open at a time. A message or reasoning has one part."""

    def __init__(self, response_id: str, events: Events, *, reasoning_as_summary: bool) -> None:
        self.items: list[OutputItem] = []
        self._response_id = response_id
        self._events = events
        self._reasoning_part = SummaryText if reasoning_as_summary else ReasoningText
        self._item: OutputItem | None = None
        self._part: _Part | None = None  # of `_item`, unless that is a call
        self._pieces: list[str] = []
        self._place: dict[str, Any] = {}  # how events point at the open part or call
        self._logprobs: list[TokenLogprob] = []  # of tokens that wait for the next text

    def add(self, delta: Delta) -> None:
        self._logprobs += map(_encoded, delta.logprobs)
        if delta.reasoning:
            self._add_text(self._reasoning_part, delta.reasoning)
        if delta.text or (self._logprobs and isinstance(self._part, OutputText)):
            self._add_text(OutputText, delta.text)
        for call in delta.calls:
            if call.id:
                self._open(OutputCall(self._next_id("function_call"), call.id, call.name))
            if call.arguments:
                self._pieces.append(call.arguments)
                self._tell("function_call_arguments.delta", delta=call.arguments)

    def end(self, status: ItemStatus) -> None:
        """A reply with no text and no call still gets a message, unless its reasoning was cut."""
        answered = any(not isinstance(item, OutputReasoning) for item in self.items)
        if not answered and (status == "completed" or not self.items):
            self._add_text(OutputText, "")
        self.close(status)

    def close(self, status: ItemStatus) -> None:
        item, part, text = self._item, self._part, "".join(self._pieces)
        if item is None:
            return
        if isinstance(item, OutputCall):
            item.arguments = text
            self._tell("function_call_arguments.done", name=item.name, arguments=text)
        elif part is not None:
            part.text = text
            part_stem, text_stem, _ = _EVENTS[type(part)]
            more = {"logprobs": part.logprobs} if isinstance(part, OutputText) else {}
            self._tell(f"{text_stem}.done", text=text, **more)
            self._tell(f"{part_stem}.done", part=part)
        item.status = status
        self._events.add("response.output_item.done", output_index=len(self.items) - 1, item=item)
        self._item, self._part, self._pieces = None, None, []

    def _add_text(self, kind: type[_Part], text: str) -> None:
        part = self._part if isinstance(self._part, kind) else self._open_part(kind())
        self._pieces.append(text)
        if not isinstance(part, OutputText):
            self._tell(f"{_EVENTS[kind][1]}.delta", delta=text)
        elif text or self._logprobs:
            self._tell("output_text.delta", delta=text, logprobs=self._logprobs)
            part.logprobs += self._logprobs
            self._logprobs = []

    def _open_part(self, part: _Part) -> _Part:
        if isinstance(part, OutputText):
            self._open(message := OutputMessage(self._next_id("message")))
            message.content.append(part)
        else:
            self._open(reasoning := OutputReasoning(self._next_id("reasoning")))
            if isinstance(part, SummaryText):
                reasoning.summary.append(part)
            else:
                reasoning.content.append(part)
        part_stem, _, index_name = _EVENTS[type(part)]
        self._part, self._place[index_name] = part, 0
        self._tell(f"{part_stem}.added", part=part)
        return part

    def _open(self, item: OutputItem) -> None:
        self.close("completed")
        self._item, self._place = item, {"item_id": item.id, "output_index": len(self.items)}
        self._events.add("response.output_item.added", output_index=len(self.items), item=item)
        self.items.append(item)

    def _next_id(self, kind: str) -> str:
        return output_item_id(kind, self._response_id, len(self.items))

    def _tell(self, event: str, **fields: object) -> None:
        self._events.add(f"response.{event}", **self._place, **fields)


def _encoded(entry: TokenLogprobs) -> TokenLogprob:
    """Encoded once: a stream's last events repeat all the logprobs four times."""
    encoded = msgspec.json.encode(token_logprob(entry))
    return cast(TokenLogprob, msgspec.Raw(encoded))
