"""A gateway's link to a worker, as calls to its Ray actor."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError

from kvgrove.cluster.link import Link
from kvgrove.cluster.ray.host import ENDED
from kvgrove.protocol import MemoryFile

_ANSWER_SECONDS = 5
# Within it, every gateway has heard of a change in the database.
_NEWS_SECONDS = 1.5


class RayLink:
    def __init__(self, actor: Any, link_id: str, dedicated: bool) -> None:
        self._actor = actor
        self._id = link_id
        self._dedicated = dedicated
        self._outbox = asyncio.Queue[bytes]()
        self._inbox = asyncio.Queue[list[bytes]]()
        self._cause = asyncio.Future[str]()
        self._leaving: asyncio.Task[None] | None = None
        self._tasks = [asyncio.create_task(self._push()), asyncio.create_task(self._pull())]

    def send(self, body: bytes) -> None:
        if not self._cause.done():
            self._outbox.put_nowait(body)

    async def receive(self) -> Sequence[bytes]:
        return await self._inbox.get()

    @asynccontextmanager
    async def reaching(
        self, source: Link, files: Sequence[MemoryFile]
    ) -> AsyncIterator[Sequence[MemoryFile]]:
        """The bytes go from one actor to the other through Ray's object store."""
        assert isinstance(source, RayLink)
        copies = [asyncio.create_task(self._copy(source, file)) for file in files]
        try:
            await asyncio.wait(copies)
            yield [copy.result() for copy in copies]
        finally:
            for copy in copies:  # an actor cannot be stopped halfway through one
                copy.add_done_callback(self._discard)

    def close(self) -> None:
        self._leaving = self._leaving or asyncio.create_task(self._close())

    def kill(self) -> None:
        self._leaving = self._leaving or asyncio.create_task(self._kill())

    async def cause_of_death(self) -> str:
        cause = await asyncio.shield(self._cause)
        if cause == ENDED and self._dedicated and self._leaving is None:
            # Its tenant may have left, and this gateway would start it again for nothing.
            await asyncio.sleep(_NEWS_SECONDS)
        return cause.replace("printed above", "in Ray's logs on its node")

    async def _copy(self, source: "RayLink", file: MemoryFile) -> MemoryFile:
        try:
            content = source._actor.read_file.remote(file)
            copy: MemoryFile = await self._actor.write_file.remote(self._id, content)
        except RayError as error:
            raise OSError(f"Ray could not copy a piece ({type(error).__name__})") from None
        return copy

    def _discard(self, copy: asyncio.Task[MemoryFile]) -> None:
        if not copy.cancelled() and copy.exception() is None:
            self._actor.close_file.remote(self._id, copy.result())

    async def _push(self) -> None:
        await self._outbox.get()  # the settings, which the actor has had
        try:
            while True:
                bodies = [await self._outbox.get()]
                while not self._outbox.empty():
                    bodies.append(self._outbox.get_nowait())
                await self._actor.push.remote(self._id, bodies)
        except RayError as error:
            self._lose(error)

    async def _pull(self) -> None:
        try:
            while not isinstance(news := await self._actor.pull.remote(self._id), str):
                if news:
                    self._inbox.put_nowait(news)
            self._end(news)
        except RayError as error:
            self._lose(error)

    async def _close(self) -> None:
        if not self._cause.done():
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._actor.detach.remote(self._id), _ANSWER_SECONDS)
        self._end("was left by this gateway")

    async def _kill(self) -> None:
        if self._cause.done():
            return
        try:
            await asyncio.wait_for(self._actor.kill.remote(self._id), _ANSWER_SECONDS)
        except TimeoutError:
            # For good, so that the next actor has another id, which no other gateway has given
            # up on.
            with suppress(RayError):
                await asyncio.to_thread(ray.kill, self._actor, no_restart=True)
        except RayError:
            pass
        self._end(ENDED)

    def _lose(self, error: RayError) -> None:
        """Frames may be missing, so the link cannot go on even if the actor does."""
        self._end(f"was lost with its Ray actor or its node ({type(error).__name__})")

    def _end(self, cause: str) -> None:
        if not self._cause.done():
            self._cause.set_result(cause)
            self._inbox.put_nowait([])
            for task in self._tasks:
                task.cancel()
