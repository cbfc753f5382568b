"""Stored responses, encrypted."""

revision = "0005"
down_revision = "0004"
compatible_from = "0001"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
