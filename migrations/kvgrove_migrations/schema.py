"""Where a database's schema stands against this release, and how it gets to the newest revision.

A revision's module may set `compatible_from` to the oldest revision whose release still works on
the schema that it leaves. Without it, no older release does. docs/contributing.md has the rule.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, column, delete, insert, inspect, select, table

SCRIPTS = Path(__file__).parent

# Every release reads these, whatever revision it knows, so they never change.
_INSTALLATION = table("installation", column("name"), column("value"))
_COMPATIBLE_FROM = "schema_compatible_from"

Standing = Literal["older", "current", "compatible", "incompatible"]


@dataclass(frozen=True, slots=True)
class State:
    revision: str | None  # None before the first migration
    release_revision: str  # the newest that this release knows
    standing: Standing  # the last two are newer than this release


def alembic_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    # Alembic's options pass through configparser, to which "%" is special.
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    return config


def state(connection: Connection) -> State:
    known = [script.revision for script in ScriptDirectory(SCRIPTS).walk_revisions()]
    revision = MigrationContext.configure(connection).get_current_revision()
    standing: Standing
    if revision == known[0]:
        standing = "current"
    elif revision is None or revision in known:
        standing = "older"
    elif installation_value(connection, _COMPATIBLE_FROM) in known:
        standing = "compatible"
    else:
        standing = "incompatible"
    return State(revision, known[0], standing)


def upgrade(connection: Connection) -> State:
    """Apply any missing revisions in the caller's transaction, which excludes other writers."""
    if (found := state(connection)).standing != "older":
        return found
    command.upgrade(alembic_config(connection), "head")
    newest = ScriptDirectory(SCRIPTS).get_revision(found.release_revision)
    oldest = getattr(newest.module, "compatible_from", newest.revision)
    connection.execute(delete(_INSTALLATION).where(_INSTALLATION.c.name == _COMPATIBLE_FROM))
    connection.execute(insert(_INSTALLATION).values(name=_COMPATIBLE_FROM, value=oldest))
    return State(newest.revision, newest.revision, "current")


def installation_value(connection: Connection, name: str) -> str | None:
    """Works at any revision, and before the first."""
    if not inspect(connection).has_table(_INSTALLATION.name):
        return None
    value: str | None = connection.scalar(select(_INSTALLATION.c.value).filter_by(name=name))
    return value
