"""What a first start creates, so that the server can be used at once."""

from kvgrove_tenants.directory.store import FirstKeys, TenantStore

__all__ = ["FirstKeys", "first_start"]


async def first_start(store: TenantStore, admin_key: str | None) -> FirstKeys:
    """Make the keys that are missing, all or none, and return them for printing.

    An operator who supplies `admin_key` provisions tenants too, so then nothing is made.
    """
    if admin_key:
        return FirstKeys()
    return await store.ensure_admin_key(first_tenant="default")
