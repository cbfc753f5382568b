"""Turns tokens and names into the keyed hashes that a trace keeps."""

import secrets
from hashlib import blake2b

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, as_tokens

_AES_BYTES = 16
_STRIDE = _AES_BYTES // TOKEN_BYTES


class TraceHasher:
    """Its key is stored nowhere, so not even the master key opens an exported trace."""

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
        """Of a session, a pin or a salt. Having none shows."""
        return self._digest("name", tenant_id, name)[:8].hex() if name else ""

    def _digest(self, *parts: object) -> bytes:
        return blake2b(ascii(parts).encode(), key=self._key, digest_size=_AES_BYTES).digest()
