"""Usage entries with small defaults, and a ledger on a real database."""

import asyncio
import inspect
import uuid
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.export import export_page
from kvgrove_tenants.usage.ledger import Ledger
from kvgrove_tenants.usage.reports import usage_report

NOW = datetime(2031, 3, 15, 12, tzinfo=UTC).timestamp()
MONTH = "2031-03"
DAY_SECONDS = 86_400


def entry(**fields):
    defaults = {
        "request_id": f"req_{uuid.uuid4().hex}",
        "ended_at": NOW,
        "tenant_id": "t",
        "tenant_name": "acme",
        "key_id": "k",
        "end_user": "",
        "outcome": "completed",
        "prompt_tokens": 100,
        "cached_tokens": 60,
        "computed_tokens": 40,
        "output_tokens": 7,
        "overhead_tokens": 3,
        "sampled_choices": 1,
        "quota_tokens": 10,
        "input_price": 3.0,
        "cached_input_price": 0.3,
        "output_price": 15.0,
    }
    return UsageEntry(**defaults | fields)


@asynccontextmanager
async def opened(url, folder=None, now=NOW, **options):
    database = await Database.open(url)
    try:
        ledger = Ledger(database, folder, clock=lambda: now, **options)
        await ledger.start()
        try:
            yield ledger
        finally:
            await ledger.close()
    finally:
        await database.close()


async def crash(ledger):
    """What `kill -9` leaves: the journal as it stands, and no lock on it."""
    recorder = ledger._recorder
    journal, recorder._journal = recorder._journal, None
    recorder._closing.set()
    await ledger._background.aclose()
    await ledger._writes.cancel()
    await asyncio.gather(*recorder._tasks)
    journal.close(delete=False)


async def until(condition):
    """`condition` may be asynchronous."""
    async with asyncio.timeout(120):
        while not (await met if inspect.isawaitable(met := condition()) else met):
            await asyncio.sleep(0.02)


async def store(ledger, entries):
    for each in entries:
        ledger.record(each)
    await ledger.flush()


async def rows(ledger):
    return (await export_page(ledger.database, 0, 10_000)).data


async def report(ledger, *group_by, start=date.min, end=date.max, **options):
    return await usage_report(ledger.database, start, end, group_by, **options)
