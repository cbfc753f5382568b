"""Frames on the socket between gateway and worker: a length, then that many bytes of msgpack."""

import struct

import msgspec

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
