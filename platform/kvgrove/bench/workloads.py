"""The traffic of each workload, as plain data that every target is sent alike."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Literal

from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Material, Message, Ruler
from kvgrove.bench.records import editing_task

TENANTS = 3
_TOPICS = ("changes", "refunds", "payments", "limits", "fees", "records", "mistakes", "delays")

Headline = Literal[
    "turns_per_second",
    "output_tokens_per_second",
    "total_tokens_per_second",
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
    "uncached_ttft_ms",
    "repeated_ttft_ms",
    "repeated_to_uncached_ttft",
    "median_request_ms",
    "hit_rate",
]


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    output_tokens: int
    tenant: int = 0
    cache_salt: str = ""
    tools: Sequence[object] = ()
    ignore_eos: bool = True  # if not, `output_tokens` is only a limit
    prompt: Sequence[int] = ()  # token ids, sent as a completion in place of the messages


@dataclass(frozen=True)
class Scenario:
    """One timed run. A conversation's requests go out one after another."""

    name: str
    headlines: tuple[Headline, ...]
    conversations: list[list[Request]]
    concurrency: int = 1
    primer: Request | None = None  # sent before the clock starts
    compares: bool = True  # whether the first target is set against the best of the others
    streams: Sequence[Request] = ()  # they are all decoding before the conversations begin


@dataclass(frozen=True)
class Script:
    """What one repeat's prompts are made from."""

    material: Material
    ruler: Ruler
    quick: bool
    seed: int
    repeat: int

    def system(self, label: str, tokens: int) -> Message:
        """A system prompt whose first line no other label, repeat or seed has."""
        rng = random.Random(f"{self.seed} {self.repeat} {self.quick} {label}")
        text = f"{rng.randrange(10**11, 10**12)} is this desk.\n{self.material.instructions}"
        return {"role": "system", "content": self.ruler.fit(text, tokens)}


def question(topic: str) -> Message:
    return {"role": "user", "content": f"Explain every rule about {topic}, at length."}


def warm_up(script: Script) -> Request:
    return Request([script.system("warm-up", 32), question("greetings")], output_tokens=8)


def agents(script: Script) -> list[Scenario]:
    prefix_tokens, each, turns, output_tokens = (
        (1000, 2, 2, 20) if script.quick else (4000, 4, 4, 80)
    )
    recorded = [c for c in script.material.conversations if len(c) >= 2 * turns][: TENANTS * each]
    if len(recorded) < TENANTS * each:
        raise BenchError(
            f"agents needs {TENANTS * each} conversations of {turns} turns, and --data has "
            f"{len(recorded)}."
        )
    systems = [script.system(f"agents {tenant}", prefix_tokens) for tenant in range(TENANTS)]
    conversations = []
    for index, messages in enumerate(recorded):
        tenant = index % TENANTS
        histories = [[systems[tenant], *messages[: 2 * turn + 1]] for turn in range(turns)]
        conversations.append([Request(history, output_tokens, tenant) for history in histories])
    return [Scenario("agents", ("turns_per_second",), conversations, concurrency=6)]


def chat(script: Script) -> list[Scenario]:
    users, turns, output_tokens = (8, 2, 16) if script.quick else (16, 5, 64)
    questions = script.material.questions
    if len(questions) < users * turns:
        raise BenchError(
            f"chat needs {users * turns} questions, and --questions has {len(questions)}."
        )
    system = script.system("chat", 200 if script.quick else 500)
    conversations = []
    for user in range(users):
        history = [system]
        requests = []
        first = user * (len(questions) // users)
        for text in questions[first : first + turns]:
            history = [*history, {"role": "user", "content": text}]
            requests.append(Request(history, output_tokens))
            answer = script.ruler.fit(f"You asked: {text}", output_tokens)
            history = [*history, {"role": "assistant", "content": answer}]
        conversations.append(requests)
    return [Scenario("chat", ("turns_per_second",), conversations, concurrency=users // 2)]


def cold(script: Script) -> list[Scenario]:
    lengths, output_tokens = ((128, 1000), 32) if script.quick else ((512, 4000), 64)
    asked = question("bookings")
    scenarios = []
    for tokens in lengths:
        name = f"cold-{tokens}"
        system = script.system(name, tokens - script.ruler.count(asked["content"]))
        rates: tuple[Headline, ...] = ("prefill_tokens_per_second", "decode_tokens_per_second")
        scenarios.append(Scenario(name, rates, [[Request([system, asked], output_tokens)]]))
    return scenarios


def fanout(script: Script) -> list[Scenario]:
    prefix_tokens, output_tokens = (1000, 32) if script.quick else (4000, 128)
    system = script.system("fanout", prefix_tokens)
    requests = [[Request([system, question(topic)], output_tokens)] for topic in _TOPICS]
    primer = Request([system, question("greetings")], output_tokens=1)
    return [Scenario("fanout", ("output_tokens_per_second",), requests, len(requests), primer)]


def repeat(script: Script) -> list[Scenario]:
    asked = question("bookings")
    tokens = (500 if script.quick else 2000) - script.ruler.count(asked["content"])
    request = Request([script.system("repeat", tokens), asked], output_tokens=8)
    times: tuple[Headline, ...] = ("uncached_ttft_ms", "repeated_ttft_ms")
    return [Scenario("repeat", (*times, "repeated_to_uncached_ttft"), [[request, request]])]


def stall(script: Script) -> list[Scenario]:
    """Each long prompt can stall a stream once, which is over 1% of the stream's gaps."""
    prompt_tokens, output_tokens = (1000, 60) if script.quick else (6000, 200)
    streams = [
        Request([script.system(f"stream {topic}", 64), question(topic)], output_tokens)
        for topic in _TOPICS[:4]
    ]
    prompts = [
        Request([script.system(f"stall {topic}", prompt_tokens), question(topic)], 1, tenant=1)
        for topic in _TOPICS[:3]
    ]
    return [Scenario("stall", ("total_tokens_per_second",), [prompts], streams=streams)]


def copy(script: Script) -> list[Scenario]:
    rng = random.Random(f"{script.seed} {script.repeat}")
    tasks = (editing_task(number, rng) for number in count(script.repeat))
    return _alone_and_together("copy", script, tasks, most_tokens=256)


def prose(script: Script) -> list[Scenario]:
    openers = script.material.questions[::2]  # the others are follow-ups
    shuffled = random.Random(f"{script.seed} {script.repeat}").sample(openers, len(openers))
    if not shuffled:
        raise BenchError("prose needs a question, and --questions has none.")
    return _alone_and_together("prose", script, cycle(shuffled), most_tokens=128)


def _alone_and_together(
    name: str, script: Script, prompts: Iterator[str], most_tokens: int
) -> list[Scenario]:
    """Replies end by themselves. Past its end a model soon loops, which flatters speculation."""
    alone, together = (1, 4) if script.quick else (4, 8)
    requests = [
        [Request([{"role": "user", "content": prompt}], most_tokens, ignore_eos=False)]
        for prompt in islice(prompts, alone + together)
    ]
    rates: tuple[Headline, ...] = ("output_tokens_per_second", "decode_tokens_per_second")
    return [
        Scenario(name, rates, requests[:alone]),
        Scenario(f"{name}-{together}", rates, requests[alone:], together),
    ]


WORKLOADS: dict[str, Callable[[Script], list[Scenario]]] = {
    "agents": agents,
    "chat": chat,
    "cold": cold,
    "copy": copy,
    "fanout": fanout,
    "prose": prose,
    "repeat": repeat,
    "stall": stall,
}
