"""The workload `sessions`: coding agents' long contexts, shrunk and replayed in a closed loop."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from kvgrove.bench.client import Reply, Target
from kvgrove.bench.driver import Run
from kvgrove.bench.errors import BenchError
from kvgrove.bench.workloads import Request, Scenario
from kvgrove_radix.tree.tokens import as_tokens, common_tokens

BLOCK_TOKENS = 64
_LEAST_BLOCKS = 800
_MOST_BLOCKS = 3000
_LEAST_REPLY_TOKENS = 4
_MOST_REPLY_TOKENS = 32
_LONGEST_THINK_SECONDS = 120
_TOKEN_IDS = range(32, 256)  # every vocabulary has them
_SCENARIO = Scenario("sessions", ("turns_per_second", "hit_rate"), [])


@dataclass(frozen=True)
class Shape:
    """Which sessions are replayed, and at what scale."""

    sessions: int = 32
    requests: int = 24  # the first so many of each
    shrink: int = 64  # recorded tokens for each token that is sent
    speedup: float = 250  # recorded seconds for each second of a pause
    sample: int = 0  # seeds the choice of sessions
    tenants: int = 1


QUICK_SHAPE = Shape(sessions=12, requests=12, shrink=256)


class RecordedRequest(msgspec.Struct):
    blocks: list[tuple[int, int]]  # inclusive ranges of ids, which are local to the session
    output_tokens: Annotated[int, msgspec.Meta(ge=0)]
    think_seconds: float | None = None  # the pause before it
    stop: str = ""

    @property
    def block_count(self) -> int:
        return sum(max(last - first + 1, 0) for first, last in self.blocks)


class RecordedSession(msgspec.Struct):
    requests: list[RecordedRequest]


class Turn(NamedTuple):
    pause_seconds: float  # before it is sent
    request: Request
    stop: str  # why the recorded reply ended


def choose(traces: Path | None, shape: Shape) -> list[list[RecordedRequest]]:
    """Sample sessions from a file or folder of recordings. With none, generate them."""
    rng = random.Random(shape.sample)
    if traces is None:
        return [_generated(shape.requests, rng) for _ in range(shape.sessions)]
    openings = (each.requests[: shape.requests] for each in read_sessions(traces))
    fitting = [
        requests
        for requests in openings
        if len(requests) == shape.requests
        and all(_LEAST_BLOCKS <= each.block_count <= _MOST_BLOCKS for each in requests)
    ]
    if len(fitting) < shape.sessions:
        raise BenchError(
            f"--traces has {len(fitting)} sessions whose first {shape.requests} requests have "
            f"{_LEAST_BLOCKS} to {_MOST_BLOCKS:,} blocks, and --sessions asks for {shape.sessions}."
        )
    return rng.sample(fitting, shape.sessions)


def script(recorded: Sequence[list[RecordedRequest]], shape: Shape, seed: str) -> list[list[Turn]]:
    """Each session's turns. The seed decides the token ids alone."""
    return [
        _turns(requests, shape, index % shape.tenants, random.Random(f"{seed} {index}"))
        for index, requests in enumerate(recorded)
    ]


def working_set_tokens(sessions: Sequence[list[Turn]]) -> int:
    """The sum of the sessions' mean prompts."""
    means = (statistics.fmean(len(turn.request.prompt) for turn in turns) for turns in sessions)
    return round(sum(means))


def least_computed_tokens(sessions: Sequence[list[Turn]]) -> int:
    """What an unbounded cache would compute. A prompt's last token is always computed."""
    tokens = 0
    for turns in sessions:
        # In sorted order, each prompt adds to a trie what it does not share with the one before.
        prompts = sorted(as_tokens(turn.request.prompt) for turn in turns)
        for before, prompt in pairwise([as_tokens(), *prompts]):
            tokens += max(len(prompt) - common_tokens(before.tobytes(), prompt.tobytes()), 1)
    return tokens


def measure(
    targets: Sequence[Target],
    recorded: Sequence[list[RecordedRequest]],
    shape: Shape,
    repeats: int,
    seed: int,
) -> Iterator[Run]:
    """The first target to go changes with each repeat."""
    for target in targets:
        target.chat(Request([], _LEAST_REPLY_TOKENS, prompt=_TOKEN_IDS[:32]))
    for repeat in range(repeats):
        sessions = script(recorded, shape, f"{seed} {repeat}")
        first = repeat % len(targets)
        for target in [*targets[first:], *targets[:first]]:
            yield _run(target, sessions)


def _run(target: Target, sessions: list[list[Turn]]) -> Run:
    def converse(turns: list[Turn]) -> tuple[list[Reply], float]:
        replies = []
        for turn in turns:
            time.sleep(turn.pause_seconds)
            replies.append(target.chat(turn.request))
        return replies, time.perf_counter() - start

    with ThreadPool(len(sessions)) as pool:
        start = time.perf_counter()
        finished = list(pool.imap_unordered(converse, sessions))
    replies = [reply for own, _ in finished for reply in own]
    seconds = [each for _, each in finished]
    computed_tokens = sum(reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies)
    figures = {
        "prefill_amplification": computed_tokens / least_computed_tokens(sessions),
        "mean_session_seconds": statistics.fmean(seconds),
        "working_set_tokens": working_set_tokens(sessions),
    }
    return Run(_SCENARIO, target.name, max(seconds), replies, figures)


def read_sessions(traces: Path) -> Iterator[RecordedSession]:
    path = traces / "sessions.jsonl" if traces.is_dir() else traces
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}") from error
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield msgspec.json.decode(line, type=RecordedSession)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise BenchError(f"Line {number} of {path} is not a session: {error}") from error


def _generated(requests: int, rng: random.Random) -> list[RecordedRequest]:
    """A session whose growth, replies and pauses are spread about as the recorded ones are."""
    blocks = rng.randint(_LEAST_BLOCKS, 2100)
    session = []
    think_seconds = 0.0
    for _ in range(requests):
        calls_tool = rng.random() < 0.85
        output_tokens = round(rng.lognormvariate(5.6, 0.85))
        stop = "tool_use" if calls_tool else "end_turn"
        session.append(RecordedRequest([(1, blocks)], output_tokens, think_seconds, stop))
        blocks = min(blocks + 1 + round(rng.lognormvariate(2.6, 1.1)), _MOST_BLOCKS)
        think_seconds = 3 + rng.lognormvariate(1.7 if calls_tool else 4.4, 1.3)
    return session


def _turns(
    requests: list[RecordedRequest], shape: Shape, tenant: int, rng: random.Random
) -> list[Turn]:
    token_ids: dict[tuple[int, int], int] = {}  # by block, and offset in it

    def token_at(block: int, offset: int) -> int:
        if (block, offset) not in token_ids:
            token_ids[block, offset] = rng.choice(_TOKEN_IDS)
        return token_ids[block, offset]

    turns: list[Turn] = []
    for each in requests:
        blocks = [block for first, last in each.blocks for block in range(first, last + 1)]
        positions = range(0, len(blocks) * BLOCK_TOKENS, shape.shrink)
        prompt = [token_at(blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in positions]
        reply_tokens = _LEAST_REPLY_TOKENS + each.output_tokens // shape.shrink
        request = Request([], min(reply_tokens, _MOST_REPLY_TOKENS), tenant, prompt=prompt)
        think_seconds = min(max(each.think_seconds or 0, 0), _LONGEST_THINK_SECONDS) if turns else 0
        turns.append(Turn(think_seconds / shape.speedup, request, each.stop))
    return turns
