"""The text that workloads are cut from: tau-bench's recordings, or generated text like them."""

import json
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from kvgrove.bench.errors import BenchError
from kvgrove.models.folder.tokenizer import load_tokenizer

Message = dict[str, Any]

_POLICY, _TOOLS, _RECORDINGS = "airline_wiki.md", "airline_tools.json", "gpt-4o-airline.json"
_NOUNS = ("order", "parcel", "refund", "invoice", "address", "account", "voucher", "delivery")
_VERBS = ("check", "confirm", "update", "cancel", "record", "explain", "approve", "review")


@dataclass(frozen=True)
class Agent:
    """An agent's policy and conversations, with real tools, calls and tool messages."""

    policy: str
    tools: list[object]
    tasks: list[list[list[Message]]]  # each task's trials, without their system message


@dataclass(frozen=True)
class Material:
    source: str
    instructions: str  # an agent's policy and tools
    conversations: list[list[Message]]  # user and assistant in turn, the user first
    agent: Agent
    questions: list[str]  # for chat


class Ruler:
    """Cuts text to a number of tokens."""

    def __init__(self, tokenizer: str) -> None:
        """`tokenizer` is a model's folder or hub name."""
        self._tokenizer = load_tokenizer(_tokenizer_folder(tokenizer))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def fit(self, text: str, tokens: int) -> str:
        """The first `tokens` tokens of `text`, which is repeated if it is too short."""
        while len(encoding := self._tokenizer.encode(text, add_special_tokens=False)) <= tokens:
            text = f"{text}\n\n{text}"
        return text[: encoding.offsets[tokens - 1][1]]


def _tokenizer_folder(name: str) -> Path:
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    try:
        cached = try_to_load_from_cache(name, "tokenizer.json")
        file = cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json")
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise BenchError(
            f"--tokenizer {name} is not a folder, and the hub gave no tokenizer.json: {error}"
        ) from error
    return Path(file).parent


class _Call(msgspec.Struct):
    function: dict[str, Any]
    id: str = ""


class _RecordedMessage(msgspec.Struct):
    role: str
    content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""


class _Recording(msgspec.Struct):
    traj: list[_RecordedMessage]
    task_id: int = 0


class _Question(msgspec.Struct):
    turns: list[str]


def gather(ruler: Ruler, data: Path | None, questions: Path | None) -> Material:
    """Read the data sets that are given, and generate text for the others."""
    material = generate(ruler) if data is None else read_tau_bench(data)
    if questions is None:
        return material
    source = f"{material.source}, MT-Bench"
    return replace(material, source=source, questions=read_mt_bench(questions))


def read_tau_bench(folder: Path) -> Material:
    """Read tau-bench's recordings.

    Tools become system text and their results user text, so that all servers see one prompt.
    """
    name = _POLICY
    try:
        policy = (folder / name).read_text("utf-8-sig")
        name = _TOOLS
        tools = msgspec.json.decode((folder / name).read_text("utf-8-sig"), type=list[Any])
        name = _RECORDINGS
        text = (folder / name).read_text("utf-8-sig")
        recordings = msgspec.json.decode(text, type=list[_Recording])
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise BenchError(
            f"Cannot read {folder / name}: {error}. --data takes a folder with tau-bench's "
            f"{_POLICY}, {_TOOLS} and {_RECORDINGS}."
        ) from error
    instructions = f"{policy}\n\n# Tools\n{json.dumps(tools)}"
    tasks: dict[int, list[list[Message]]] = {}
    for each in recordings:
        trial = [_as_sent(message) for message in each.traj if message.role != "system"]
        tasks.setdefault(each.task_id, []).append(trial)
    conversations = [_as_text(each.traj) for each in recordings]
    agent = Agent(policy, tools, list(tasks.values()))
    return Material("tau-bench", instructions, conversations, agent, _questions())


def read_mt_bench(file: Path) -> list[str]:
    """Each question, followed by its follow-up."""
    try:
        lines = [line for line in file.read_text("utf-8-sig").split("\n") if line.strip()]
        return [text for line in lines for text in msgspec.json.decode(line, type=_Question).turns]
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise BenchError(
            f"Cannot read {file}: {error}. --questions takes MT-Bench's question.jsonl."
        ) from error


def _as_sent(recorded: _RecordedMessage) -> Message:
    message: Message = {"role": recorded.role, "content": recorded.content or ""}
    if calls := recorded.tool_calls:
        message["tool_calls"] = [_call(call.id, call.function) for call in calls]
    if recorded.tool_call_id:
        message["tool_call_id"] = recorded.tool_call_id
    return message


def _call(call_id: str, function: dict[str, Any]) -> object:
    return {"id": call_id, "type": "function", "function": function}


def _as_text(recorded: list[_RecordedMessage]) -> list[Message]:
    messages: list[Message] = []
    for message in recorded:
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "system" or (role == "assistant" and not messages):
            continue
        calls = [json.dumps(call.function) for call in message.tool_calls or ()]
        content = "\n".join(filter(None, [message.content, *calls]))
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += "\n" + content
        else:
            messages.append({"role": role, "content": content})
    return messages


def generate(ruler: Ruler) -> Material:
    """Conversations of tau-bench's shape: short exchanges, then a call and its long result."""
    rng = random.Random(0)

    def prose(tokens: int) -> str:
        sentences = [
            f"Please {rng.choice(_VERBS)} the {rng.choice(_NOUNS)} before you "
            f"{rng.choice(_VERBS)} {rng.choice(_NOUNS)} {rng.randrange(1000)}."
            for _ in range(tokens // 8 + 1)
        ]
        return ruler.fit(" ".join(sentences), tokens)

    message_tokens = (25, 35, 25, 80, 150, 50, 300, 60)
    conversations = [
        [
            {"role": ("user", "assistant")[index % 2], "content": prose(tokens)}
            for index, tokens in enumerate(message_tokens)
        ]
        for _ in range(12)
    ]
    return Material("generated", prose(4000), conversations, _agent(prose), _questions())


def _agent(prose: Callable[[int], str]) -> Agent:
    """A task's trials are worded differently, and look up the same two records."""

    def trial(records: dict[str, str]) -> list[Message]:
        messages: list[Message] = []
        for noun, record in records.items():
            function = {"name": f"get_{noun}", "arguments": "{}"}
            messages += [
                {"role": "user", "content": prose(25)},
                {"role": "assistant", "content": "", "tool_calls": [_call(noun, function)]},
                {"role": "tool", "tool_call_id": noun, "content": record},
                {"role": "assistant", "content": prose(50)},
            ]
        return messages

    tools: list[object] = [
        {"type": "function", "function": {"name": f"get_{noun}", "description": prose(40)}}
        for noun in _NOUNS
    ]
    looked_up = [{noun: json.dumps({noun: prose(300)}) for noun in _NOUNS[:2]} for _ in range(3)]
    return Agent(prose(1200), tools, [[trial(each) for _ in range(3)] for each in looked_up])


def _questions() -> list[str]:
    rng = random.Random(0)
    return [
        f"Ticket {rng.randrange(10**6)}: how should I {rng.choice(_VERBS)} "
        f"the {rng.choice(_NOUNS)}, and what must I {rng.choice(_VERBS)} first "
        f"if the {rng.choice(_NOUNS)} is late?"
        for _ in range(160)
    ]
