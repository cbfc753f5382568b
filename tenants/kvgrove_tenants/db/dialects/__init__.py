"""What differs between the databases that kvgrove runs on, one module each."""

import re

from kvgrove_tenants.db.dialects.postgresql import PostgreSQL
from kvgrove_tenants.db.dialects.sqlite import SQLite
from kvgrove_tenants.errors import StoreError

Location = SQLite | PostgreSQL


def locate(url: str) -> Location:
    """Parse a database URL without connecting.

    No message repeats the URL, which may hold a password.
    """
    expected = (
        "it must look like sqlite:////path/to/kvgrove.db or postgresql://user:password@host/name"
    )
    parts = re.fullmatch(r"([a-z][a-z0-9]*)(?:\+\w+)?://(.*)", url.strip(), re.IGNORECASE)
    if parts is None:
        raise StoreError(f"The database URL cannot be parsed: {expected}.")
    scheme, rest = parts[1].lower(), parts[2]
    if scheme == "sqlite":
        return SQLite.from_url(f"sqlite://{rest}")
    if scheme in ("postgresql", "postgres"):
        return PostgreSQL(f"postgresql://{rest}")
    raise StoreError(f"{scheme} is not a supported database: {expected}.")
