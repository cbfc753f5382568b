"""The hashes under which workers would keep a prompt's pages."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from kvgrove.cluster.router import Chain
from kvgrove_radix.tree.hashes import PageHasher
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import as_tokens


class Chains:
    """Safe in any thread. `holds` says whether any replica has a page."""

    def __init__(self, key: bytes, page_tokens: int, holds: Callable[[int], bool]) -> None:
        self._hasher = PageHasher(key, page_tokens)
        self._page_tokens = page_tokens
        self._holds = holds

    def of(self, namespace: Namespace, prompt: Sequence[int]) -> list[Chain]:
        """The path through what is published, then an older one beside it, if there is one."""
        tokens, size, chain = as_tokens(prompt), self._page_tokens, self._hasher.chain
        stop = (len(tokens) - 1) // size * size  # the last token is always computed
        published = list(takewhile(self._holds, chain(OPERATOR, tokens, 0, stop)))
        own = chain(namespace, tokens, 0, stop)
        if not published:
            return [list(own)]
        rest = chain(namespace, tokens, len(published) * size, stop, published[-1])
        first = next(own)
        return [[*published, *rest], *([[first, *own]] if self._holds(first) else [])]
