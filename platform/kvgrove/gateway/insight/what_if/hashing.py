"""Turns tokens and names into the keyed hashes that a trace keeps."""

import secrets
from bisect import bisect_left, insort
from collections.abc import Iterable
from hashlib import blake2b

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, as_tokens, common_tokens

_MAX_PREFIXES = 1000
_AES_BYTES = 16
_STRIDE = _AES_BYTES // TOKEN_BYTES


class TraceHasher:
    """Keyed hashes. The key is stored nowhere, so not even the master key opens a trace."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def symbols(self, namespace: Namespace, tokens: Tokens) -> Tokens:
        """For each token, a hash of it and all before it, since the cache matches by token.

        It is a truncated CBC-MAC with a token in each block, which hashes every prefix in one call.
        """
        spread = as_tokens([0]) * (_STRIDE * len(tokens))
        spread[::_STRIDE] = tokens
        key = self._digest("symbols", *namespace)
        cipher = Cipher(algorithms.AES(key), modes.CBC(bytes(_AES_BYTES))).encryptor()
        hashes = as_tokens()
        hashes.frombytes(cipher.update(spread.tobytes()))
        return hashes[::_STRIDE]

    def name(self, tenant_id: str, name: str) -> str:
        """The hash of a session's id, a pin or a salt. An empty name stays empty."""
        return self._digest("name", tenant_id, name)[:8].hex() if name else ""

    def _digest(self, *parts: object) -> bytes:
        return blake2b(ascii(parts).encode(), key=self._key, digest_size=_AES_BYTES).digest()


class PublishedPrefixes:
    """Hashes of the operator's latest prompts, so that a trace shows who begins with one."""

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
