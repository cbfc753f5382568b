"""Finds the master key, or makes it at the first start, and binds the database to it."""

import base64
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_migrations.schema import installation_value
from kvgrove_tenants.database import Database
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.files import sync
from kvgrove_tenants.tables import InstallationRow
from kvgrove_tenants.vault import KEY_BYTES, Vault

VARIABLE = "KVGROVE_MASTER_KEY"
FINGERPRINT = "master_key_fingerprint"  # its name in the table `installation`

_MAX_FILE_BYTES = 4096


async def unlock(database: Database, given: str | None, file: Path) -> Vault:
    """Check the master key, then migrate. `given` is the variable's text, and beats the file.

    With a wrong or missing key, this raises StoreError before it changes anything.
    """
    async with database.reading() as session:
        expected = await _recorded_fingerprint(session)
    vault = find_vault(str(database.location), expected, given, file)
    await database.migrate()
    if expected and vault:
        return vault
    async with database.writing() as session:
        # Another start may have got here first.
        expected = await _recorded_fingerprint(session)
        while not (vault := find_vault(str(database.location), expected, given, file)):
            _create(file)
        if not expected:
            session.add(InstallationRow(name=FINGERPRINT, value=vault.fingerprint))
    return vault


def check_form(given: str | None, file: Path) -> None:
    """Refuse what is no key at all, before a database is created for it."""
    find_vault("", None, given, file)


async def _recorded_fingerprint(session: AsyncSession) -> str | None:
    return await (await session.connection()).run_sync(installation_value, FINGERPRINT)


def find_vault(database: str, expected: str | None, given: str | None, file: Path) -> Vault | None:
    """The key with the `expected` fingerprint. None if there is no key and none is expected."""
    source, text = (VARIABLE, given) if given else (str(file), _read(file))
    if text is None:
        if expected:
            raise StoreError(
                f"The master key of the database {database} is missing: {VARIABLE} is "
                f"not set and {file} does not exist. Put the file back, or set the variable to "
                "its text. Nothing was changed."
            )
        return None
    vault = Vault(_decode(text, source))
    if expected and vault.fingerprint != expected:
        raise StoreError(
            f"The master key in {source} is not the one that the database {database} "
            f"was made with: its fingerprint is {vault.fingerprint}, not {expected}. "
            "Nothing was changed."
        )
    return vault


def _read(file: Path) -> str | None:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES)
    except OSError as error:
        # A link to a volume that is not mounted must not be taken for a first start.
        if isinstance(error, FileNotFoundError) and not file.is_symlink():
            return None
        raise StoreError(f"Cannot read the master key {file}: {error.strerror}.") from None
    # A key is ASCII, so this drops the byte order marks and padding of UTF-8, -16 and -32 alike.
    return data.replace(b"\0", b"").decode("ascii", errors="ignore")


def _decode(text: str, source: str) -> bytes:
    text = "".join(text.lstrip("\ufeff").split())
    with suppress(ValueError):
        if len(text) == 2 * KEY_BYTES:
            return bytes.fromhex(text)
        key = base64.b64decode(text.rstrip("=") + "=", altchars=b"-_", validate=True)
        if len(key) == KEY_BYTES:
            return key
    raise StoreError(
        f"{source} does not hold a master key, which is {KEY_BYTES} random bytes in hex or "
        f"base64, as from `openssl rand -hex {KEY_BYTES}`. It has {len(text)} characters."
    )


def _create(file: Path) -> None:
    """The file appears whole, is on disk before anything depends on it, and replaces nothing."""
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, prefix=f".{file.name}.") as draft:
            print(os.urandom(KEY_BYTES).hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, file)
        sync(file.parent)
    except OSError as error:
        raise StoreError(
            f"Cannot save a master key as {file}: {error.strerror}. "
            f"Choose another --data-dir, or set {VARIABLE}."
        ) from None
