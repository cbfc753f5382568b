"""Finds stop strings in text that arrives in pieces."""

from functools import partial


class StopMatcher:
    """Passes text on up to the first stop string. How the text is cut never changes the result.

    The first stop string is the one that ends first; of several that end together, the longest.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = tuple(filter(None, stops))
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self._hidden: list[tuple[int, int]] = []  # the spans of `_held` that are never passed on
        # For each stop, the first place in `_held` where it could still begin.
        self._starts = [0] * len(self._stops)
        self.match: str | None = None

    @property
    def stopped(self) -> bool:
        return self.match is not None

    def push(self, text: str, *, is_hidden: bool = False) -> str:
        """Return the text that can no longer become part of a stop string.

        Hidden text, such as a special token's spelling, can match but is never returned.
        """
        if self.match is not None:
            return ""
        if not self._held and self._initials.isdisjoint(text):
            return "" if is_hidden else text
        if is_hidden:
            self._hidden.append((len(self._held), len(self._held) + len(text)))
        text = self._held = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if not found:
            starts = list(map(partial(_unfinished_start, text), self._stops, self._starts))
            safe = min(starts)
            self._starts = [start - safe for start in starts]
            return self._release(safe)
        end, start = min(found)
        self.match = text[start:end]
        passed = self._release(start)
        self._held = ""
        return passed

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        self._starts = [0] * len(self._stops)
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self._hidden:
            for start, end in reversed(self._hidden):
                text = text[:start] + text[end:]
            self._hidden = [
                (max(start - count, 0), end - count) for start, end in self._hidden if end > count
            ]
        return text


def _unfinished_start(text: str, stop: str, earliest: int) -> int:
    """Where the longest tail of `text` that begins `stop` starts, or the end of `text`."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0:
        if stop.startswith(text[at:]):
            return at
        at = text.find(stop[0], at + 1)
    return len(text)
