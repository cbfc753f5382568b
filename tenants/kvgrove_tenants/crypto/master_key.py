"""Finds the master key, or makes it at the first start, and binds the database to it."""

import base64
import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_migrations.schema import installation_value
from kvgrove_tenants.crypto.vault import KEY_BYTES, OPERATOR_ID, Vault, fingerprint_of
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.files import sync
from kvgrove_tenants.db.tables import InstallationRow
from kvgrove_tenants.errors import StoreError

VARIABLE = "KVGROVE_MASTER_KEY"
# Names in the table `installation`.
FINGERPRINT = "master_key_fingerprint"
OPERATOR_KEY = "operator_data_key"

_MAX_FILE_BYTES = 4096


async def unlock(database: Database, given: str | None, file: Path) -> Vault:
    """Check the master key, then migrate. `given` is the variable's text, and beats the file.

    With a wrong or missing key, this raises StoreError before it changes anything.
    """
    async with database.reading() as session:
        expected = await recorded(session, FINGERPRINT)
        wrapped = await recorded(session, OPERATOR_KEY)
    vault = find_vault(str(database.location), expected, given, file)
    await database.migrate()
    if not (expected and vault and wrapped):
        async with database.writing() as session:
            # Another start may have got here first.
            expected = await recorded(session, FINGERPRINT)
            while not (vault := find_vault(str(database.location), expected, given, file)):
                _create(file)
            if not expected:
                session.add(InstallationRow(name=FINGERPRINT, value=vault.fingerprint))
            if not (wrapped := await recorded(session, OPERATOR_KEY)):
                wrapped = vault.new_data_key(OPERATOR_ID).hex()
                session.add(InstallationRow(name=OPERATOR_KEY, value=wrapped))
    vault.open_operator_key(bytes.fromhex(wrapped))
    return vault


def check_form(given: str | None, file: Path) -> None:
    """Refuse what is no key at all, before a database is created for it."""
    find_vault("", None, given, file)


async def recorded_fingerprint(session: AsyncSession) -> str | None:
    return await session.scalar(select(InstallationRow.value).filter_by(name=FINGERPRINT))


async def recorded(session: AsyncSession, name: str) -> str | None:
    """A value in the installation's table. It can be read before the schema exists."""
    return await (await session.connection()).run_sync(installation_value, name)


def read_keys(given: str | None, file: Path) -> list[bytes]:
    """The master keys that are configured.

    A rotation has several, with commas between them and the new one first.
    """
    source, text = (VARIABLE, given) if given else (str(file), _read(file))
    if text is None:
        return []
    parts = [part for part in text.split(",") if part.strip()] or [text]
    return list(dict.fromkeys(_decode(part, source) for part in parts))


def find_vault(database: str, expected: str | None, given: str | None, file: Path) -> Vault | None:
    """The key with the `expected` fingerprint. None if there is no key and none is expected."""
    keys = {fingerprint_of(key): key for key in read_keys(given, file)}
    if not keys:
        if expected:
            raise StoreError(
                f"The master key of the database {database} is missing: {VARIABLE} is "
                f"not set and {file} does not exist. Put the file back, or set the variable to "
                "its text. Nothing was changed."
            )
        return None
    if expected and expected not in keys:
        retired = Path(f"{file}.retired-{expected}")
        raise StoreError(
            f"The master key in {VARIABLE if given else file} is not the one that the database "
            f"{database} needs: its fingerprint is {' and '.join(keys)}, not {expected}. "
            + (f"That key is in {retired}. " if os.path.exists(retired) else "")
            + "Nothing was changed."
        )
    return Vault(keys[expected or next(iter(keys))], partial(read_keys, given, file))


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
    """Write a new key file atomically and durably. An existing file is never replaced."""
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
