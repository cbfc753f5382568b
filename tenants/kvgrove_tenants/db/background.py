"""Work on the database that goes on beside the serving."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def repeating(
    work: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    """Work now, and after each pause until the block ends. `work` reports its own failures."""
    stopping = False

    async def repeat() -> None:
        await work()
        # The test is for a cancellation that a database driver turned into an error.
        while not stopping:
            await pause()
            await work()

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        stopping = True
        task.cancel()
        await asyncio.wait([task])


async def until_set(event: asyncio.Event, most_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(most_seconds):
            await event.wait()
