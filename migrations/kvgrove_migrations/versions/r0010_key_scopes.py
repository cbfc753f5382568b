"""The scopes of tenants' keys, and the key that made each stored response."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"
compatible_from = "0001"


def upgrade() -> None:
    op.add_column("tenant_keys", sa.Column("scopes_json", sa.Text(), nullable=True))
    op.add_column("responses", sa.Column("key_id", sa.String(32), nullable=True))


def downgrade() -> None:
    op.drop_column("responses", "key_id")
    op.drop_column("tenant_keys", "scopes_json")
