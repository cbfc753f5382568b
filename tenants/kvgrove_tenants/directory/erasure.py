"""Erases what names a deleted tenant. Only its daily sums of usage stay, for billing.

The logs are edited in the transaction that deletes it. Its usage rows may be millions, so they go
afterwards, in batches; a row in `erasures` sees to it that this is finished, also after a crash.
"""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager

from sqlalchemy import or_, select, update
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.cache.versions import CacheVersionRow, version_of
from kvgrove_tenants.db.background import repeating, until_set
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.disk_space import DiskSpace
from kvgrove_tenants.db.tables import AuditRow, ErasureRow, TenantRow
from kvgrove_tenants.directory.own_values import dumped, loaded
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.usage.batches import erase_usage

logger = logging.getLogger(__name__)

_LOOK_EVERY_SECONDS = 60
# Compacting holds up all writers, so a run of deletions shares it: it takes a tenth of the time.
_REST_FACTOR = 9


async def begin_erasure(session: AsyncSession, tenant: TenantRow) -> None:
    session.add(ErasureRow(tenant_id=tenant.id, finished=False))
    # An entry keeps who did what and when. Gateways follow its subject, which is the random id.
    blank = {"target": tenant.id, "details_json": "{}"}
    await session.execute(update(AuditRow).filter_by(subject_id=tenant.id).values(blank))
    details = AuditRow.details_json
    mentions = or_(
        details.contains(tenant.id), details.contains(dumped(tenant.name), autoescape=True)
    )
    for entry in await session.scalars(select(AuditRow).filter_by(subject_id=None).where(mentions)):
        if (
            tenant.id in entry.details_json
            or loaded(entry.details_json).get("tenant") == tenant.name
        ):
            entry.target = tenant.id
            entry.details_json = "{}"
    versions = select(CacheVersionRow).where(CacheVersionRow.changes_json.contains(tenant.id))
    for row in await session.scalars(versions):
        row.changes_json = dumped(
            [each for each in version_of(row).changes if each.id != tenant.id]
        )


async def finish_erasures(database: Database) -> None:
    """Erase what is left of deleted tenants.

    Several gateways may do it at once. Raises `StoreError`.
    """
    async with database.reading() as session:
        ids = list(await session.scalars(select(ErasureRow.tenant_id).filter_by(finished=False)))
    if ids:
        await DiskSpace(database).freeing(lambda: _finish(database, ids))


async def _finish(database: Database, ids: list[str]) -> None:
    for tenant_id in ids:
        await erase_usage(database, tenant_id)
    await DiskSpace(database).compact()
    async with database.writing() as session:
        await session.execute(
            update(ErasureRow), [{"tenant_id": id, "finished": True} for id in ids]
        )


def erasing(database: Database, deleted: asyncio.Event) -> AbstractAsyncContextManager[None]:
    """Finish erasures now, whenever `deleted` is set, and from time to time for other gateways.

    It also keeps the reserve file that lets a deletion through on a full disk.
    """
    began = 0.0

    async def erase() -> None:
        nonlocal began
        deleted.clear()
        await DiskSpace(database).keep_reserve()
        began = time.monotonic()
        try:
            await finish_erasures(database)
        except StoreError as error:
            logger.warning("Any erasure of a deleted tenant waits for the next try. %s", error)
        except Exception:
            logger.exception("Could not erase a deleted tenant.")

    async def rest() -> None:
        await asyncio.sleep((time.monotonic() - began) * _REST_FACTOR)
        await until_set(deleted, _LOOK_EVERY_SECONDS)

    return repeating(erase, rest)
