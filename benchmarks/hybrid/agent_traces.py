"""Prompt tokens computed on recorded agent sessions, by the real scheduler and cache.

    python -m benchmarks.hybrid.agent_traces CONFIG TRACES

No model runs. The recordings have no structure, so no request names a snapshot.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import click

from benchmarks.hybrid import sessions
from benchmarks.hybrid.sessions import Session
from benchmarks.hybrid.shapes import layout_of, server_of
from kvgrove.bench.sessions import BLOCK_TOKENS, Shape, choose
from kvgrove.kernels.page_layout import PageLayout
from kvgrove.simulation.outcome import HitCounts
from kvgrove.simulation.replay import UNBOUNDED_TOKENS, Traffic, replay
from kvgrove.simulation.traces.trace import Trace
from kvgrove_radix.rules import Rules

# What runs at once, here and in vLLM's scheduler. Short replies keep that one quick.
TOGETHER = Shape(sessions=16)
TOGETHER_OUTPUT_TOKENS = 32
_POOLS_PER_WORKING_SET = (8, 1, 0.5)
_OUTPUT_TOKENS = 2**14


def together_pools(recorded: Sequence[Session]) -> list[int]:
    """In tokens of KV. The working set is the sum of the sessions' mean prompts."""
    blocks = sum(fmean(request.block_count for request in session) for session in recorded)
    return [round(blocks * factor) * BLOCK_TOKENS for factor in _POOLS_PER_WORKING_SET]


def least_tokens(session: Session) -> int:
    """What an unbounded cache of a model without state computes.

    A block's id stands for all before it too. A prompt's last token is always computed.
    """
    seen: set[int] = set()
    tokens = 0
    for request in session:
        known_blocks = len(seen)
        for first, last in request.blocks:
            seen.update(range(first, last + 1))
        tokens += max((len(seen) - known_blocks) * BLOCK_TOKENS, 1)
    return tokens


def computed(
    layout: PageLayout, recorded: Sequence[Session], pool_tokens: int, most_output_tokens: int
) -> HitCounts:
    requests = sessions.as_requests(recorded, most_output_tokens)
    events = sorted(requests, key=lambda request: request.at_seconds)
    trace = Trace(list(events), layout.page_tokens, server=server_of(layout))
    return replay(replace(Traffic.of(trace), speed=sessions.SPEED), pool_tokens, Rules()).total


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("traces", type=click.Path(exists=True, path_type=Path))
@click.option("--sessions", "count", default=40, show_default=True, help="0 is all of them.")
@click.option("--seed", default=0, show_default=True, help="Of the sample.")
@click.option("--together", is_flag=True, help="Run vLLM's workload `traces`, in three pools.")
def main(config: Path, traces: Path, count: int, seed: int, together: bool) -> None:
    """Without --together, each whole session runs alone, in ample memory."""
    layout = layout_of(config)
    click.echo(f"A state is worth {layout.recurrent_pages * layout.page_tokens:,} tokens of KV.")
    if together:
        recorded = choose(traces, TOGETHER)
        for pool_tokens in together_pools(recorded):
            counts = computed(layout, recorded, pool_tokens, TOGETHER_OUTPUT_TOKENS)
            _show(f"A pool of {pool_tokens:,} tokens", [counts], recorded)
    else:
        recorded = sessions.sample(traces, count or None, seed)
        alone = [computed(layout, [each], UNBOUNDED_TOKENS, _OUTPUT_TOKENS) for each in recorded]
        _show(f"{len(recorded)} sessions", alone, recorded)


def _show(title: str, counts: list[HitCounts], recorded: Sequence[Session]) -> None:
    tokens, least = sum(each.computed_tokens for each in counts), sum(map(least_tokens, recorded))
    click.echo(
        f"{title}: {sum(each.requests for each in counts):,} requests computed {tokens:,} of "
        f"{sum(each.prompt_tokens for each in counts):,} prompt tokens, {tokens / least:.3f} "
        f"times the least possible, {least:,}."
    )


if __name__ == "__main__":
    main()
