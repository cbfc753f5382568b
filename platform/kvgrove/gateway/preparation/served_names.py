"""The names that the model answers to."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from kvgrove.gateway.refusal import Cause, Refusal, shown


class ServedNames:
    """In a name, `*` stands for any text and `?` for one character. Nothing else is special."""

    def __init__(self, names: Sequence[str], max_chars: int) -> None:
        self._names = list(dict.fromkeys(names))
        self._patterns = [name.replace("[", "[[]") for name in self._names]
        self._max_chars = max_chars

    @property
    def listed(self) -> list[str]:
        """The plain names. Without any, the wildcards, each of which matches itself."""
        return [name for name in self._names if not {"*", "?"} & set(name)] or self._names

    def check(self, model: str) -> None:
        if len(model) <= self._max_chars and any(fnmatchcase(model, p) for p in self._patterns):
            return
        raise Refusal(
            Cause.UNKNOWN_MODEL,
            f"The model {shown(model)} does not exist. "
            f"This server has {', '.join(map(repr, self._names))}.",
            "model",
        )
