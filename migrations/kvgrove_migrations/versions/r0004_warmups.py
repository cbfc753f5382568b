"""Warmup scripts, encrypted."""

revision = "0004"
down_revision = "0003"
compatible_from = "0001"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
