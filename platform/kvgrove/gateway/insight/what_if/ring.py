"""The newest events that fit the trace's bounds."""

from collections import Counter, deque

from msgspec import structs

from kvgrove.simulation.traces.trace import AnyEvent, Purge, Request, Unpin
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens

# These two bound the work of a replay. Pages count each time that a request has them.
MAX_EVENTS = 10_000
MAX_PAGES = 2_000_000
_MAX_LASTING = 1000
_BLOCK_BYTES = 256 * TOKEN_BYTES
# What Python takes around the hashes, with room to spare.
_EVENT_OVERHEAD_BYTES = 1000
_BLOCK_OVERHEAD_BYTES = 200
_POINTER_BYTES = 8


def in_blocks(symbols: Tokens) -> tuple[bytes, ...]:
    data = symbols.tobytes()
    return tuple(data[edge : edge + _BLOCK_BYTES] for edge in range(0, len(data), _BLOCK_BYTES))


class EventRing:
    """A ring buffer of events, in which a prefix that many requests have is kept once.

    Pins and published prefixes outlast the ring, as they outlast other entries in the cache.
    """

    def __init__(self, max_bytes: int, page_tokens: int, max_events: int = MAX_EVENTS) -> None:
        self.size_bytes = 0
        self._max_bytes, self._max_events = max_bytes, max_events
        self._max_hash_bytes = MAX_PAGES * page_tokens * TOKEN_BYTES
        self._hash_bytes = self._lasting_bytes = 0  # with repeats
        self._recent: deque[AnyEvent] = deque()
        self._lasting: dict[tuple[str, object], Request] = {}  # by tenant, and pin or prompt
        self._blocks: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def events(self) -> list[AnyEvent]:
        recent = sorted(self._recent, key=lambda event: event.at_seconds)
        return [*self._lasting.values(), *recent]

    def add(self, event: AnyEvent) -> None:
        if isinstance(event, Request):
            if _hash_bytes(event) > self._max_bytes // 2:
                return  # it would push out most of the others
            blocks = tuple(self._blocks.setdefault(block, block) for block in event.blocks)
            event = structs.replace(event, blocks=blocks)
        self._count(event, 1)
        self._recent.append(event)
        while self._recent and (
            len(self._recent) > self._max_events
            or self.size_bytes > self._max_bytes
            or self._hash_bytes > self._max_hash_bytes
        ):
            self._retire(self._recent.popleft())

    def forget(self, tenant_id: str) -> None:
        for event in self._recent:
            if event.tenant == tenant_id:
                self._count(event, -1)
        self._recent = deque(event for event in self._recent if event.tenant != tenant_id)
        for key in [key for key in self._lasting if key[0] == tenant_id]:
            self._drop_lasting(key)

    def _retire(self, event: AnyEvent) -> None:
        if isinstance(event, Request) and (event.pin or event.tenant == OPERATOR.tenant_id):
            self._keep_lasting(event)
            return
        self._count(event, -1)
        if isinstance(event, Unpin):
            self._drop_lasting((event.tenant, event.pin))
        elif isinstance(event, Purge) and not event.tenant:
            for key in [key for key, request in self._lasting.items() if not request.pin]:
                self._drop_lasting(key)

    def _keep_lasting(self, request: Request) -> None:
        key = request.tenant, request.pin or request.blocks
        self._drop_lasting(key)
        self._lasting[key] = structs.replace(request, counted=False, running_seconds=0.0)
        self._lasting_bytes += _hash_bytes(request) + _EVENT_OVERHEAD_BYTES
        most_bytes = min(self._max_bytes, self._max_hash_bytes) // 2
        while len(self._lasting) > _MAX_LASTING or self._lasting_bytes > most_bytes:
            self._drop_lasting(next(iter(self._lasting)))

    def _drop_lasting(self, key: tuple[str, object]) -> None:
        if request := self._lasting.pop(key, None):
            self._lasting_bytes -= _hash_bytes(request) + _EVENT_OVERHEAD_BYTES
            self._count(request, -1)

    def _count(self, event: AnyEvent, change: int) -> None:
        self.size_bytes += change * _EVENT_OVERHEAD_BYTES
        for block in event.blocks if isinstance(event, Request) else ():
            was_used = block in self._uses
            self._uses[block] += change
            self._hash_bytes += change * len(block)
            self.size_bytes += change * _POINTER_BYTES
            if not self._uses[block]:
                del self._uses[block], self._blocks[block]
            if was_used != (block in self._uses):
                self.size_bytes += change * (len(block) + _BLOCK_OVERHEAD_BYTES)


def _hash_bytes(request: Request) -> int:
    return sum(map(len, request.blocks))
