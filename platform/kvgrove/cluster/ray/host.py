"""What a Ray actor is: the keeper of one replica's worker process. It needs no Ray itself.

A worker starts when a gateway attaches and finds none. A link belongs to one life of the worker, so
however many gateways give up on that life, it is ended once.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvgrove.cluster.link import Link
from kvgrove.cluster.local import LocalLink
from kvgrove.cluster.ray.multiplexer import LOST_TOUCH, Guest, Multiplexer
from kvgrove.errors import StartError
from kvgrove.models.folder.hub import locate_model
from kvgrove.protocol import EngineSettings, Failed, Pulse
from kvgrove.worker.process import WorkerProcess

# A gateway that has not asked for frames for this many ticks is gone. Ticks are counted, and not
# the clock, so an actor that was paused blames no gateway.
LEASE_TICKS = 10
TICK_SECONDS = 1.0
ENDED = "was ended by a gateway"
_POLL_SECONDS = 2


class Claim(Struct, frozen=True):
    """The worker that a gateway wants."""

    settings: EngineSettings  # `model_folder` is an absolute path, or a name on the hub
    terms: Mapping[str, str]  # what all gateways must agree on, by the name that people know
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


class _Life:
    def __init__(self, claim: Claim) -> None:
        self.terms = claim.terms
        self.multiplexer = Multiplexer(self._send)
        self.is_ending = False
        self._link: Link | None = None
        self._starting = asyncio.create_task(start_worker(claim.settings))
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
class _Visit:
    life: _Life
    guest: Guest
    silent_ticks: int = 0


class Host:
    """Ray may run calls in any order, so a link has one `push` and one `pull` open at most."""

    def __init__(self) -> None:
        self._life: _Life | None = None
        self._visits: dict[str, _Visit] = {}  # by link
        self._ticking: asyncio.Task[None] | None = None

    async def gateways(self) -> int:
        return len(self._life.multiplexer.guests) if self._life else 0

    async def attach(self, claim: Claim) -> str | Refused:
        """Returns the link's id."""
        if claim.release != (release := version("kvgrove")):
            return Refused(f"The gateway is kvgrove {claim.release}, and the node has {release}.")
        while (life := self._life) and life.is_ending and not life.task.done():
            await asyncio.wait([life.task])
        if life is None or life.task.done():
            life = self._life = _Life(claim)
        elif differences := [
            f"{name} is {value} here and {life.terms.get(name)} there"
            for name, value in claim.terms.items()
            if value != life.terms.get(name)
        ]:
            return Refused(f"Its workers run with other settings: {'; '.join(differences)}.")
        self._ticking = self._ticking or asyncio.create_task(self._tick())
        self._visits[link := secrets.token_hex(16)] = _Visit(life, life.multiplexer.attach())
        return link

    async def push(self, link: str, bodies: list[bytes]) -> None:
        if visit := self._visits.get(link):
            for body in bodies:
                visit.life.multiplexer.take(visit.guest, body)

    async def pull(self, link: str) -> list[bytes] | str:
        """Wait a while for frames. After the last come words that complete "The worker ..."."""
        if (visit := self._visits.get(link)) is None:
            return LOST_TOUCH
        guest, visit.silent_ticks = visit.guest, 0
        if not guest.cause:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await guest.has_news.wait()
        return guest.read() or guest.cause or []

    async def detach(self, link: str) -> None:
        if (visit := self._visits.pop(link, None)) is None:
            return
        multiplexer = visit.life.multiplexer
        multiplexer.detach(visit.guest, LOST_TOUCH)
        # It may have the wrong checkpoint, and would then stand in the way of the right one.
        if not multiplexer.guests and not multiplexer.is_configured:
            visit.life.kill()

    async def kill(self, link: str) -> None:
        """A gateway that was dropped has not heard from the worker, and cannot judge it."""
        if (visit := self._visits.get(link)) and not visit.guest.cause:
            visit.life.kill()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for link, visit in list(self._visits.items()):
                visit.silent_ticks += 1
                if visit.silent_ticks >= LEASE_TICKS:
                    await self.detach(link)
