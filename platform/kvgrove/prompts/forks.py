"""Finds a chat's forks: the positions in its prompt where later prompts are likely to leave it.

The prompt is not rendered again. Its spans show where each text stands, and samples have shown
how the template prints a turn once that has become history.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from kvgrove.prompts.conversation import Conversation, Message, Rendered, Span, Tool, ToolCall
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.prefix import common_length
from kvgrove.prompts.templates.traits import SAMPLE_TOOL

Render = Callable[[Conversation], Rendered]
Decode = Callable[[Sequence[int]], str]

# A template's switches are short. Longer variables are text that it only prints.
_SWITCH_CHARS = 64
_SYSTEM = Message("system", "SystemText")
_CHAT = [Message("user", "AskText"), Message("assistant", "ReplyText"), Message("user", "MoreText")]
_ANSWER = Message("assistant", "AnswerText")
_AGAIN = Message("user", "AgainText")
_TOOL = Tool("sample_tool", original=SAMPLE_TOOL)


class HistoryTraits(NamedTuple):
    """How a template prints turns once later ones follow."""

    # By role, the tokens after a message's text that open the assistant's turn, as far as every
    # later prompt keeps them. They leave out a prompt's last token, which is always computed.
    openings: dict[str, list[int]]
    # Whether a new user message changes a tool loop's turns that have reasoning, or have none.
    rewrites_reasoned: bool = False
    rewrites_plain: bool = False
    # If it moves the tools or the system prompt to the last user message: the tokens that it keeps
    # between the turn before and that one.
    before_moved: list[int] | None = None


def sample_like(conversation: Conversation) -> Conversation:
    """A chat with none of this one's text, which a template frames in the same way."""
    has_system = any(message.role == "system" for message in conversation.messages[:1])
    switches = {
        name: value
        for name, value in conversation.template_kwargs.items()
        if isinstance(value, int | None) or (isinstance(value, str) and len(value) <= _SWITCH_CHARS)
    }
    return Conversation(
        [_SYSTEM, *_CHAT] if has_system else _CHAT,
        (_TOOL,) if conversation.tools else (),
        template_kwargs=switches,
    )


def history_traits(render: Render, sample: Conversation) -> HistoryTraits:
    """Compare the sample's prompts with those of the turns that could follow them."""

    def rendered(*turns: Message) -> Rendered | None:
        try:
            return render(replace(sample, messages=[*sample.messages, *turns]))
        except PromptError:
            return None

    def forks(prompt: Rendered, later: Iterable[Rendered | None]) -> list[int]:
        return [common_length(prompt.token_ids, each.token_ids) for each in later if each]

    def next_turns(*turns: Message) -> list[Rendered | None]:
        endings = [[_ANSWER, _AGAIN], [_reasoned(_ANSWER), _AGAIN]]
        if sample.tools:
            call, result = _tool_turns(len(turns))
            endings += [[call, result], [_reasoned(call), result]]
        return [rendered(*turns, *ending) for ending in endings]

    question = len(sample.messages) - 1
    asked = rendered()
    if asked is None or (question_span := _span_of(asked, question)) is None:
        return HistoryTraits({})
    asked_forks = forks(asked, next_turns())
    before_moved = None
    reply_span = _span_of(asked, question - 1)
    if reply_span and reply_span.stop <= min(asked_forks, default=0) < question_span.stop:
        before_moved = asked.token_ids[reply_span.stop : min(asked_forks)]

    call, result = _tool_turns(0)
    rewrites = []
    result_openings = []
    for turn in (_reasoned(call), call):
        loop = rendered(turn, result)
        if loop is None or (result_span := _span_of(loop, question + 2)) is None:
            rewrites.append(False)
            continue
        loop_forks = forks(loop, next_turns(turn, result))
        inside = [each for each in loop_forks if question_span.stop <= each < result_span.stop]
        rewrites.append(bool(inside))
        asked_forks += inside
        result_openings.append(_opening(loop, result_span, loop_forks))
    openings = {
        "user": _opening(asked, question_span, asked_forks),
        "tool": min(result_openings, key=len, default=[]),
    }
    return HistoryTraits(openings, rewrites[0], rewrites[1], before_moved)


