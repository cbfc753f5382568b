"""What reusing a tool response behind another prefix saves, against computing it exactly."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvgrove.bench.admin import AdminClient
from kvgrove.bench.client import Reply, Target
from kvgrove.bench.driver import Run
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Message
from kvgrove.bench.workloads import Request, Scenario, Script, warm_up

_TURNS = 6


class Turn(NamedTuple):
    messages: list[Message]
    repeats: bool  # it ends in a tool response that was sent before, behind another prefix


def turns_of(conversations: Sequence[list[Message]]) -> list[Turn]:
    """A conversation ends with its last turn that repeats a response, or is the source of one."""
    sources: dict[str, tuple[int, int]] = {}  # by response: its first conversation and turn
    histories: set[str] = set()
    planned: list[list[Turn]] = [[] for _ in conversations]
    needed = [0] * len(conversations)
    for index, messages in enumerate(conversations):
        ends = [at for at, each in enumerate(messages) if at and each["role"] == "assistant"]
        for count, end in enumerate(ends[:_TURNS], 1):
            last, history = messages[end - 1], json.dumps(messages[:end])
            response = last["content"] if last["role"] == "tool" else ""
            repeats = response in sources and history not in histories
            if repeats:
                source, source_count = sources[response]
                needed[source] = max(needed[source], source_count)
                needed[index] = count
            elif response:
                sources.setdefault(response, (index, count))
            histories.add(history)
            planned[index].append(Turn(messages[:end], repeats))
    return [turn for turns, count in zip(planned, needed, strict=True) for turn in turns[:count]]


def measure(
    target: Target,
    admin: AdminClient,
    model: str | None,
    scripts: Sequence[Script],
    fractions: Sequence[float],
) -> Iterator[Run]:
    """A run's `target` names the mode. The tenants take turns, so drift slows all alike."""
    blend: dict[str, object] = {"tool_response_reuse": "blend"}
    blends = {f"blend {each:g}": {**blend, "blend_recompute_fraction": each} for each in fractions}
    modes = {"exact": {}, **(blends or {"blend": blend})}
    for script in scripts:
        system, tools, turns = _traffic(script)
        replies: list[list[tuple[Reply, int]]] = [[] for _ in modes]  # each with its blended tokens
        with admin.tenants(list(modes.values()), model):
            target.chat(warm_up(script))
            for count, turn in enumerate(turns):
                for tenant in [(count + step) % len(modes) for step in range(len(modes))]:
                    reply = target.chat(Request([system, *turn.messages], 1, tenant, tools=tools))
                    replies[tenant].append((reply, target.blended_tokens(tenant, reply)))
        for mode, own in zip(modes, replies, strict=True):
            repeated = [each for each, turn in zip(own, turns, strict=True) if turn.repeats]
            yield _run("dedup-repeated", mode, repeated)
            yield _run("dedup-all", mode, own)


def _traffic(script: Script) -> tuple[Message, list[object], list[Turn]]:
    agent = script.material.agent
    tasks, trials = (1, 2) if script.quick else (3, 3)
    turns = turns_of([trial for task in agent.tasks[:tasks] for trial in task[:trials]])
    if not turns:
        raise BenchError(f"In --data, no tool response is repeated in the first {tasks} tasks.")
    policy = script.ruler.fit(agent.policy, 200) if script.quick else agent.policy
    tools = agent.tools[:1] if script.quick else agent.tools
    return {"role": "system", "content": policy}, tools, turns


def _run(name: str, mode: str, measured: Sequence[tuple[Reply, int]]) -> Run:
    replies = [reply for reply, _ in measured]
    seconds = sum(reply.finish_seconds for reply in replies)
    blended = {"blended_tokens": sum(tokens for _, tokens in measured)}
    return Run(Scenario(name, (), []), mode, seconds, replies, blended)
