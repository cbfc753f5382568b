"""`kvgrove db`: works on the database itself, with no server."""

import asyncio
import functools
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

from kvgrove.errors import StartError
from kvgrove.settings import MASTER_KEY_VARIABLE, Settings, load_settings, read_secrets
from kvgrove_migrations.schema import Standing, State
from kvgrove_tenants.crypto.master_key import find_vault
from kvgrove_tenants.crypto.rotation import rotate
from kvgrove_tenants.db import backup as backups
from kvgrove_tenants.db.carry_over import CarryOverReport, carry_over
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.dialects import Location, locate
from kvgrove_tenants.db.dialects.sqlite import SQLite
from kvgrove_tenants.errors import StoreError

_MEANINGS: dict[Standing, str] = {
    "current": "up to date",
    "older": "this release's is {release}; a start or `kvgrove db upgrade` migrates it",
    "compatible": "newer than this release's {release}, and compatible with it",
    "incompatible": "newer than this release's {release}, which cannot use it",
}


def _on_database(command: Callable[..., None]) -> Callable[..., None]:
    """Finds the database as `kvgrove serve` does, and passes its settings and its location."""

    @click.option("--config", metavar="FILE", help="The server's TOML file of settings.")
    @click.option("--data-dir", metavar="DIR", help="As for serve. Default: kvgrove-data.")
    @click.option("--database-url", metavar="URL", help="As for serve.")
    @functools.wraps(command)
    def run(config: str | None, **given: Any) -> None:
        flags = {name: given.pop(name) for name in ("data_dir", "database_url")}
        flags = {name: text for name, text in flags.items() if text is not None}
        try:
            settings = load_settings(flags, os.environ, config)
            url = settings.database_url
            command(settings, locate(url) if url else SQLite(settings.database_file), **given)
        except (StartError, StoreError) as error:
            raise click.ClickException(str(error)) from None

    return run


@click.group()
def db() -> None:
    """Migrate, back up and restore the database, and rotate its master key."""


@db.command()
@_on_database
def upgrade(settings: Settings, location: Location) -> None:
    """Create or migrate the schema, as a start does."""
    _show(location, asyncio.run(_state(location, migrate=True)))


@db.command()
@_on_database
def current(settings: Settings, location: Location) -> None:
    """Show the schema's revision. Exits with 1 if this release cannot use it."""
    _require_existing(location)
    state = asyncio.run(_state(location, migrate=False))
    _show(location, state)
    if state.standing == "incompatible":
        raise SystemExit(1)


@db.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_on_database
def backup(settings: Settings, location: Location, file: Path) -> None:
    """Copy a SQLite database to a new FILE. The server may keep running."""
    _require_existing(location)
    backups.back_up(_sqlite(location, "pg_dump --format=custom --file=FILE URL"), file)
    click.echo(f"Backed up {location} to {file}.")
    click.echo(
        "The master key is not in the backup, and no server starts on it without that key. "
        f"Keep a copy of {settings.master_key_file} or {MASTER_KEY_VARIABLE} in another place."
    )


@db.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--as-is", is_flag=True, help="Also undo deletions, revocations and usage.")
@_on_database
def restore(settings: Settings, location: Location, file: Path, as_is: bool) -> None:
    """Replace a SQLite database with the backup in FILE. The old one is kept.

    Tenants that were deleted since the backup and keys that were revoked stay gone, and are listed.
    """

    def check_fingerprint(expected: str | None) -> None:
        given = read_secrets(os.environ).master_key
        if given or settings.master_key_file.exists():
            find_vault(str(file), expected, given, settings.master_key_file)
        elif expected:
            click.echo(
                f"Warning: the server will need the backup's master key, as "
                f"{settings.master_key_file} or in {MASTER_KEY_VARIABLE}.",
                err=True,
            )

    database = _sqlite(
        location,
        "pg_restore --single-transaction --no-owner --dbname=URL FILE",
        "Restore into a new database, and run `kvgrove db carry-over` before a server starts. ",
    )
    kept, report = backups.restore(database, file, check_fingerprint, as_is=as_is)
    click.echo(f"Restored {location} from {file}.")
    if kept:
        click.echo(f"The database that it replaced is kept as {kept}.")
    _show_report(report)
    if as_is or not kept or report.failures:
        click.echo(
            "Warning: tenants that were deleted since the backup, and keys that were revoked or "
            "rotated, may work again. Delete and revoke them once more.",
            err=True,
        )


