"""Moves the database to a new master key. Data keys stay as they are, and are wrapped anew.

At every moment the key's source holds the key that the database needs: the new one is saved before
the transaction, and the old one leaves after it. A rotation that was cut short is simply run again.
"""

import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select, update

from kvgrove_tenants.crypto.master_key import (
    FINGERPRINT,
    OPERATOR_KEY,
    VARIABLE,
    read_keys,
    recorded,
    unlock,
)
from kvgrove_tenants.crypto.vault import KEY_BYTES, OPERATOR_ID, Vault, fingerprint_of
from kvgrove_tenants.db.audit import EVERYTHING, AuditLog
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.files import replace_file
from kvgrove_tenants.db.tables import InstallationRow, TenantRow
from kvgrove_tenants.directory.admin_keys import DB_COMMAND
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.stored.warmups import reseal_operator_scripts


class Rotated(NamedTuple):
    old_fingerprint: str  # equal to the new one if the database had it already
    new_fingerprint: str
    retired_files: list[Path]


async def rotate(database: Database, given: str | None, file: Path) -> Rotated:
    """Rotate to the first key in `given`, or else in `file`. A file with one key gets a new one."""
    async with database.reading() as session:
        if await recorded(session, FINGERPRINT) is None:
            raise StoreError(f"No server has started on {database.location}, so it has no key yet.")
    vault = await unlock(database, given, file)
    file = file.resolve()
    with nullcontext() if given else _alone_in(file.parent):
        keys = read_keys(given, file)
        if len(keys) == 1:
            if given:
                raise StoreError(
                    f"{VARIABLE} holds one key, and a new one would have nowhere to be saved. Make "
                    f"one with `openssl rand -hex {KEY_BYTES}`, and set the variable to NEW,OLD "
                    "here and on every server. Nothing was changed."
                )
            keys = [os.urandom(KEY_BYTES), *keys]
            _save(file, keys)
        new = fingerprint_of(keys[0])
        old = await _rewrap(database, vault, new)
        # A mounted secret cannot be written; its owner removes the old key.
        writable = not given and os.access(file.parent, os.W_OK)
        return Rotated(old, new, _retire(file, keys) if writable else [])


async def _rewrap(database: Database, vault: Vault, new: str) -> str:
    """Rewrap the data keys in one transaction, and return the previous fingerprint."""
    async with AuditLog(database, time.time).change(DB_COMMAND) as change:
        session = change.session
        binding = await session.get_one(InstallationRow, FINGERPRINT)
        if (old := binding.value) == new:
            return old
        tenants = [
            {"id": tenant_id, "wrapped_data_key": vault.rewrap(tenant_id, wrapped, new)}
            for tenant_id, wrapped in await session.execute(
                select(TenantRow.id, TenantRow.wrapped_data_key)
            )
        ]
        if tenants:
            await session.execute(update(TenantRow), tenants)
        operator = await session.get_one(InstallationRow, OPERATOR_KEY)
        operator.value = vault.rewrap(OPERATOR_ID, bytes.fromhex(operator.value), new).hex()
        await reseal_operator_scripts(session, vault.scripts_key(old), vault.scripts_key(new))
        binding.value = new
        change.note("master_key.rotate", "master key", {"before": old, "after": new}, EVERYTHING)
    return old


def _retire(file: Path, keys: Sequence[bytes]) -> list[Path]:
    """Save each old key in a file of its own, since earlier backups need it."""
    retired = {Path(f"{file}.retired-{fingerprint_of(key)}"): key for key in keys[1:]}
    for path, key in retired.items():
        _save(path, [key])
    _save(file, keys[:1])
    return list(retired)


def _save(file: Path, keys: Sequence[bytes]) -> None:
    try:
        replace_file(file, (",\n".join(key.hex() for key in keys) + "\n").encode())
    except OSError as error:
        raise StoreError(
            f"Cannot write {file}: {error.strerror}. No key is lost; run this again once it can be "
            "written."
        ) from None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Lock out other rotations.

    Two rotations would each save a key, and the database could get the one that was lost.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"Another rotation is running in {folder}.") from None
        yield
    finally:
        os.close(descriptor)
