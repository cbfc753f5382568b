"""The master key wraps a data key for each tenant, from which that tenant's other keys derive."""

import os

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from kvgrove_tenants.errors import StoreError

KEY_BYTES = 32


class Vault:
    """Stored keys and hashes depend on every label here, so none may ever change."""

    def __init__(self, master_key: bytes) -> None:
        self._master_key = master_key
        # It tells one master key from another, and reveals neither.
        self.fingerprint = _expand(master_key, "fingerprint")[:16].hex()

    def new_data_key(self, tenant_id: str) -> bytes:
        """A random key, wrapped so that it opens only with this master key and for this tenant."""
        return aes_key_wrap(self._wrapping_key(tenant_id), os.urandom(KEY_BYTES))

    def derive(self, tenant_id: str, wrapped: bytes, purpose: str) -> bytes:
        """The tenant's key for `purpose`. Raises StoreError if `wrapped` is not this tenant's."""
        try:
            data_key = aes_key_unwrap(self._wrapping_key(tenant_id), wrapped)
        except (InvalidUnwrap, ValueError):
            raise StoreError(
                f"The data key of tenant {tenant_id} is damaged, or was made with another "
                "master key."
            ) from None
        return _expand(data_key, f"purpose {purpose}")

    def operator_key(self, purpose: str) -> bytes:
        """For what belongs to no tenant."""
        return _expand(self._master_key, f"operator {purpose}")

    def _wrapping_key(self, tenant_id: str) -> bytes:
        return _expand(self._master_key, f"wrap {tenant_id}")


def _expand(key: bytes, label: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"kvgrove {label}".encode()).derive(key)
