"""Lets several gateways use one worker process, each as if it were the only one. No I/O."""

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
    KVOffered,
    KVWanted,
    Output,
    Pages,
    Ready,
    ReceiveKV,
    ReleaseKV,
    Report,
    Submit,
    SyncPurges,
    Vacate,
)

MOST_UNREAD_BYTES = 64 << 20
# Like all causes, it completes "The worker ...".
LOST_TOUCH = "lost touch with this gateway"
_NO_SEQUENCE = 0  # the worker's ids start at 1


@dataclass(eq=False, slots=True)
class GatewayPeer:
    """One gateway's side. It has ids of its own, and the worker never sees them."""

    cause: str = ""  # why its link has ended
    has_frames: asyncio.Event = field(default_factory=asyncio.Event)
    frames: list[bytes] = field(default_factory=list)
    unread_bytes: int = 0
    sequences: dict[int, int] = field(default_factory=dict)  # the worker's ids, by its own
    held: dict[int, Submit] = field(default_factory=dict)  # while the worker is vacated
    vacates: bool = False
    versions: dict[type, int] = field(default_factory=dict)  # its last, by kind of command
    follows_pages: bool = False

    def read(self) -> list[bytes]:
        frames, self.frames = self.frames, []
        self.unread_bytes = 0
        self.has_frames.clear()
        return frames


class Multiplexer:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        """`send` takes a frame to the worker."""
        self.peers: list[GatewayPeer] = []
        self.is_configured = False  # so a gateway has accepted its checkpoint
        self._send = send
        self._ready: Ready | None = None
        self._ids = itertools.count(1)
        # By the worker's id, with the peer's. They stay until the worker has answered.
        self._sequences: dict[int, tuple[GatewayPeer, int]] = {}
        self._queries: dict[int, tuple[GatewayPeer, int]] = {}
        self._vacating: list[tuple[GatewayPeer, int]] = []
        self._commands = msgspec.msgpack.Decoder(list[Command])
        self._events = msgspec.msgpack.Decoder(list[Event])

    def attach(self) -> GatewayPeer:
        peer = GatewayPeer()
        self.peers.append(peer)
        if self._ready is not None:
            self._post(peer, [self._ready])
        return peer

    def detach(self, peer: GatewayPeer, cause: str) -> None:
        """Its sequences are cancelled. Safe twice."""
        if peer.cause:
            return
        self.peers.remove(peer)
        peer.cause = cause
        peer.has_frames.set()
        commands: list[Command] = [Cancel(each) for each in peer.sequences.values()]
        if not self._is_vacated():
            for other in self.peers:
                commands += [self._open(other, each) for each in other.held.values()]
                other.held.clear()
        if commands:
            self._send(msgspec.msgpack.encode(commands))

    def end(self, cause: str) -> None:
        """The worker has ended."""
        peers, self.peers = self.peers, []
        for peer in peers:
            peer.cause = cause
            peer.has_frames.set()

    def take(self, peer: GatewayPeer, body: bytes) -> None:
        """A frame from a gateway."""
        commands = self._commands.decode(body)
        passed = [out for each in commands if not peer.cause and (out := self._pass(peer, each))]
        # An empty list is a ping.
        if (passed or not commands) and not peer.cause:
            self._send(msgspec.msgpack.encode(passed))
        self._answer_vacating()

    def deliver(self, body: bytes | bytearray) -> None:
        """A frame from the worker."""
        events_by_peer: defaultdict[GatewayPeer, list[Event]] = defaultdict(list)
        for event in self._events.decode(body):
            if isinstance(event, Output):
                peer, own_id = self._sequences[event.sequence_id]
                if event.finish is not None:
                    del self._sequences[event.sequence_id], peer.sequences[own_id]
                events_by_peer[peer].append(replace(event, sequence_id=own_id))
            elif isinstance(event, KVWanted | KVOffered):
                if event.sequence_id in self._sequences:
                    peer, own_id = self._sequences[event.sequence_id]
                    events_by_peer[peer].append(replace(event, sequence_id=own_id))
            elif isinstance(event, Answer):
                peer, own_id = self._queries.pop(event.query_id)
                peer.follows_pages |= isinstance(event, Pages)
                events_by_peer[peer].append(replace(event, query_id=own_id))
            else:
                if isinstance(event, Ready):
                    self._ready = event
                for peer in self.peers:
                    if peer.follows_pages or not isinstance(event, Report):
                        events_by_peer[peer].append(event)
        for peer, events in events_by_peer.items():
            self._post(peer, events)
        self._answer_vacating()

    def _pass(self, peer: GatewayPeer, command: Command) -> Command | None:
        """What the worker gets in its place, if anything."""
        match command:
            case Submit(own_id):
                if not self._is_vacated():
                    return self._open(peer, command)
                # It has had no token when the worker ends, so its gateway sends it elsewhere.
                peer.held[own_id] = command
                return None
            case Cancel(own_id):
                if peer.held.pop(own_id, None) is not None:
                    self._post(peer, [Output(own_id, finish=unaccounted("cancelled"))])
                return Cancel(peer.sequences[own_id]) if own_id in peer.sequences else None
            case ReleaseKV(own_id):
                return replace(command, sequence_id=peer.sequences.get(own_id, _NO_SEQUENCE))
            case ReceiveKV(_, own_id):
                command = replace(command, sequence_id=peer.sequences.get(own_id, _NO_SEQUENCE))
            case Vacate(own_id):
                peer.vacates = True
                self._vacating.append((peer, own_id))
                return None
            case Configure(own_id) | SyncPurges(own_id):
                # Only those that are here count: a database from a backup has older versions.
                kind = type(command)
                peer.versions[kind] = command.version
                if any(each.versions.get(kind, 0) > command.version for each in self.peers):
                    self._post(peer, [Answer(own_id)])
                    return None
                self.is_configured = True
        query_id = next(self._ids)
        self._queries[query_id] = peer, command.query_id
        return replace(command, query_id=query_id)

    def _open(self, peer: GatewayPeer, submit: Submit) -> Submit:
        peer.sequences[submit.sequence_id] = sequence_id = next(self._ids)
        self._sequences[sequence_id] = peer, submit.sequence_id
        return replace(submit, sequence_id=sequence_id)

    def _is_vacated(self) -> bool:
        return any(peer.vacates for peer in self.peers)

    def _answer_vacating(self) -> None:
        while self._vacating and not self._sequences:
            peer, own_id = self._vacating.pop()
            self._post(peer, [Answer(own_id)])

    def _post(self, peer: GatewayPeer, events: list[Event]) -> None:
        if peer.cause:
            return
        if peer.unread_bytes > MOST_UNREAD_BYTES:
            peer.read()
            self.detach(peer, "dropped this gateway, which did not keep up with its output")
            return
        body = msgspec.msgpack.encode(events)
        peer.frames.append(body)
        peer.unread_bytes += len(body)
        peer.has_frames.set()
