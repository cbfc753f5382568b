"""Finds the closed loops in a trace: what a client sent only once it had a reply."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import pairwise
from math import inf

from kvgrove.simulation.traces.trace import AnyEvent, Extend, Purge, Request, Trace
from kvgrove_radix.tree.tokens import Tokens

# A chat template may end a prompt with a few tokens that it leaves out of the history.
_REWRITTEN_SYMBOLS = 8


@dataclass(slots=True, eq=False)
class Turn:
    """What a client sent at once: a request with its prompts and choices, or another event.

    Its times are the recorded ones. It comes as much later as the turn that it follows ends later.
    """

    events: list[AnyEvent]
    sent_at_seconds: float
    ended_at_seconds: float
    follows: "Turn | None" = None
    followers: list["Turn"] = field(default_factory=list)

    @classmethod
    def of(cls, event: AnyEvent) -> "Turn":
        if isinstance(event, Request):
            return cls([event], event.arrival_seconds, event.at_seconds + event.running_seconds)
        return cls([event], event.at_seconds, event.at_seconds)

    @property
    def is_background(self) -> bool:
        """Whether the gateway sent it of its own accord. No client waited for it."""
        return isinstance(event := self.events[0], Request) and event.background

    def follow(self, earlier: "Turn") -> None:
        self.follows = earlier
        earlier.followers.append(self)


def find_turns(trace: Trace) -> list[Turn]:
    """If no two turns overlap, each follows the one before. Otherwise each follows its own."""
    turns = list(_gathered(trace.events))
    is_named = any(request.conversation for request in trace.requests)
    if is_named or _have_overlap(turns):
        turns.sort(key=lambda turn: turn.sent_at_seconds)
        _link_conversations(trace, turns)
    else:
        link_in_order(turns)
    return turns


def link_in_order(turns: list[Turn]) -> None:
    """The order holds even where the times go back."""
    for earlier, turn in pairwise(turns):
        turn.ended_at_seconds = max(turn.ended_at_seconds, earlier.ended_at_seconds)
        turn.follow(earlier)


def _gathered(events: list[AnyEvent]) -> Iterator[Turn]:
    """Sequences that one tenant sent at the same instant are one request."""
    by_sending: dict[tuple[str, float], Turn] = {}
    for event in events:
        turn = Turn.of(event)
        if isinstance(event, Request) and event.sent_at_seconds is not None:
            first = by_sending.setdefault((event.tenant, event.sent_at_seconds), turn)
            if first is not turn:
                first.events.append(event)
                first.ended_at_seconds = max(first.ended_at_seconds, turn.ended_at_seconds)
                continue
        yield turn


def _have_overlap(turns: list[Turn]) -> bool:
    busy_until = -inf
    for turn in turns:
        if turn.is_background:
            continue
        if turn.sent_at_seconds < busy_until:
            return True
        if turn.ended_at_seconds > turn.sent_at_seconds:
            busy_until = turn.ended_at_seconds
    return False


def _link_conversations(trace: Trace, turns: list[Turn]) -> None:
    ended = _EndedTurns(trace)
    running: list[tuple[float, int]] = []  # a heap of ends, each with its turn's index
    for index, turn in enumerate(turns):
        while running and running[0][0] <= turn.sent_at_seconds:
            ended.add(turns[heappop(running)[1]])
        if earlier := ended.take_continued_by(turn.events[0]):
            turn.follow(earlier)
        if not turn.is_background:
            heappush(running, (turn.ended_at_seconds, index))


class _EndedTurns:
    """The turns that a later one may continue."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_name: dict[tuple[str | None, str, str], Turn] = {}
        # By tenant and salt, and then by the last symbol that the next turn must have too.
        self._by_ending: defaultdict[tuple[str, str], dict[int, Turn]] = defaultdict(dict)

    def add(self, turn: Turn) -> None:
        event = turn.events[0]
        if name := _name(event):
            self._by_name[name] = turn
        if isinstance(event, Request) and not event.conversation and (kept := self._kept(event)):
            self._by_ending[event.tenant, event.salt][kept[-1]] = turn

    def take_continued_by(self, event: AnyEvent) -> Turn | None:
        """The turn with the longest prompt that this one extends, or else the last of its name."""
        turn = None
        if isinstance(event, Request) and not event.conversation:
            turn = self._take_extended_by(event)
        if turn is None and (name := _name(event)):
            turn = self._by_name.get(name)
        return turn

    def _take_extended_by(self, request: Request) -> Turn | None:
        by_ending, symbols = self._by_ending[request.tenant, request.salt], request.symbols()
        longest = symbols[:0]
        for ending in by_ending.keys() & symbols:
            earlier = by_ending[ending].events[0]
            assert isinstance(earlier, Request)
            if earlier.prompt_tokens < request.prompt_tokens:
                kept = self._kept(earlier)
                if len(kept) > len(longest) and symbols[: len(kept)] == kept:
                    longest = kept
        if not longest:
            return None
        return by_ending[longest[-1]] if request.background else by_ending.pop(longest[-1])

    def _kept(self, request: Request) -> Tokens:
        """The part of a prompt that its next turn begins with."""
        symbols = request.symbols()
        return symbols[: max(self._trace.prompt_symbols(request, symbols) - _REWRITTEN_SYMBOLS, 0)]


def _name(event: AnyEvent) -> tuple[str | None, str, str] | None:
    if isinstance(event, Request) and event.conversation:
        return event.tenant, "conversation", event.conversation
    if isinstance(event, Request | Purge | Extend) and event.session:
        return event.tenant, "session", event.session
    return None
