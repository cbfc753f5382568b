"""Brings a database to the newest revision."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection


class UnknownRevision(Exception):
    """The database was written by a release that this one does not know."""


def alembic_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    # Alembic's options pass through configparser, to which "%" is special.
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(connection: Connection) -> None:
    """Apply the missing revisions in the caller's transaction, or change nothing and raise."""
    config = alembic_config(connection)
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    for current in MigrationContext.configure(connection).get_current_heads():
        if current not in known:
            raise UnknownRevision(
                f"its schema is at revision {current!r}, and this release knows up to {known[0]!r}"
            )
    command.upgrade(config, "head")
