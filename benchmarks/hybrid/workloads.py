"""Writes `agents`, `chat` and recorded agent sessions as token ids, for vLLM's scheduler.

python -m benchmarks.hybrid.workloads OUT MODEL --data ... --questions ... --traces ...
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import transformers

from benchmarks.hybrid import sessions
from benchmarks.hybrid.agent_traces import TOGETHER, TOGETHER_OUTPUT_TOKENS, together_pools
from kvgrove.bench.material import Ruler, gather
from kvgrove.bench.sessions import choose
from kvgrove.bench.workloads import Script, agents, chat

_TOKEN_BYTES = 256  # of the twin's KV
_POOL_TOKENS = (2**20, 2**16, 2**15)
_PATH = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("out", type=_PATH)
@click.argument("model", type=_PATH)
@click.option("--data", type=_PATH, help="As for `kvgrove bench`.")
@click.option("--questions", type=_PATH, help="As for `kvgrove bench`.")
@click.option("--traces", type=_PATH, help="As for `kvgrove bench`.")
@click.option("--seed", default=1, show_default=True, help="As for `kvgrove bench`.")
def main(
    out: Path,
    model: Path,
    data: Path | None,
    questions: Path | None,
    traces: Path | None,
    seed: int,
) -> None:
    """MODEL is the folder of the hybrid twin."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    ruler = Ruler(str(model))
    script = Script(gather(ruler, data, questions), ruler, False, seed, 0)

    def ranges(messages: object) -> list[tuple[int, int]]:
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return [(token_id, token_id + 1) for token_id in encoded["input_ids"]]

    for scenario in (*agents(script), *chat(script)):
        conversations = [
            [_turn(ranges(each.messages), each.output_tokens, 0.0) for each in requests]
            for requests in scenario.conversations
        ]
        _write(out / f"{scenario.name}.json", conversations, scenario.concurrency, _POOL_TOKENS)

    recorded = choose(traces, TOGETHER)
    conversations = [
        [
            _turn(
                sessions.prompt_ranges(each, number),
                sessions.output_tokens(each, TOGETHER_OUTPUT_TOKENS),
                sessions.pause_seconds(each),
            )
            for each in session
        ]
        for number, session in enumerate(recorded)
    ]
    _write(out / "traces.json", conversations, len(recorded), together_pools(recorded))


def _turn(prompt: object, output_tokens: int, pause_seconds: float) -> dict[str, object]:
    return {"prompt": prompt, "output_tokens": output_tokens, "pause_seconds": pause_seconds}


def _write(file: Path, conversations: object, concurrency: int, pools: Sequence[int]) -> None:
    workload = {
        "conversations": conversations,
        "concurrency": concurrency,
        "pool_bytes": [tokens * _TOKEN_BYTES for tokens in pools],
        "step_tokens": sessions.STEP_TOKENS,
        **sessions.SPEED._asdict(),
    }
    file.write_text(json.dumps(workload))


if __name__ == "__main__":
    main()
