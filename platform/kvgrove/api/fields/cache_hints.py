"""OpenAI's cache options, and the `cache_control` that clients add to them, as lease times."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from kvgrove.prompts.conversation import join_blocks

Ttl = Literal["5m", "30m", "1h", "12h", "24h"]
Retention = Literal["in_memory", "in-memory", "24h"]

_SECONDS = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43200.0, "24h": 86400.0}


class PromptCacheOptions(Struct, frozen=True):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: Ttl | None = None


class Breakpoint(Struct, frozen=True):
    ttl: Ttl | None = None

    def seconds(self, options: PromptCacheOptions | None) -> float:
        return _SECONDS[self.ttl or (options and options.ttl) or "30m"]


class CacheControl(Struct, frozen=True):
    ttl: Ttl | None = None

    @property
    def seconds(self) -> float:
        return _SECONDS[self.ttl or "5m"]


def prompt_lease_seconds(
    options: PromptCacheOptions | None, retention: Retention | None
) -> float | None:
    """How long the whole prompt is protected."""
    if retention == "24h":
        return _SECONDS[retention]
    if options is not None and options.mode != "explicit":
        return Breakpoint().seconds(options)
    return None


def unmarked_chars(texts: Sequence[str], marks: Sequence[object]) -> int:
    """The length of the blocks after the last one that has a mark, or 0 if none has."""
    marked = [place for place, mark in enumerate(marks) if mark]
    return len(join_blocks(texts[marked[-1] + 1 :])) if marked else 0


def longest(leases: Iterable[float | None]) -> float | None:
    return max((seconds for seconds in leases if seconds is not None), default=None)
