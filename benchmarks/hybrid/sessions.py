"""Recorded agent sessions at their real sizes, as a trace for what-if's replay."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvgrove.bench.sessions import BLOCK_TOKENS, RecordedRequest, read_sessions
from kvgrove.simulation.speed import Speed
from kvgrove.simulation.traces.trace import Request
from kvgrove_radix.tree.tokens import as_tokens

Session = list[RecordedRequest]

# They are assumptions, of about a 27B model on one large GPU.
SPEED = Speed(step_seconds=0.02, token_seconds=0.0001)
STEP_TOKENS = 8192
_LONGEST_PAUSE_SECONDS = 120
_SESSION_TOKEN_IDS = 2**24
_OUTPUT_TOKEN = 2**31 - 1  # no prompt has it


def sample(traces: Path, sessions: int | None, seed: int) -> list[Session]:
    """Whole sessions. With no number, all of them."""
    recorded = [each.requests for each in read_sessions(traces)]
    return recorded if sessions is None else random.Random(seed).sample(recorded, sessions)


def prompt_ranges(request: RecordedRequest, session_number: int) -> list[tuple[int, int]]:
    """Its whole blocks, as half-open ranges of token ids that no other session has."""
    offset = session_number * _SESSION_TOKEN_IDS
    return [
        (offset + first * BLOCK_TOKENS, offset + (last + 1) * BLOCK_TOKENS)
        for first, last in request.blocks
    ]


def pause_seconds(request: RecordedRequest) -> float:
    return min(max(request.think_seconds or 0, 0), _LONGEST_PAUSE_SECONDS)


def output_tokens(request: RecordedRequest, most_tokens: int) -> int:
    return min(max(request.output_tokens, 1), most_tokens)


def as_requests(sessions: Sequence[Session], most_output_tokens: int) -> Iterator[Request]:
    """All begin at once. The recordings do not say what a reply was, so no prompt continues one."""
    output_token = as_tokens([_OUTPUT_TOKEN]).tobytes()
    for number, session in enumerate(sessions):
        last_block = max((last for each in session for _, last in each.blocks), default=0)
        offset = number * _SESSION_TOKEN_IDS
        all_tokens = as_tokens(range(offset, offset + (last_block + 1) * BLOCK_TOKENS))
        runs: dict[tuple[int, int], bytes] = {}  # so that turns share their memory
        seconds = 0.0
        for turn, request in enumerate(session):
            blocks = []
            for start, stop in _in_runs(prompt_ranges(request, 0)):
                if (start, stop) not in runs:
                    runs[start, stop] = all_tokens[start:stop].tobytes()
                blocks.append(runs[start, stop])
            seconds += pause_seconds(request) if turn else 0
            stored_output = output_token * (output_tokens(request, most_output_tokens) - 1)
            yield Request(
                at_seconds=seconds,
                tenant="agents",
                conversation=str(number),
                prompt_tokens=request.block_count * BLOCK_TOKENS,
                blocks=(*blocks, stored_output),
            )


def _in_runs(ranges: list[tuple[int, int]], run_tokens: int = 4096) -> Iterator[tuple[int, int]]:
    """The ranges, cut at every multiple of `run_tokens`."""
    for start, stop in ranges:
        for edge in range(start - start % run_tokens, stop, run_tokens):
            yield max(edge, start), min(edge + run_tokens, stop)
