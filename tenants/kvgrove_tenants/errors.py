"""Errors of the tenant store. Messages are fit to show as they are."""


class StoreError(Exception):
    """The database cannot be opened, read or written."""


class NameTaken(Exception):
    """Another tenant has this name."""


class InvalidName(Exception):
    """The text cannot be a tenant's name."""


class NotFound(Exception):
    """There is no such tenant, plan or key."""


class InvalidField(Exception):
    """A value cannot be stored."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"`{field}` {problem}.")
        self.field = field


class Conflict(Exception):
    """What the store holds now does not allow the change."""


class RetryDiffers(Exception):
    """An idempotency key came again with another request."""


class ScopeLacking(Exception):
    """An admin key lacks a scope that the action needs."""
