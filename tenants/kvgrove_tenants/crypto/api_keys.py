"""API keys: made here, shown once, and stored only as digests."""

import hashlib
import re
import secrets

_KEY_BYTES = 24


def new_tenant_key() -> str:
    return tenant_key_from(secrets.token_bytes(_KEY_BYTES))


def tenant_key_from(secret: bytes) -> str:
    return f"kvg-{secret[:_KEY_BYTES].hex()}"


def new_admin_key() -> str:
    return f"kvg-admin-{secrets.token_hex(_KEY_BYTES)}"


def is_well_formed(key: str) -> bool:
    return re.fullmatch(rf"kvg-(admin-)?[0-9a-f]{{{2 * _KEY_BYTES}}}", key) is not None


def hint(key: str) -> str:
    """The part of a key that listings show, enough to tell keys apart."""
    return f"{key.rpartition('-')[0]}-...{key[-4:]}"


def digest(key: str) -> str:
    # A key is 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
