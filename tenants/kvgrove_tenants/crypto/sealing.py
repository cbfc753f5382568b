"""Encrypts what is stored for a tenant or the operator, bound to the place where it belongs."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_VERSION = b"\x01"
_NONCE_BYTES = 12


def seal(key: bytes, place: str, data: bytes) -> bytes:
    """A version byte, a nonce, then AES-256-GCM of `data` with `place` as associated data."""
    nonce = os.urandom(_NONCE_BYTES)
    return _VERSION + nonce + AESGCM(key).encrypt(nonce, data, place.encode())


def unseal(key: bytes, place: str, sealed: bytes) -> bytes | None:
    """The decrypted data.

    None if it is damaged, or was sealed with another key or for another place.
    """
    nonce, body = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
    if sealed[:1] != _VERSION or len(nonce) < _NONCE_BYTES:
        return None
    try:
        return AESGCM(key).decrypt(nonce, body, place.encode())
    except InvalidTag:
        return None
