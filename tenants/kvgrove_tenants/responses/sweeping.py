"""Removes the responses that have expired, or that a lowered cap has no room for."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvgrove_tenants.directory import Directory
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.responses.store import ResponseStore, within_caps

logger = logging.getLogger(__name__)

_SWEEP_EVERY_SECONDS = 60


async def sweep(store: ResponseStore, directory: Directory) -> None:
    await store.remove_expired()
    for tenant_id, responses, stored_bytes in await store.totals():
        caller = directory.keyless_caller(tenant_id)
        if caller is not None and not within_caps(responses, stored_bytes, caller.terms):
            await store.trim(tenant_id, caller.terms)
        await asyncio.sleep(0)  # with thousands of tenants, streams would notice this loop


@asynccontextmanager
async def sweeping(store: ResponseStore, directory: Directory) -> AsyncIterator[None]:
    """Sweep now, and from time to time until the block ends."""

    async def keep_sweeping() -> None:
        while True:
            try:
                await sweep(store, directory)
            except StoreError as error:
                logger.warning("Old responses stay until the next sweep. %s", error)
            except Exception:
                logger.exception("Could not remove old responses.")
            await asyncio.sleep(_SWEEP_EVERY_SECONDS)

    task = asyncio.create_task(keep_sweeping())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
