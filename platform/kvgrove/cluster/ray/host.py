"""The Ray actor's class, which keeps one replica's worker process. It needs no Ray itself.

A worker starts when a gateway attaches and finds none. A link belongs to one worker process, so
however many gateways give up on that process, it is ended once.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from kvgrove.cluster.link import Link
from kvgrove.cluster.local import LocalLink
from kvgrove.cluster.ray.multiplexer import LOST_TOUCH, GatewayPeer, Multiplexer
from kvgrove.errors import StartError
from kvgrove.models.folder.hub import locate_model
from kvgrove.protocol import EngineSettings, Failed, MemoryFile, Pulse
from kvgrove.system import memory_files
from kvgrove.worker.process import WorkerProcess

# A gateway that has not asked for frames for this many ticks is gone. Ticks are counted, and not
# the clock, so an actor that was paused blames no gateway.
LEASE_TICKS = 10
TICK_SECONDS = 1.0
ENDED = "was ended by a gateway"
_POLL_SECONDS = 2


class WorkerSpec(Struct, frozen=True):
    """The worker that a gateway wants."""

    settings: EngineSettings  # `model_folder` is an absolute path, or a name on the hub
    flags: Mapping[str, str]  # what all gateways must agree on, by the name that people know
    release: str


class Refused(Struct, frozen=True):
    message: str


async def start_worker(settings: EngineSettings) -> Link:
    """From where this node has the model. Raises StartError."""
    model = settings.model_folder
    if os.path.isabs(model) and not os.path.isdir(model):
        model = os.environ.get("KVGROVE_MODEL") or model
    try:
        folder = await asyncio.to_thread(locate_model, model, settings.tensor_parallel_size)
        link = await LocalLink.to(WorkerProcess())
    except (StartError, OSError) as error:
        raise StartError(f"On the Ray node of {settings.replica}: {error}") from None
    link.send(msgspec.msgpack.encode(replace(settings, model_folder=str(folder))))
    return link


class _WorkerInstance:
    def __init__(self, spec: WorkerSpec) -> None:
        self.flags = spec.flags
        self.multiplexer = Multiplexer(self._send)
        self.is_ending = False
        self._link: Link | None = None
        self._starting = asyncio.create_task(start_worker(spec.settings))
        self.task = asyncio.create_task(self._run())

    def kill(self) -> None:
        self.is_ending = True
        self._starting.cancel()
        if self._link is not None:
            self._link.kill()

    def _send(self, body: bytes) -> None:
        if self._link is not None:
            self._link.send(body)
        else:  # only pings come while the model is downloaded
            self.multiplexer.deliver(msgspec.msgpack.encode([Pulse()]))

    async def _run(self) -> None:
        cause = ENDED
        try:
            self._link = link = await self._starting
            while not self.is_ending and (bodies := await link.receive()):
                for body in bodies:
                    self.multiplexer.deliver(body)
            if not self.is_ending:
                self.is_ending = True
                cause = await link.cause_of_death()
        except StartError as error:
            self.multiplexer.deliver(msgspec.msgpack.encode([Failed(str(error))]))
        except Exception as error:
            logging.getLogger(__name__).exception("Could not follow the worker")
            cause = f"could not be followed by its Ray actor: {error!r}"
        finally:
            self.kill()
            if self._link is not None:
                await self._link.cause_of_death()  # the next one needs its memory
            self.multiplexer.end(cause)


@dataclass(slots=True)
class _Attachment:
    worker: _WorkerInstance
    peer: GatewayPeer
    silent_ticks: int = 0
    files: set[MemoryFile] = field(default_factory=set)  # KV from other nodes, for the worker


class Host:
    """The actor. Ray may reorder calls, so a link has one `push` and one `pull` open at most."""

    def __init__(self) -> None:
        self._worker: _WorkerInstance | None = None
        self._attachments: dict[str, _Attachment] = {}  # by link
        self._ticking: asyncio.Task[None] | None = None

    async def gateways(self) -> int:
        return len(self._worker.multiplexer.peers) if self._worker else 0

    async def attach(self, spec: WorkerSpec) -> str | Refused:
        """Returns the link's id."""
        if spec.release != (release := version("kvgrove")):
            return Refused(f"The gateway is kvgrove {spec.release}, and the node has {release}.")
        while (worker := self._worker) and worker.is_ending and not worker.task.done():
            await asyncio.wait([worker.task])
        if worker is None or worker.task.done():
            worker = self._worker = _WorkerInstance(spec)
        elif differences := [
            f"{name} is {value} here and {worker.flags.get(name)} there"
            for name, value in spec.flags.items()
            if value != worker.flags.get(name)
        ]:
            return Refused(f"Its workers run with other settings: {'; '.join(differences)}.")
        self._ticking = self._ticking or asyncio.create_task(self._tick())
        link = secrets.token_hex(16)
        self._attachments[link] = _Attachment(worker, worker.multiplexer.attach())
        return link

    async def push(self, link: str, bodies: list[bytes]) -> None:
        if attachment := self._attachments.get(link):
            for body in bodies:
                attachment.worker.multiplexer.take(attachment.peer, body)

    async def pull(self, link: str) -> list[bytes] | str:
        """Wait a while for frames. After the last come words that complete "The worker ..."."""
        if (attachment := self._attachments.get(link)) is None:
            return LOST_TOUCH
        peer = attachment.peer
        attachment.silent_ticks = 0
        if not peer.cause:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await peer.has_frames.wait()
        return peer.read() or peer.cause or []

    async def read_file(self, file: MemoryFile) -> NDArray[np.uint8]:
        """A piece of KV that this node's worker offers. Ray passes an array on without a copy."""
        with memory_files.open_file(file) as opened:
            return np.frombuffer(await asyncio.to_thread(opened.read), np.uint8)

    async def write_file(self, link: str, content: NDArray[np.uint8]) -> MemoryFile:
        """Keep a piece for this node's worker, until `close_file` or the link's end."""
        file = await asyncio.to_thread(memory_files.write_file, [content.data])
        if (attachment := self._attachments.get(link)) is None:
            memory_files.close_file(file)
        else:
            attachment.files.add(file)
        return file

    async def close_file(self, link: str, file: MemoryFile) -> None:
        if attachment := self._attachments.get(link):
            attachment.files.remove(file)
            await asyncio.to_thread(memory_files.close_file, file)

    async def detach(self, link: str) -> None:
        if (attachment := self._attachments.pop(link, None)) is None:
            return
        for file in attachment.files:
            memory_files.close_file(file)
        multiplexer = attachment.worker.multiplexer
        multiplexer.detach(attachment.peer, LOST_TOUCH)
        # It may have the wrong checkpoint, and would then stand in the way of the right one.
        if not multiplexer.peers and not multiplexer.is_configured:
            attachment.worker.kill()

    async def kill(self, link: str) -> None:
        """A gateway that was dropped has not heard from the worker, and cannot judge it."""
        if (attachment := self._attachments.get(link)) and not attachment.peer.cause:
            attachment.worker.kill()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for link, attachment in list(self._attachments.items()):
                attachment.silent_ticks += 1
                if attachment.silent_ticks >= LEASE_TICKS:
                    await self.detach(link)
