"""The trace's own file format (see docs/reference/what-if.md), and the choice of a reader."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from kvgrove.simulation.traces.lines import Line, decode_line
from kvgrove.simulation.traces.mooncake import BLOCK_TOKENS, read_mooncake
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.setting import Setting, difference
from kvgrove.simulation.traces.trace import (
    AnyEvent,
    Count,
    Extend,
    Purge,
    Request,
    RequestFacts,
    Trace,
    TraceError,
    Unpin,
)
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.tokens import TOKEN_BYTES

FORMAT = "kvgrove-trace"
VERSION = 1
# A short line can name a long block many times over.
MAX_REQUEST_TOKENS = 2**24


class _Signature(Struct):
    format: object = None
    version: object = None


class _Header(Struct):
    format: str
    version: int
    page_tokens: Annotated[int, Meta(ge=1, le=2**20)]
    capacity_tokens: Count
    setting: Setting = Setting()
    server: Server = Server()


class _Block(Struct, tag="block"):
    id: int
    hashes: bytes


class _Request(RequestFacts, frozen=True, kw_only=True, tag="request"):
    blocks: list[int]


def trace_lines(trace: Trace) -> Iterator[bytes]:
    """A server's trace as a file."""
    assert trace.capacity_tokens is not None
    setting = structs.replace(difference(Rules(), trace.rules), policy=trace.rules.policy)
    yield _line(
        _Header(FORMAT, VERSION, trace.page_tokens, trace.capacity_tokens, setting, trace.server)
    )
    ids: dict[bytes, int] = {}
    for event in trace.events:
        if not isinstance(event, Request):
            yield _line(event)
            continue
        for block in event.blocks:
            if block not in ids:
                ids[block] = len(ids)
                yield _line(_Block(ids[block], block))
        fields = structs.asdict(event)
        fields["blocks"] = [ids[block] for block in event.blocks]
        yield _line(_Request(**fields))


def read_trace(lines: Iterable[Line], block_tokens: int = BLOCK_TOKENS) -> Trace:
    """Either format. `block_tokens` is for Mooncake's, which does not state it."""
    lines = iter(lines)
    if (first := next(lines, None)) is None:
        raise TraceError("the file is empty")
    signature = decode_line(msgspec.json.Decoder(_Signature), first)
    if signature.format != FORMAT:
        return read_mooncake(chain([first], lines), block_tokens)
    if signature.version != VERSION:
        raise TraceError(
            f"line {first[0]}: the trace has version {ascii(signature.version)[:20]}, and this "
            f"release reads version {VERSION}"
        )
    header = decode_line(msgspec.json.Decoder(_Header), first)
    rules = header.setting.applied_to(Rules())
    return Trace(
        list(_events(lines)), header.page_tokens, 1, header.capacity_tokens, rules, header.server
    )


def _events(lines: Iterable[Line]) -> Iterator[AnyEvent]:
    decoder = msgspec.json.Decoder(_Block | _Request | Purge | Unpin | Extend)
    blocks: dict[int, bytes] = {}
    for line in lines:
        match row := decode_line(decoder, line):
            case _Block(block_id, hashes):
                if len(hashes) % TOKEN_BYTES:
                    raise TraceError(f"line {line[0]}: `hashes` must have 4 bytes for each token")
                blocks[block_id] = hashes
            case _Request():
                yield _request(row, blocks, line[0])
            case _:
                yield row


def _request(row: _Request, known: dict[int, bytes], line_number: int) -> Request:
    try:
        blocks = tuple(known[block_id] for block_id in row.blocks)
    except KeyError as error:
        raise TraceError(f"line {line_number}: no earlier line has block {error}") from None
    tokens = sum(map(len, blocks)) // TOKEN_BYTES
    if not row.uncomputed_tokens <= row.prompt_tokens <= tokens <= MAX_REQUEST_TOKENS:
        raise TraceError(
            f"line {line_number}: `uncomputed_tokens` ({row.uncomputed_tokens:,}), `prompt_tokens` "
            f"({row.prompt_tokens:,}) and the tokens in `blocks` ({tokens:,}) must each be at "
            f"most the next, and the last at most {MAX_REQUEST_TOKENS:,}"
        )
    fields = structs.asdict(row)
    fields["blocks"] = blocks
    return Request(**fields)


def _line(row: Struct) -> bytes:
    return msgspec.json.encode(row) + b"\n"
