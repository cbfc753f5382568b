"""Pairs tool results with their calls, and puts them in the order of those calls.

Most templates print no call ids, so a model takes the n-th result for the answer to the n-th call.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from kvgrove.prompts.conversation import Message, ToolCall

MISSING_RESULT = "[No result was given for this call.]"

_CallPlace = tuple[int, int]  # the index of a call's message, and the call's index in it


class Placed(NamedTuple):
    """A message in the prompt's order."""

    request_index: int | None  # None for one that the server added
    message: Message


def in_call_order(messages: list[Message]) -> list[Placed]:
    """Each turn's results follow it directly, in the order of its calls.

    A result gets its call's name, and a call without arguments gets an empty object.
    """
    results = _results_by_call(messages)
    paired = {index for indexes in results.values() for index in indexes}
    placed = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            calls = tuple(map(_with_arguments, message.tool_calls))
            placed.append(Placed(index, replace(message, tool_calls=calls)))
            answers = [results.get((index, place), []) for place in range(len(calls))]
            placed += _results_of_turn(messages, calls, answers)
        elif index not in paired:
            placed.append(Placed(index, message))
    return placed


def _with_arguments(call: ToolCall) -> ToolCall:
    return call if call.arguments.strip() else replace(call, arguments="{}")


def _results_of_turn(
    messages: list[Message], calls: tuple[ToolCall, ...], answers: list[list[int]]
) -> Iterator[Placed]:
    """`answers` has the indexes of each call's results."""
    answered_calls = max((place + 1 for place, each in enumerate(answers) if each), default=0)
    for call, indexes in zip(calls[:answered_calls], answers, strict=False):
        if not indexes:
            # Without it, the next call's result would take this call's place.
            yield Placed(None, Message("tool", MISSING_RESULT, (), call.id, call.name))
        elif len(calls) > 1:
            # So would a second result of this call.
            content = "\n".join(messages[index].content for index in indexes)
            yield Placed(indexes[0], replace(_named(messages[indexes[0]], call), content=content))
        else:
            yield from (Placed(index, _named(messages[index], call)) for index in indexes)


def _named(result: Message, call: ToolCall) -> Message:
    return result if result.name else replace(result, name=call.name)


def _results_by_call(messages: list[Message]) -> dict[_CallPlace, list[int]]:
    """The indexes of the results that answer each call."""
    results: dict[_CallPlace, list[int]] = {}
    open_calls = _OpenCalls()
    turn: int | None = None  # the message with calls that the present run of results follows
    answered: dict[str, _CallPlace] = {}  # by id, in the present run
    unknown: defaultdict[int, deque[int]] = defaultdict(deque)  # by turn
    for index, message in enumerate(messages):
        open_calls.add(index, message)
        if message.role != "tool":
            turn = index if message.tool_calls else None
            answered.clear()
        elif call := open_calls.take(message) or answered.get(message.tool_call_id):
            results.setdefault(call, []).append(index)
            answered[message.tool_call_id] = call
        elif turn is not None:
            unknown[turn].append(index)
    # Results whose ids match no call answer the calls that are left, by position.
    for turn, indexes in unknown.items():
        for place in range(len(messages[turn].tool_calls)):
            if indexes and (turn, place) not in results:
                results[turn, place] = [indexes.popleft()]
    return results


class _OpenCalls:
    """The calls that have no result yet. An id may repeat within a turn and across turns."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, ...], deque[_CallPlace]] = {}  # by id, and by id and name
        self._taken: set[_CallPlace] = set()
        self._keys_of_turn: set[tuple[str, ...]] = set()

    def add(self, index: int, message: Message) -> None:
        """Call it for every message. A later turn's calls replace earlier ones with their ids."""
        if message.role != "assistant":
            self._keys_of_turn.clear()
        for place, call in enumerate(message.tool_calls):
            for key in ((call.id,), (call.id, call.name)):
                if key not in self._keys_of_turn:
                    self._keys_of_turn.add(key)
                    self._calls[key] = deque()
                self._calls[key].append((index, place))

    def take(self, result: Message) -> _CallPlace | None:
        """The first open call with the result's id. One that has its name too goes before it."""
        for key in ((result.tool_call_id, result.name), (result.tool_call_id,)):
            calls = self._calls.get(key)
            while calls:
                call = calls.popleft()
                if call not in self._taken:
                    self._taken.add(call)
                    return call
        return None
