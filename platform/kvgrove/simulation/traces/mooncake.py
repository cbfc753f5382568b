"""Reads Mooncake's format: a request on each line, with an id for each block of its prompt."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from kvgrove.simulation.traces.lines import Line, decode_line
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.trace import AnyEvent, Count, Request, Seconds, Trace, TraceError
from kvgrove_radix.tree.tokens import as_tokens

BLOCK_TOKENS = 512
TENANT = "default"


class _Row(msgspec.Struct):
    hash_ids: list[int | str]
    input_length: Count | None = None
    timestamp: Seconds = 0.0  # in milliseconds
    tenant: Annotated[str, msgspec.Meta(min_length=1)] = TENANT


def read_mooncake(lines: Iterable[Line], block_tokens: int = BLOCK_TOKENS) -> Trace:
    """The requests run one at a time, in the file's order. The format says nothing of outputs."""
    decoder = msgspec.json.Decoder(_Row)
    symbols: dict[int | str, int] = {}
    events: list[AnyEvent] = []
    for line in lines:
        row = decode_line(decoder, line)
        blocks = len(row.hash_ids)
        tokens = blocks * block_tokens if row.input_length is None else row.input_length
        if abs(tokens - blocks * block_tokens) > block_tokens:
            raise TraceError(
                f"line {line[0]}: {blocks:,} hash ids do not make an input_length of {tokens:,} "
                f"in blocks of {block_tokens:,} tokens; give the file's block size"
            )
        string = as_tokens([symbols.setdefault(each, len(symbols)) for each in row.hash_ids])
        events.append(
            Request(
                at_seconds=row.timestamp / 1000,
                tenant=row.tenant,
                prompt_tokens=tokens,
                blocks=(string.tobytes(),),
            )
        )
    server = Server(enable_chunked_prefill=False)
    return Trace(events, page_tokens=block_tokens, symbol_tokens=block_tokens, server=server)
