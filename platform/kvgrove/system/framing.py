"""Frames on the socket to a child process: a length, then that many bytes of msgpack."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

import msgspec

READ_BYTES = 1 << 18
_LENGTH = struct.Struct("<Q")


def frame(message: object) -> bytes:
    return framed(msgspec.msgpack.encode(message))


def framed(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


class FrameSplitter:
    """Cuts a byte stream into frame bodies, wherever its reads happen to end."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[bytearray]:
        """Return the bodies that `data` completes."""
        unread = self._unread
        unread += data
        bodies = []
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            bodies.append(unread[_LENGTH.size : end])
            del unread[:end]
        return bodies


def read_frames(connection: socket.socket) -> Iterator[bytearray]:
    """The bodies of frames as they arrive, until the other end closes. It blocks."""
    splitter = FrameSplitter()
    with suppress(ConnectionError):
        while data := connection.recv(READ_BYTES):
            yield from splitter.feed(data)
