"""What the store raises. Messages are fit to show as they are."""


class StoreError(Exception):
    """The database cannot be opened, read or written."""


class NameTaken(Exception):
    """Another tenant has this name."""


class InvalidName(Exception):
    """The text cannot be a tenant's name."""
