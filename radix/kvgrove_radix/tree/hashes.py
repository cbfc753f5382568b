"""A prefix's identity: a keyed hash for each page, chained over all that precedes it."""

from collections.abc import Iterator
from hashlib import blake2b

from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens

_HASH_BYTES = 8
_MARK = int.from_bytes(b"snapshot")


def snapshot_mark(page_hash: int) -> int:
    """The hash that says that a snapshot follows the whole page with this hash."""
    return page_hash ^ _MARK


class PageHasher:
    """Without the key, a hash confirms no guess about the tokens. Safe to share among threads."""

    def __init__(self, key: bytes, page_tokens: int) -> None:
        self._keyed = blake2b(key=key, digest_size=_HASH_BYTES)
        self._page_tokens = page_tokens

    def fingerprint(self, namespace: Namespace, tokens: Tokens) -> int:
        """The identity of a run of tokens, wherever it stands."""
        state = self._keyed.copy()
        state.update(b"run" + ascii(tuple(namespace)).encode() + tokens.tobytes())
        return int.from_bytes(state.digest())

    def snapshot(self, namespace: Namespace, previous: int, tokens: Tokens) -> int:
        """The identity of a snapshot after `tokens`, which follow the page with hash `previous`."""
        state = self._keyed.copy()
        state.update(b"snapshot" + ascii(tuple(namespace)).encode())
        state.update(previous.to_bytes(_HASH_BYTES) + tokens.tobytes())
        return int.from_bytes(state.digest())

    def chain(
        self, namespace: Namespace, tokens: Tokens, start: int, stop: int, previous: int = 0
    ) -> Iterator[int]:
        """The hashes of the pages of tokens[start:stop], the last of which may be partly filled.

        `start` is a page edge, and `previous` the hash of the page before it.
        """
        seeded = self._keyed.copy()
        seeded.update(ascii(tuple(namespace)).encode())
        digest = previous.to_bytes(_HASH_BYTES)
        for edge in range(start, stop, self._page_tokens):
            state = seeded.copy()
            state.update(digest + tokens[edge : min(edge + self._page_tokens, stop)].tobytes())
            digest = state.digest()
            yield int.from_bytes(digest)
