"""API keys: made here, shown once, and stored only as digests."""

import hashlib
import secrets


def new_tenant_key() -> str:
    return f"kvg-{secrets.token_hex(24)}"


def new_admin_key() -> str:
    return f"kvg-admin-{secrets.token_hex(24)}"


def digest(key: str) -> str:
    # A key is 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
