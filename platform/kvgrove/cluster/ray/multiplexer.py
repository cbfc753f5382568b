"""Lets several gateways use one life of one worker, each as if it were the only one. No I/O."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from kvgrove.cluster.client import unaccounted
from kvgrove.protocol import (
    Answer,
    Cancel,
    Command,
    Configure,
    Event,
    Output,
    Pages,
    Ready,
    Report,
    Submit,
    SyncPurges,
    Vacate,
)

MOST_UNREAD_BYTES = 64 << 20
# Like all causes, it completes "The worker ...".
LOST_TOUCH = "lost touch with this gateway"


@dataclass(eq=False, slots=True)
class Guest:
    """One gateway's side. It has ids of its own, and the worker never sees them."""

    cause: str = ""  # why its link has ended
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    frames: list[bytes] = field(default_factory=list)
    unread_bytes: int = 0
    sequences: dict[int, int] = field(default_factory=dict)  # the worker's ids, by its own
    held: dict[int, Submit] = field(default_factory=dict)  # while the worker is vacated
    vacates: bool = False
    versions: dict[type, int] = field(default_factory=dict)  # its last, by kind of command
    follows_pages: bool = False

    def read(self) -> list[bytes]:
        frames, self.frames, self.unread_bytes = self.frames, [], 0
        self.has_news.clear()
        return frames


class Multiplexer:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        """`send` takes a frame to the worker."""
        self.guests: list[Guest] = []
        self.is_configured = False  # so a gateway has accepted its checkpoint
        self._send = send
        self._ready: Ready | None = None
        self._ids = itertools.count(1)
        # By the worker's id, with the guest's. They stay until the worker has answered.
        self._sequences: dict[int, tuple[Guest, int]] = {}
        self._queries: dict[int, tuple[Guest, int]] = {}
        self._vacating: list[tuple[Guest, int]] = []
        self._commands = msgspec.msgpack.Decoder(list[Command])
        self._events = msgspec.msgpack.Decoder(list[Event])

    def attach(self) -> Guest:
        self.guests.append(guest := Guest())
        if self._ready is not None:
            self._post(guest, [self._ready])
        return guest

    def detach(self, guest: Guest, cause: str) -> None:
        """Its sequences are cancelled. Safe twice."""
        if guest.cause:
            return
        self.guests.remove(guest)
        guest.cause = cause
        guest.has_news.set()
        commands: list[Command] = [Cancel(each) for each in guest.sequences.values()]
        if not self._is_vacated():
            for other in self.guests:
                commands += [self._open(other, each) for each in other.held.values()]
                other.held.clear()
        if commands:
            self._send(msgspec.msgpack.encode(commands))

    def end(self, cause: str) -> None:
        """The worker has ended."""
        guests, self.guests = self.guests, []
        for guest in guests:
            guest.cause = cause
            guest.has_news.set()

    def take(self, guest: Guest, body: bytes) -> None:
        """A frame from a gateway."""
        commands = self._commands.decode(body)
        passed = [out for each in commands if not guest.cause and (out := self._pass(guest, each))]
        # An empty list is a ping.
        if (passed or not commands) and not guest.cause:
            self._send(msgspec.msgpack.encode(passed))
        self._answer_vacating()

    def deliver(self, body: bytes | bytearray) -> None:
        """A frame from the worker."""
        mail: defaultdict[Guest, list[Event]] = defaultdict(list)
        for event in self._events.decode(body):
            if isinstance(event, Output):
                guest, own_id = self._sequences[event.sequence_id]
                if event.finish is not None:
                    del self._sequences[event.sequence_id], guest.sequences[own_id]
                mail[guest].append(replace(event, sequence_id=own_id))
            elif isinstance(event, Answer):
                guest, own_id = self._queries.pop(event.query_id)
                guest.follows_pages |= isinstance(event, Pages)
                mail[guest].append(replace(event, query_id=own_id))
            else:
                if isinstance(event, Ready):
                    self._ready = event
                for guest in self.guests:
                    if guest.follows_pages or not isinstance(event, Report):
                        mail[guest].append(event)
        for guest, events in mail.items():
            self._post(guest, events)
        self._answer_vacating()

    def _pass(self, guest: Guest, command: Command) -> Command | None:
        """What the worker gets in its place, if anything."""
        match command:
            case Submit(own_id):
                if not self._is_vacated():
                    return self._open(guest, command)
                # It has had no token when the worker ends, so its gateway sends it elsewhere.
                guest.held[own_id] = command
                return None
            case Cancel(own_id):
                if guest.held.pop(own_id, None) is not None:
                    self._post(guest, [Output(own_id, finish=unaccounted("cancelled"))])
                return Cancel(guest.sequences[own_id]) if own_id in guest.sequences else None
            case Vacate(own_id):
                guest.vacates = True
                self._vacating.append((guest, own_id))
                return None
            case Configure(own_id) | SyncPurges(own_id):
                # Only those that are here count: a database from a backup has older versions.
                kind = type(command)
                guest.versions[kind] = command.version
                if any(each.versions.get(kind, 0) > command.version for each in self.guests):
                    self._post(guest, [Answer(own_id)])
                    return None
                self.is_configured = True
        self._queries[query_id := next(self._ids)] = guest, command.query_id
        return replace(command, query_id=query_id)

    def _open(self, guest: Guest, submit: Submit) -> Submit:
        guest.sequences[submit.sequence_id] = sequence_id = next(self._ids)
        self._sequences[sequence_id] = guest, submit.sequence_id
        return replace(submit, sequence_id=sequence_id)

    def _is_vacated(self) -> bool:
        return any(guest.vacates for guest in self.guests)

    def _answer_vacating(self) -> None:
        while self._vacating and not self._sequences:
            guest, own_id = self._vacating.pop()
            self._post(guest, [Answer(own_id)])

    def _post(self, guest: Guest, events: list[Event]) -> None:
        if guest.cause:
            return
        if guest.unread_bytes > MOST_UNREAD_BYTES:
            guest.read()
            self.detach(guest, "dropped this gateway, which did not keep up with its output")
            return
        guest.frames.append(body := msgspec.msgpack.encode(events))
        guest.unread_bytes += len(body)
        guest.has_news.set()
