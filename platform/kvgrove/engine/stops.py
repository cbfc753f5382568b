"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    """Passes text on up to the first stop string. How the text is cut never changes the result.

    The first stop string is the one that ends first; of several that end together, the longest.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = tuple(stop for stop in stops if stop)
        self._held = ""
        self.match: str | None = None

    @property
    def stopped(self) -> bool:
        return self.match is not None

    def push(self, text: str) -> str:
        """Return the text that can no longer become part of a stop string."""
        if not self._stops:
            return text
        if self.stopped:
            return ""
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.match, self._held = text[start:end], ""
            return text[:start]
        safe = min(_unfinished_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held


def _unfinished_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts, or the end of `text`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0:
        if stop.startswith(text[at:]):
            return at
        at = text.find(stop[0], at + 1)
    return len(text)
