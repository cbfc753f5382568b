"""Tells the special tokens that a template wrote from text that only spells one.

The template's own tokens are marked before it runs, so nothing it does with a client's text
(trimming, joining, replacing) can make one. The marks are lone surrogates, which are replaced in
requests: knowing them is no help to a client.
"""

import re
from collections.abc import Collection, Iterator

_OPEN, _CLOSE = "\ud800", "\ud801"  # around a whole token
_OPEN_BUILT, _CLOSE_BUILT = "\ud802", "\ud803"  # around '<|' + role + '|>'
_MARKED = re.compile(
    f"{_OPEN}([^{_OPEN}-{_CLOSE_BUILT}]+){_CLOSE}"
    f"|{_OPEN_BUILT}([^{_OPEN}-{_CLOSE_BUILT}]+){_CLOSE_BUILT}"
)
_ANY_MARK = re.compile(f"[{_OPEN}-{_CLOSE_BUILT}]")
_ROLE = re.compile("system|user|assistant|tool", re.IGNORECASE)


def unmark(text: str) -> str:
    return _ANY_MARK.sub("", text)


class Marks:
    """Marks the special tokens in one template's strings, and finds them in its output."""

    def __init__(self, spellings: Collection[str], literals: Collection[str]) -> None:
        self._spellings = frozenset(spellings)
        longest_first = sorted(spellings, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Some templates build a token around the role: its halves, by the token's spelling.
        self._built: dict[str, tuple[str, str]] = {}
        for spelling in spellings:
            if role := _ROLE.search(spelling):
                head, tail = spelling[: role.start()], spelling[role.end() :]
                has_head = any(literal.endswith(head) for literal in literals)
                has_tail = any(literal.startswith(tail) for literal in literals)
                if head and tail and has_head and has_tail:
                    self._built[spelling] = head, tail

    def mark(self, literal: str) -> str:
        marked = self.pattern.sub(lambda token: _OPEN + token[0] + _CLOSE, literal)
        for head, tail in set(self._built.values()):
            if marked.startswith(tail):
                marked = tail + _CLOSE_BUILT + marked.removeprefix(tail)
            if marked.endswith(head):
                marked = marked.removesuffix(head) + _OPEN_BUILT + head
        return marked

    def split(self, rendered: str) -> Iterator[str]:
        """Yield text and special tokens in turn, beginning and ending with text."""
        start = 0
        for found in _MARKED.finditer(rendered):
            if found[1] in self._spellings or found[2] in self._built:
                yield unmark(rendered[start : found.start()])
                yield found[1] or found[2]
                start = found.end()
        yield unmark(rendered[start:])
