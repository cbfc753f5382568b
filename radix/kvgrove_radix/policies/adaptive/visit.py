"""What a request shows about its pages: the signs that sort them into kinds."""

from enum import IntEnum
from typing import NamedTuple

_TOP_COUNT_CLASS = 4
_TOP_SIZE_CLASS = 5


class Part(IntEnum):
    TRUNK = 0  # shared by several branches, as a system prompt is
    BRANCH = 1  # shared by several conversations, as a document is
    BODY = 2  # one conversation's prompt
    TAIL = 3  # the page of the prompt's last token, and the reply: they often come back changed


# A part and then ever finer signs, so that each prefix of a kind is a broader kind.
Kind = tuple[int, ...]


class Stretch(NamedTuple):
    """The pages of one kind, from this depth to the next stretch."""

    start: int
    kind: Kind


class Visit(NamedTuple):
    """A request's place among those before it. Depths are in pages from the root.

    |-- trunk --|-- branch --|------------ body ------------|-- tail --
                branch_start body_start      known          tail_start
    """

    branch_start: int
    body_start: int
    tail_start: int
    known: int  # how much of it earlier requests had sent
    forks: int  # how often conversations have begun at its branch
    turn: int

    @classmethod
    def after(cls, last: "Visit | None", known: int, prompt_pages: int) -> "Visit":
        """`last` is the latest request that used the deepest of the `known` pages."""
        tail_start = max(prompt_pages - 1, 0)
        if last is None:
            return cls(0, known, tail_start, known, 1, 0)
        if known <= last.branch_start:
            return cls(0, known, tail_start, known, 2**_TOP_COUNT_CLASS, 0)
        if known <= last.body_start:
            return cls(last.branch_start, known, tail_start, known, last.forks + 1, 0)
        if known <= last.known < last.tail_start:  # it takes up nothing of what `last` added
            return cls(last.body_start, known, tail_start, known, last.turn + 1, 0)
        return cls(last.branch_start, last.body_start, tail_start, known, last.forks, last.turn + 1)

    def stretch_before(self, depth: int) -> Stretch:
        """The one that holds the last page before `depth`."""
        if depth <= self.branch_start:
            return Stretch(0, (Part.TRUNK,))
        if depth <= self.body_start:
            return Stretch(self.branch_start, (Part.BRANCH, _count_class(self.forks)))
        new_pages = max(self.tail_start + 1 - self.known, 0)
        size_class = min((new_pages.bit_length() + 1) // 2, _TOP_SIZE_CLASS)  # by powers of four
        signs = _count_class(self.turn), size_class
        if depth <= self.tail_start:
            return Stretch(self.body_start, (Part.BODY, *signs))
        return Stretch(max(self.body_start, self.tail_start), (Part.TAIL, *signs))


def _count_class(count: int) -> int:
    return min(count.bit_length(), _TOP_COUNT_CLASS)
