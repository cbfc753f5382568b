"""Where workers run, and how a gateway reaches them. The rest of the fleet knows neither."""

from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from kvgrove.protocol import EngineSettings, MemoryFile, ModelInfo


class Link(Protocol):
    """One gateway's connection to one worker. Frames are msgpack, and arrive in order.

    The gateway sends the worker's EngineSettings, and then lists of commands. It receives lists of
    events: Ready or Failed first, also from a worker that was loaded long before. An empty list of
    commands is a ping, and a Pulse answers it even during a step or while the model loads.
    """

    def send(self, body: bytes) -> None:
        """Never blocks, and does nothing once the link has ended."""

    async def receive(self) -> Sequence[bytes | bytearray]:
        """The next frames, or none once the link has ended."""

    def reaching(
        self, source: "Link", files: Sequence[MemoryFile]
    ) -> AbstractAsyncContextManager[Sequence[MemoryFile]]:
        """Another worker's files, as this one can read them within the block. Raises OSError."""

    def close(self) -> None:
        """This gateway is done with the worker, which ends unless it serves others too."""

    def kill(self) -> None:
        """End the worker for everybody, whatever it is doing. The link ends with it."""

    async def cause_of_death(self) -> str:
        """Once the link has ended: wait for the worker's end, and complete "The worker ..."."""


class Launcher(Protocol):
    async def open(self, settings: EngineSettings, dedicated: bool) -> tuple[Link, EngineSettings]:
        """Start the worker named `settings.replica`, or attach to it if it runs.

        Also returns the settings with its place filled in. Raises StartError if it has none.
        """

    def release(self, name: str) -> None:
        """The replica is gone for good, so its place is free."""

    async def unused(self, known: Collection[str]) -> list[str]:
        """The replicas, other than `known`, that have a place and no gateway."""

    def obstacle(self, info: ModelInfo, dedicated: int, added: int) -> str:
        """Why `added` dedicated workers do not fit beside `dedicated` others. Empty if they do.

        `info` describes a shared worker, and each of them is as large.
        """
