"""Removes the responses that have expired, or that a lowered cap has no room for."""

import asyncio
import logging
from contextlib import AbstractAsyncContextManager

from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.stored.responses.store import ResponseStore, within_caps

logger = logging.getLogger(__name__)

_SWEEP_EVERY_SECONDS = 60
_LOW_ROOM_BYTES = 2**20


async def sweep(store: ResponseStore, directory: TenantDirectory) -> None:
    await store.remove_expired()
    for tenant_id, responses, stored_bytes in await store.totals():
        config = directory.tenant_config(tenant_id)
        if config is not None and not within_caps(responses, stored_bytes, config):
            await store.trim(tenant_id, config)
        await asyncio.sleep(0)  # with thousands of tenants, streams would notice this loop
    if not await store.has_room(_LOW_ROOM_BYTES):
        logger.warning(
            "Stored responses are out of room, so new ones replace their tenant's oldest or are "
            "not stored. Free space on the database's disk, or raise --max-stored-responses-gb."
        )


def sweeping(store: ResponseStore, directory: TenantDirectory) -> AbstractAsyncContextManager[None]:
    """Sweep now, and from time to time until the block ends."""

    async def try_sweeping() -> None:
        try:
            await sweep(store, directory)
        except StoreError as error:
            logger.warning("Old responses stay until the next sweep. %s", error)
        except Exception:
            logger.exception("Could not remove old responses.")

    return repeating(try_sweeping, lambda: asyncio.sleep(_SWEEP_EVERY_SECONDS))
