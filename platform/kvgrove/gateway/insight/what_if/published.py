"""Lets a trace show where a tenant's prompt begins with a published one."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from kvgrove.gateway.insight.what_if.hashing import TraceHasher
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, common_tokens

_MAX_PREFIXES = 1000


class PublishedPrefixes:
    """The operator's latest prompts, as hashes."""

    def __init__(self, hasher: TraceHasher, max_bytes: int) -> None:
        self._hasher = hasher
        self._max_bytes = max_bytes
        self._by_age: dict[bytes, None] = {}
        self._sorted: list[bytes] = []
        self._longest_tokens = 0

    def symbols(self, namespace: Namespace, tokens: Tokens) -> Tokens:
        """The operator's as far as the tokens are published, and from there the tenant's own."""
        symbols = self._hasher.symbols(namespace, tokens)
        if namespace == OPERATOR:
            self._add(symbols.tobytes())
        elif self._sorted:
            public = self._hasher.symbols(OPERATOR, tokens[: self._longest_tokens])
            index = bisect_left(self._sorted, key := public.tobytes())
            neighbours = self._sorted[max(index - 1, 0) : index + 1]
            shared = max(common_tokens(key, each) for each in neighbours)
            symbols[:shared] = public[:shared]
        return symbols

    def keep_only(self, prompts: Iterable[Tokens]) -> None:
        kept = {self._hasher.symbols(OPERATOR, tokens).tobytes() for tokens in prompts}
        self._by_age = {prefix: None for prefix in self._by_age if prefix in kept}
        self._sorted = sorted(self._by_age)

    def _add(self, prefix: bytes) -> None:
        if self._by_age.pop(prefix, True):
            insort(self._sorted, prefix)
        self._by_age[prefix] = None
        while len(self._sorted) > _MAX_PREFIXES or sum(map(len, self._sorted)) > self._max_bytes:
            del self._by_age[oldest := next(iter(self._by_age))]
            self._sorted.remove(oldest)
        self._longest_tokens = max(map(len, self._sorted), default=0) // TOKEN_BYTES