@db.command("carry-over")
@click.argument("replaced_url")
@_on_database
def carry_over_command(settings: Settings, location: Location, replaced_url: str) -> None:
    """After pg_restore, keep the deletions, revocations and usage of the database at REPLACED_URL.

    Stop the servers first. `kvgrove db restore` does this by itself for SQLite.
    """
    replaced = locate(replaced_url)
    _require_existing(location)
    _require_existing(replaced)
    report = asyncio.run(_carry_over(replaced, location))
    click.echo(f"Compared {location} with {replaced}.")
    _show_report(report)
    if report.failures:
        raise SystemExit(1)


async def _carry_over(replaced_location: Location, location: Location) -> CarryOverReport:
    async with AsyncExitStack() as opened:
        replaced = await Database.connect(replaced_location)
        opened.push_async_callback(replaced.close)
        restored = await Database.open(location)
        opened.push_async_callback(restored.close)
        return await carry_over(replaced, restored)


def _show_report(report: CarryOverReport) -> None:
    for line in report.kept:
        click.echo(line)
    for line in report.failures:
        click.echo(f"Warning: {line}", err=True)


@db.command("rotate-key")
@_on_database
def rotate_key(settings: Settings, location: Location) -> None:
    """Move to a new master key. Servers may keep running.

    With a key file, a new key is made and saved there. With KVGROVE_MASTER_KEY, first set the
    variable to NEW,OLD on every server and here. If it is interrupted, run it again.
    """
    _require_existing(location)
    asyncio.run(_rotate(location, read_secrets(os.environ).master_key, settings.master_key_file))


async def _rotate(location: Location, given: str | None, file: Path) -> None:
    database = await Database.connect(location)
    try:
        old, new, retired_files = await rotate(database, given, file)
        source = MASTER_KEY_VARIABLE if given else file
        if old == new:
            click.echo(f"{location} already has the first key in {source}, fingerprint {new}.")
        else:
            click.echo(f"Rotated the master key of {location} from fingerprint {old} to {new}.")
        click.echo(f"Every server needs the first key in {source}. Keep a copy in another place.")
        if retired_files:
            names = " and ".join(map(str, retired_files))
            click.echo(f"The old key is now in {names}. Move it to that place too.")
        else:
            click.echo(f"The old key may now leave {source}.")
        click.echo("Earlier backups need the old key. Take a new backup.")
        # The data keys, as the old key wrapped them, may linger in free pages.
        await database.compact()
    finally:
        await database.close()


async def _state(location: Location, *, migrate: bool) -> State:
    database = await (Database.open if migrate else Database.connect)(location)
    try:
        return await database.schema_state()
    finally:
        await database.close()


def _show(location: Location, state: State) -> None:
    meaning = _MEANINGS[state.standing].format(release=state.release_revision)
    click.echo(f"{location}: revision {state.revision or 'none'} ({meaning})")


def _require_existing(location: Location) -> None:
    if isinstance(location, SQLite) and not os.path.exists(location.path):
        raise StoreError(
            f"There is no database at {location}. Give the server's --data-dir, --database-url "
            "or --config."
        )


def _sqlite(location: Location, own_tool: str, advice: str = "") -> SQLite:
    if not isinstance(location, SQLite):
        raise StoreError(f"{location} is PostgreSQL. {advice}It has its own tool: {own_tool}")
    return location
