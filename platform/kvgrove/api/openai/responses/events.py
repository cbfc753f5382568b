"""Numbers a stream's events, and holds them until they are sent."""

import msgspec


class Events:
    def __init__(self, *, wanted: bool) -> None:
        self._wanted = wanted
        self._sequence_number = 0
        self._unsent: list[bytes] = []

    def add(self, kind: str, **fields: object) -> None:
        """The fields are encoded at once, so they may go on changing."""
        if self._wanted:
            event = {"type": kind, "sequence_number": self._sequence_number, **fields}
            self._sequence_number += 1
            data = msgspec.json.encode(event)
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def take(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)
