"""How many long conversations a full pool holds, with windows freed and with all KV kept.

    python -m benchmarks.hybrid.windows CONFIG

The real scheduler and cache serve more conversations than fit, and no model runs. A conversation is
held if its next turn would find all its earlier prompts cached, and so compute at most its last
reply again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.hybrid.shapes import layout_of, server_of
from kvgrove.kernels.page_layout import PageLayout
from kvgrove.simulation.replay import Replay, Traffic
from kvgrove.simulation.traces.trace import Request, Trace
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens, as_tokens

_TENANT = "readers"
_CONTEXT_TOKENS = 32_768
_TURNS = 4
_SYSTEM_TOKENS = 500
_QUESTION_TOKENS = 700
_REPLY_TOKENS = 300
_OPENER_TOKENS = 4  # that end a prompt, and that a template which drops reasoning drops too
_REASONING_TOKEN = 2**31 - 1
_KEPT_CONVERSATIONS = 8  # that the pool holds with all KV kept
_SENT_CONVERSATIONS = 12 * _KEPT_CONVERSATIONS


@dataclass(frozen=True)
class _Conversation:
    """A document and then questions. It shares only its system prompt with the others."""

    number: int
    drops_reasoning: bool

    def history(self, tokens: int) -> Tokens:
        first = (self.number + 1) * 2 * _CONTEXT_TOKENS
        return as_tokens([*range(_SYSTEM_TOKENS), *range(first, first + tokens - _SYSTEM_TOKENS)])

    def requests(self) -> Iterator[Request]:
        """Each names the snapshots that the gateway would."""
        for turns_left in reversed(range(_TURNS)):
            stop = _CONTEXT_TOKENS - turns_left * (_QUESTION_TOKENS + _REPLY_TOKENS)
            prompt_tokens = stop - _REPLY_TOKENS
            fork = prompt_tokens - _OPENER_TOKENS
            tokens = self.history(stop)
            if self.drops_reasoning:
                tokens[fork:] = as_tokens([_REASONING_TOKEN]) * (stop - fork)
            yield Request(
                at_seconds=self.number * _TURNS + _TURNS - turns_left,
                tenant=_TENANT,
                prompt_tokens=prompt_tokens,
                snapshots=(_SYSTEM_TOKENS, fork),
                blocks=(tokens.tobytes(),),
            )


def held(layout: PageLayout, pool_bytes: int, drops_reasoning: bool) -> int:
    conversations = [_Conversation(each, drops_reasoning) for each in range(_SENT_CONVERSATIONS)]
    requests = (request for each in conversations for request in each.requests())
    trace = Trace(list(requests), layout.page_tokens, server=server_of(layout))
    pool_tokens = pool_bytes // layout.page_bytes * layout.page_tokens
    replay = Replay(Traffic.of(trace), pool_tokens, Rules())
    replay.run()
    cache = replay.replicas[0].cache
    return sum(
        cache.lookup(Namespace(_TENANT), each.history(_CONTEXT_TOKENS + _QUESTION_TOKENS))
        >= _CONTEXT_TOKENS - _REPLY_TOKENS - _OPENER_TOKENS
        for each in conversations
    )


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(config: Path) -> None:
    """CONFIG is the config.json of a model with sliding windows."""
    freed = layout_of(config)
    if not freed.window_tokens:
        raise click.UsageError("This model frees no window.")
    kept = layout_of(config, max_model_len=freed.window_tokens)  # so short a context frees none
    pool_bytes = _KEPT_CONVERSATIONS * _CONTEXT_TOKENS // kept.page_tokens * kept.page_bytes
    click.echo(
        f"A pool of {pool_bytes / 2**30:.0f} GiB, after {_SENT_CONVERSATIONS} conversations:"
    )
    for drops_reasoning in (False, True):
        with_freed, with_kept = (held(each, pool_bytes, drops_reasoning) for each in (freed, kept))
        click.echo(
            f"The template {'drops' if drops_reasoning else 'keeps'} reasoning: {with_freed} are "
            f"held, and {with_kept} with all KV kept ({with_freed / with_kept:.1f} times)."
        )


if __name__ == "__main__":
    main()
