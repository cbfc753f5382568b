"""The roster of gateways, the versions of topics, and PostgreSQL's notifications of changes."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"
compatible_from = "0001"


def upgrade() -> None:
    op.create_table(
        "gateways",
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("heartbeat", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_gateways"),
    )
    op.create_table(
        "topics",
        sa.Column("name", sa.String(64), nullable=False),
        sa.Column("version", sa.String(32), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_topics"),
    )
    op.add_column("gateway_messages", sa.Column("recipient", sa.String(32)))
    if op.get_bind().dialect.name != "postgresql":
        return
    # Triggers also announce the changes that a gateway of the previous release makes.
    op.execute(
        "CREATE FUNCTION kvgrove_notify() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN NOTIFY kvgrove; RETURN NULL; END $$"
    )
    for table in ("audit", "topics"):
        op.execute(
            f"CREATE TRIGGER kvgrove_notify AFTER INSERT OR UPDATE ON {table} "
            "FOR EACH STATEMENT EXECUTE FUNCTION kvgrove_notify()"
        )


def downgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        op.execute("DROP FUNCTION kvgrove_notify CASCADE")
    op.drop_column("gateway_messages", "recipient")
    op.drop_table("topics")
    op.drop_table("gateways")
