"""The master key wraps a data key for each tenant, from which that tenant's other keys derive."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from kvgrove_tenants.errors import StoreError

KEY_BYTES = 32
OPERATOR_ID = ""  # in a tenant id's place, for the operator's own data key


class Vault:
    """Key wrapping and derivation under the master key.

    Stored keys and hashes depend on every label here, so none may ever change.

    The database may move to another master key at any time. So whoever stores something under one
    passes the `fingerprint` that the same transaction has read. None is this vault's first key.
    """

    def __init__(
        self, master_key: bytes, other_keys: Callable[[], Iterable[bytes]] = tuple
    ) -> None:
        """`other_keys` is called whenever the keys met so far do not do."""
        self.fingerprint = fingerprint_of(master_key)
        self._master_keys = {self.fingerprint: master_key}
        self._other_keys = other_keys
        self._operator_data_key = master_key  # until the database's is opened

    def new_data_key(self, tenant_id: str, fingerprint: str | None = None) -> bytes:
        """A random key, wrapped so that it opens only with this master key and for this tenant."""
        return self._wrap(tenant_id, os.urandom(KEY_BYTES), fingerprint)

    def rewrap(self, tenant_id: str, wrapped: bytes, fingerprint: str) -> bytes:
        """The same data key, under another master key."""
        return self._wrap(tenant_id, self._unwrap(tenant_id, wrapped), fingerprint)

    def opens(self, tenant_id: str, wrapped: bytes) -> bool:
        with suppress(StoreError):
            return bool(self._unwrap(tenant_id, wrapped))
        return False

    def derive(self, tenant_id: str, wrapped: bytes, purpose: str) -> bytes:
        """The tenant's key for `purpose`. Raises StoreError if `wrapped` is not this tenant's."""
        return _expand(self._unwrap(tenant_id, wrapped), f"purpose {purpose}")

    def open_operator_key(self, wrapped: bytes) -> None:
        self._operator_data_key = self._unwrap(OPERATOR_ID, wrapped)

    def operator_key(self, purpose: str) -> bytes:
        """The key for data that belongs to no tenant.

        Like a tenant's keys, it outlasts a rotation.
        """
        return _expand(self._operator_data_key, f"operator {purpose}")

    def scripts_key(self, fingerprint: str | None) -> bytes:
        """The key for the operator's warmup scripts. A rotation encrypts them again."""
        return _expand(self._master_key(fingerprint), "operator storage")

    def _wrap(self, tenant_id: str, data_key: bytes, fingerprint: str | None) -> bytes:
        return aes_key_wrap(_wrapping_key(self._master_key(fingerprint), tenant_id), data_key)

    def _unwrap(self, tenant_id: str, wrapped: bytes) -> bytes:
        for _ in range(2):
            for master_key in list(self._master_keys.values()):
                with suppress(InvalidUnwrap, ValueError):
                    return aes_key_unwrap(_wrapping_key(master_key, tenant_id), wrapped)
            self._look_again()
        whose = f"tenant {tenant_id}" if tenant_id else "the operator"
        raise StoreError(
            f"The data key of {whose} is damaged, or was made with another master key."
        )

    def _master_key(self, fingerprint: str | None) -> bytes:
        fingerprint = fingerprint or self.fingerprint
        if fingerprint not in self._master_keys:
            self._look_again()
        if fingerprint not in self._master_keys:
            raise StoreError(
                f"The master key was rotated to the one with the fingerprint {fingerprint}, which "
                "this server lacks. Put it in the key file, or restart with it in the variable."
            )
        return self._master_keys[fingerprint]

    def _look_again(self) -> None:
        with suppress(StoreError):  # the caller says which key is missing
            self._master_keys.update({fingerprint_of(key): key for key in self._other_keys()})


def fingerprint_of(master_key: bytes) -> str:
    """A digest that identifies a master key without revealing it."""
    return _expand(master_key, "fingerprint")[:16].hex()


def _wrapping_key(master_key: bytes, tenant_id: str) -> bytes:
    return _expand(master_key, f"wrap {tenant_id}")


def _expand(key: bytes, label: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"kvgrove {label}".encode()).derive(key)
