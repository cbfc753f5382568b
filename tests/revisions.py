"""A made-up later release: this one's revisions, and one more."""

import shutil
from unittest.mock import patch

from kvgrove_migrations import schema
from kvgrove_tenants.db.database import Database

_REVISION = """
import sqlalchemy as sa
from alembic import op

revision = "9000"
down_revision = {previous!r}
{declaration}

def upgrade():
    rebuild = "always" if op.get_context().dialect.name == "sqlite" else "auto"
    with op.batch_alter_table("tenants", recreate=rebuild) as tenants:
        tenants.add_column(sa.Column("colour", sa.Text))
    {last_step}
"""


async def upgrade_to_later_release(url, folder, *, compatible, last_step="pass"):
    database = await Database.open(url)
    try:
        previous = (await database.schema_state()).revision
        scripts = shutil.copytree(schema.SCRIPTS, folder / "later-release")
        declaration = f"compatible_from = {previous!r}" if compatible else ""
        (scripts / "versions" / "r9000_colour.py").write_text(
            _REVISION.format(previous=previous, declaration=declaration, last_step=last_step)
        )
        with patch.object(schema, "SCRIPTS", scripts):
            await database.migrate()
    finally:
        await database.close()
