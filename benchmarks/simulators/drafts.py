"""Replays recorded replies through the drafter, with a model of a step's time. No server runs."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, zip_longest

from kvgrove.bench.driver import Run
from kvgrove.bench.material import Material, Message, Ruler
from kvgrove.bench.workloads import Scenario
from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes
from kvgrove.engine.speculation.drafts import Drafter
from kvgrove.engine.speculation.history import ReplyHistory
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens, as_tokens

_PAGE_TOKENS = 16
# SmolLM2-360M on two AVX2 cores, where a row is dear: 32 ms for one stream, and 74 for eight.
_DEAR_ROWS = StepFeatures(token=0.006, step=0.026, drafted_token=0.006)
_FREE_ROWS = StepFeatures(step=0.026)
# The costs and the number of streams, by name.
_MACHINES = {"free": (_FREE_ROWS, 1), "1": (_DEAR_ROWS, 1), "8": (_DEAR_ROWS, 8)}
_NAMESPACE = Namespace("tenant")

Turn = tuple[Tokens, Tokens]  # a prompt and its recorded reply


class _KnownTimes(StepTimes):
    def __init__(self, costs: StepFeatures) -> None:
        super().__init__()
        self._costs = costs


def measure(material: Material, ruler: Ruler, quick: bool) -> Iterator[Run]:
    """The tasks' first trials come first. In those, no conversation repeats an earlier one."""
    tasks = material.agent.tasks[:2] if quick else material.agent.tasks
    trials = [trial for trials in zip_longest(*tasks) for trial in trials if trial]
    system = {"role": "system", "content": material.instructions}
    agents = [list(_turns([system, *trial], ruler.encode)) for trial in trials]
    # Here the questions stand for replies: they are prose on many topics, and copy nothing.
    texts = material.questions[:8] if quick else material.questions
    ask = {"role": "user", "content": "Set a task."}
    prose = [
        list(_turns([ask, {"role": "assistant", "content": text}], ruler.encode)) for text in texts
    ]
    for name, conversations, machines in [
        ("agents", agents, ("free", "1", "8")),
        ("first-trials", agents[: len(tasks)], ("free",)),
        ("prose", prose, ("1", "8")),
    ]:
        for machine in machines:
            scenario = Scenario(f"drafts-{name}-{machine}", (), [], compares=False)
            for sources, remembers in (("context and replies", True), ("context", False)):
                started = time.perf_counter()
                figures = replay(conversations, *_MACHINES[machine], remembers)
                yield Run(scenario, sources, time.perf_counter() - started, [], figures)


def replay(
    conversations: list[list[Turn]], costs: StepFeatures, streams: int, remembers: bool
) -> dict[str, float]:
    """A turn begins when one of the `streams` before it ends. A step's time includes the host's."""
    cache = PrefixCache(1, _PAGE_TOKENS, Rules())
    request, history = cache.open(_NAMESPACE), ReplyHistory(cache)
    pacer = Pacer(float("inf"), 512)
    pacer.times = _KnownTimes(costs)
    drafter = Drafter(pacer, _PAGE_TOKENS)
    waiting = deque(chain.from_iterable(conversations))
    plain_steps = _plain_steps([len(reply) - 1 for _, reply in waiting], streams)
    running: dict[Sequence, Tokens] = {}
    counts: Counter[str] = Counter()
    host_seconds = 0.0
    while waiting or running:
        while waiting and len(running) < streams:
            prompt, reply = waiting.popleft()
            sequence = Sequence(0, _NAMESPACE, prompt[:], max_output_tokens=1 << 20)
            sequence.ngrams = NgramMatch(partial(history.text_of, _NAMESPACE))
            sequence.tokens.append(reply[0])
            running[sequence] = reply
        started = time.thread_time()
        drafts = drafter.choose(running, 256)
        host_seconds += time.thread_time() - started
        counts.update(steps=1, decodes=len(running))
        for sequence, reply in list(running.items()):
            draft = drafts.get(sequence, ())
            counts.update(drafted=len(draft), accepted=_verify(sequence, draft, reply))
            if sequence.output_tokens == len(reply):
                del running[sequence]
                if remembers:
                    history.add(request, sequence.tokens, sequence.prompt_tokens)
    decoded_tokens = counts["decodes"] + counts["accepted"]
    rows = counts["decodes"] + counts["drafted"]
    seconds = pacer.times.seconds(StepFeatures(rows, counts["steps"])) + host_seconds
    return {
        "decoded_tokens": decoded_tokens,
        "accepted_tokens": counts["accepted"],
        "rejected_tokens": counts["drafted"] - counts["accepted"],
        "accepted_a_decode": counts["accepted"] / counts["decodes"],
        "host_us": host_seconds * 1e6 / counts["decodes"],
        "speed_up": pacer.times.seconds(StepFeatures(decoded_tokens, plain_steps)) / seconds,
    }


def _verify(sequence: Sequence, draft: tuple[int, ...], reply: Tokens) -> int:
    """Add a step's tokens to the sequence, and return how many of them the draft gave."""
    sequence.tokens.append(reply[sequence.output_tokens])
    for accepted, token_id in enumerate(draft):
        if token_id != sequence.tokens[-1] or sequence.output_tokens == len(reply):
            return accepted
        sequence.tokens.append(reply[sequence.output_tokens])
    return len(draft)


def _plain_steps(decodes: list[int], streams: int) -> int:
    """The steps that the same turns take without drafts."""
    ends = [0] * streams
    for count in decodes:
        ends[ends.index(min(ends))] += count
    return max(ends)


def _turns(messages: list[Message], encode: Callable[[str], list[int]]) -> Iterator[Turn]:
    """In ChatML, with tool calls as Hermes writes them."""
    context = as_tokens()
    for message in messages:
        calls = [
            {"name": function["name"], "arguments": json.loads(function["arguments"])}
            for function in (call["function"] for call in message.get("tool_calls", ()))
        ]
        written = [f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
        text = "\n".join(filter(None, [message["content"], *written]))
        context.extend(encode(f"<|im_start|>{message['role']}\n"))
        body = as_tokens(encode(f"{text}<|im_end|>"))
        if message["role"] == "assistant" and len(body) > 1:
            yield context[:], body
        context += body + as_tokens(encode("\n"))
