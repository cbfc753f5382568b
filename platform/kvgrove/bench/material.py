"""The text that workloads are cut from: tau-bench's recordings, or generated text like them."""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from kvgrove.bench.errors import BenchError
from kvgrove.tokenizer import load_tokenizer

Message = dict[str, str]

_POLICY, _TOOLS, _RECORDINGS = "airline_wiki.md", "airline_tools.json", "gpt-4o-airline.json"
_NOUNS = ("order", "parcel", "refund", "invoice", "address", "account", "voucher", "delivery")
_VERBS = ("check", "confirm", "update", "cancel", "record", "explain", "approve", "review")


@dataclass(frozen=True)
class Material:
    source: str
    instructions: str  # an agent's policy and tools
    conversations: list[list[Message]]  # user and assistant in turn, the user first


class Ruler:
    """Cuts text to a number of tokens."""

    def __init__(self, tokenizer: str) -> None:
        """`tokenizer` is a model's folder or hub name."""
        self._tokenizer = load_tokenizer(_tokenizer_folder(tokenizer))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False).ids)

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


class _RecordedMessage(msgspec.Struct):
    role: str
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Recording(msgspec.Struct):
    traj: list[_RecordedMessage]


def read_tau_bench(folder: Path) -> Material:
    """Tools become system text and their results user text, so that all servers see one prompt."""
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
    return Material("tau-bench", instructions, [_as_text(each.traj) for each in recordings])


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
    return Material("generated", prose(4000), conversations)
