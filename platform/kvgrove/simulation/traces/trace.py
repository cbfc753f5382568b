"""Traffic as the cache sees it, with no text.

A request is a string of symbols, such that two requests begin with the same symbols exactly as far
as they begin with the same tokens. The server's traces have a symbol for each token, and Mooncake's
have one for each block.
"""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from kvgrove.simulation.traces.server import Server
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, as_tokens

Count = Annotated[int, Meta(ge=0, le=2**40)]
Seconds = Annotated[float, Meta(ge=0, le=1e18)]


class TraceError(ValueError):
    """A file is no trace. The message says where and why."""


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    at_seconds: Seconds = 0.0


class RequestFacts(Event, frozen=True, kw_only=True):
    """One sequence, apart from its symbols."""

    tenant: str  # the operator's is empty, and publishes
    prompt_tokens: Count
    sent_at_seconds: Seconds | None = None  # it then waited until `at_seconds`
    running_seconds: Seconds = 0.0
    counted: bool = True  # whether it counts toward the hit rate
    cached_tokens: Count | None = None  # what it really found
    uncomputed_tokens: Count = 0  # the end of a prompt that was cancelled
    finish_reason: str = ""
    salt: str = ""
    session: str = ""
    store: bool = True
    leases: tuple[tuple[Count, Seconds], ...] = ()  # tokens from the prompt's start, and how long
    pin: str = ""
    group: str = ""  # the same for the choices of one prompt
    conversation: str = ""  # for a file that knows which requests are turns of one
    snapshots: tuple[Count, ...] = ()  # as in `Caching`
    tenant_priority: int = 0
    priority: int = 0
    replica: str = ""  # where it really ran
    warmup: bool = False  # every replica gets it
    background: bool = False  # a history prefill, which runs only on an idle replica

    @property
    def arrival_seconds(self) -> float:
        return self.at_seconds if self.sent_at_seconds is None else self.sent_at_seconds


class Request(RequestFacts, frozen=True, kw_only=True):
    # The symbols of the prompt and of the output that was stored, in runs that requests may share.
    blocks: tuple[bytes, ...]

    def symbols(self) -> Tokens:
        symbols = as_tokens()
        symbols.frombytes(b"".join(self.blocks))
        return symbols


class Purge(Event, frozen=True, kw_only=True, tag="purge"):
    tenant: str | None = None  # None is all
    session: str = ""


class Unpin(Event, frozen=True, kw_only=True, tag="unpin"):
    tenant: str
    pin: str


class Extend(Event, frozen=True, kw_only=True, tag="extend"):
    tenant: str
    session: str
    seconds: Seconds | None = None  # None is the tenant's TTL


AnyEvent = Request | Purge | Unpin | Extend


@dataclass(frozen=True, slots=True)
class Trace:
    events: list[AnyEvent]  # in the order in which they happened
    page_tokens: int
    symbol_tokens: int = 1  # either 1 or `page_tokens`
    # What was in force when it was taken, if it came from a server:
    capacity_tokens: int | None = None
    rules: Rules = field(default_factory=Rules)
    server: Server = field(default_factory=Server)

    @property
    def page_symbols(self) -> int:
        return self.page_tokens // self.symbol_tokens

    @property
    def requests(self) -> list[Request]:
        return [event for event in self.events if isinstance(event, Request)]

    def symbols_for(self, tokens: int) -> int:
        return -(-tokens // self.symbol_tokens)

    def prompt_symbols(self, request: Request, symbols: Tokens) -> int:
        # Some traces name no block that is only partly filled.
        return min(self.symbols_for(request.prompt_tokens), len(symbols))

    def output_symbols(self, request: Request) -> int:
        symbols = sum(map(len, request.blocks)) // TOKEN_BYTES
        return max(symbols - self.symbols_for(request.prompt_tokens), 0)
