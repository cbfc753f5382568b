"""The cache's settings, a row a version."""

revision = "0003"
down_revision = "0002"
compatible_from = "0001"


def upgrade() -> None:
    pass


def downgrade() -> None:
    pass
