"""Alembic revisions of the tenant store."""