class Forks:
    """The forks of one prompt, each as a count of tokens from its start. None is no such fork."""

    def __init__(
        self, conversation: Conversation, rendered: Rendered, traits: HistoryTraits, decode: Decode
    ) -> None:
        self._messages = conversation.messages
        self._token_ids = rendered.token_ids
        self._spans = rendered.spans
        self._dropped_reasoning = set(rendered.dropped_reasoning)
        self._traits = traits
        self._decode = decode

    def after_tools(self) -> int | None:
        """Where prompts with the same tools differ, unless a message comes before the tools."""
        if not self._spans or self._spans[0].kind != "tool":
            return None
        return next((span.start for span in self._spans if span.kind == "message"), None)

    def after_system(self) -> int | None:
        """Where prompts with the same tools and the same system prompt differ."""
        for place, span in enumerate(self._spans):
            if self._role(span) not in ("", "system"):
                return span.start if place else None
        return None

    def after_marker(self, stop: int) -> int:
        """Where prompts differ that agree up to the cache marker in the span that stops there."""
        place = next(place for place, span in enumerate(self._spans) if span.stop == stop)
        if (inside := self._unmarked_start(self._spans[place])) is not None:
            return inside
        following = self._spans[place + 1 : place + 2]
        if following and self._role(following[0]) != "assistant":
            return following[0].start
        return self._opened_at(place + 1)

    def next_turn(self) -> int:
        """Where the next turn's prompt leaves this one, at the earliest."""
        if self._messages and self._messages[-1].role in self._traits.openings and self._spans:
            return self._opened_at(len(self._spans), self._messages[-1].role)
        return len(self._token_ids)

    def next_question(self) -> int | None:
        """Where a later user message makes the template print earlier turns differently."""
        users = [place for place, span in enumerate(self._spans) if self._role(span) == "user"]
        if not users:
            return None
        traits = self._traits
        if traits.before_moved is not None:
            earlier = [span for span in self._spans[: users[-1]] if self._role(span) == "assistant"]
            if not earlier:
                return None
            stop = earlier[-1].stop
            return stop + common_length(self._token_ids[stop:], traits.before_moved)
        for place, span in enumerate(self._spans[users[-1] :], users[-1]):
            if self._role(span) == "assistant":
                is_printed = span.index not in self._dropped_reasoning
                is_reasoned = is_printed and has_reasoning(self._messages[span.index])
                if traits.rewrites_reasoned if is_reasoned else traits.rewrites_plain:
                    return self._opened_at(place)
        return None

    def _unmarked_start(self, span: Span) -> int | None:
        """The token in which a message's text goes on after its last marked block, if it does."""
        if self._role(span) not in ("system", "user"):
            return None
        message = self._messages[span.index]
        rest = message.content[len(message.content) - message.unmarked_chars :].strip()
        if not rest:
            return None
        # No token has less than a byte.
        first = max(span.start, span.stop - 4 * message.unmarked_chars - 1)
        starts = range(span.stop, first - 1, -1)

        def has_rest(start: int) -> bool:
            return rest in self._decode(self._token_ids[start : span.stop])

        found = bisect_left(starts, True, key=has_rest)
        return starts[found] if found < len(starts) else None

    def _opened_at(self, place: int, role: str = "") -> int:
        """The end of the opening of the assistant's turn that comes before the span at `place`.

        `role` is that of the message before the turn, which has no span if it is empty.
        """
        start = self._spans[place - 1].stop
        stop = len(self._token_ids)
        if place < len(self._spans):
            stop = self._spans[place].start
            role = self._messages[self._spans[place].index - 1].role
        elif not role:
            role = self._role(self._spans[-1])
        opening = self._traits.openings.get(role, [])
        # Its first token may have merged with the message's last characters.
        sought = opening[1:] or opening
        for end in range(start + len(sought), stop + 1) if sought else ():
            if self._token_ids[end - len(sought) : end] == sought:
                return end
        return start + common_length(self._token_ids[start:stop], opening)

    def _role(self, span: Span) -> str:
        return self._messages[span.index].role if span.kind == "message" else ""


def has_reasoning(message: Message) -> bool:
    return bool(message.reasoning.strip()) or "</think>" in message.content


def _opening(prompt: Rendered, last: Span, forks: list[int]) -> list[int]:
    kept = chain([len(prompt.token_ids) - 1], (each for each in forks if each >= last.stop))
    return prompt.token_ids[last.stop : min(kept)]


def _span_of(rendered: Rendered, index: int) -> Span | None:
    found = (span for span in rendered.spans if (span.kind, span.index) == ("message", index))
    return next(found, None)


def _reasoned(message: Message) -> Message:
    return replace(message, reasoning="ThoughtText")


def _tool_turns(number: int) -> tuple[Message, Message]:
    call = ToolCall(f"SampleId{number}", "sample_tool", '{"sample_key": "Value"}')
    return Message("assistant", "", (call,)), Message("tool", "ResultText", tool_call_id=call.id)
