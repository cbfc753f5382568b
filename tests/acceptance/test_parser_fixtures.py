"""The parser against the fixtures of the `canitoolcall` package. Only its data is used.

A fixture passes if the whole text, and every split of it, gives the expected parse. As in the
package's `soft-v1` policy, whitespace around the content and the reasoning does not count.
"""

import json
import random
from collections import Counter
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest

from kvgrove.prompts.conversation import Conversation, Message, Tool
from kvgrove.prompts.replies.formats import ModelFormat, reply_shape
from kvgrove.reply_parser import table
from tests.prompts.replies.turns import parsed

pytestmark = pytest.mark.acceptance

ROWS = {row.name: row for row in table.CALL_FORMATS}
KIMI_K3 = next(row for row in table.REASONING_FORMATS if row.opener == "<|open|>think<|sep|>")
# The package has no templates, so each model's formats are named here, by the start of its name.
# The last column says whether kvgrove loads the model's family.
MODELS = {
    "Qwen/Qwen3-Coder-Next": ("Qwen XML", table.THINK, False),
    "Qwen/Qwen3-Coder": ("Qwen XML", table.THINK, True),
    "Qwen/Qwen3.": ("Qwen XML", table.THINK, False),
    "Qwen/Qwen3-": ("Hermes", table.THINK, True),
    "openai/gpt-oss": ("Harmony", table.HARMONY_CHANNELS, True),
    "google/gemma-4": ("Gemma 4", table.GEMMA_4_THOUGHT, True),
    "zai-org/GLM-4.5": ("GLM-4.5", table.THINK, True),
    "zai-org/GLM-4.7": ("GLM-4.7", table.THINK, True),
    "zai-org/GLM-5": ("GLM-4.7", table.THINK, False),
    "meta-llama/Llama-3": ("Llama 3", table.THINK, True),
    "meta-llama/Llama-4": (None, table.THINK, False),
    "mistralai/Mistral-7B": ("Mistral (array)", table.THINK, True),
    "mistralai/Magistral-Small-2506": ("Mistral", table.THINK, True),
    "mistralai/": ("Mistral", table.MISTRAL_THINK, True),
    "moonshotai/Kimi-K2": ("Kimi K2", table.THINK, False),
    "moonshotai/Kimi-K3": ("Kimi K3", KIMI_K3, False),
    "deepseek-ai/DeepSeek-V3-": ("DeepSeek V3", table.THINK, False),
    "deepseek-ai/DeepSeek-V3.1": ("DeepSeek V3.1", table.THINK, False),
    "deepseek-ai/DeepSeek-V3.2": ("DeepSeek V3.2", table.THINK, False),
    "deepseek-ai/DeepSeek-V4-": ("DeepSeek V4", table.THINK, False),
    "deepseek-ai/DeepSeek-V4.1": ("DeepSeek V4.1", table.THINK, False),
}
# Where kvgrove differs on purpose, in the families that it loads.
EXPLAINED = {
    "gemma4/sglang-text-around-call": (
        "Whitespace before a call is dropped, so the texts around it join with one space, not two."
    ),
    "gpt-oss/llamacpp-builtin-python-recipient": (
        "A message to a built-in tool that the client did not offer is kept as reasoning."
    ),
    "qwen3-hermes/vllm-invalid-json-missing-brace": (
        "The token limit came after the whole arguments, so the call is returned."
    ),
}


def fixtures():
    spec = find_spec("canitoolcall")
    if spec is None:
        pytest.skip("NOT CHECKED: the package canitoolcall is not installed.")
    for folder in sorted(Path(spec.origin).parent.glob("_data/fixtures/*/")):
        models = json.loads((folder / "family.json").read_text())["reference_models"]
        prompts = {model["repo"]: model["default_generation_prompt"] for model in models}
        for path in sorted(folder.glob("*.jsonl")):
            for fixture in map(json.loads, path.read_text().split("\n")[:-1]):
                yield {"generation_prompt": prompts[fixture["models"][0]], **fixture}


def splits(text):
    """One piece, single characters, and random pieces. Single characters have every boundary."""
    rng = random.Random(0)
    yield [text]
    yield list(text)
    for longest in (3, 8, 40):
        cuts = [0]
        while cuts[-1] < len(text):
            cuts.append(cuts[-1] + rng.randint(1, longest))
        yield [text[start:stop] for start, stop in pairwise(cuts)]


def typed(value):
    """Unlike Python, JSON tells `true` from 1."""
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(typed, value))
    return value, isinstance(value, bool)


def passes(fixture, form, tags):
    functions = [tool["function"] for tool in fixture["tools"]]
    tools = tuple(Tool(each["name"], parameters=each.get("parameters")) for each in functions)
    conversation = Conversation([Message("user", "Hello")], tools)
    shape = reply_shape(ModelFormat(form, tags), conversation, fixture["generation_prompt"])
    end = "length" if "truncated" in fixture["tags"] else "stop"
    whole, *streamed = (parsed(parts, shape, end) for parts in splits(fixture["raw_output"]))
    assert all(each == whole for each in streamed), fixture["id"]
    reasoning, content, calls = whole
    if "expected_error" in fixture:
        accepted = fixture["expected_error"]["accept"]
        is_passed_through = content.strip() == fixture["raw_output"].strip()
        return not calls and ("no_tool_calls" in accepted or is_passed_through)
    expected = fixture["expected"]
    return (reasoning.strip(), content.strip(), typed(calls)) == (
        (expected["reasoning_content"] or "").strip(),
        (expected["content"] or "").strip(),
        typed([(call["name"], call["arguments"]) for call in expected["tool_calls"]]),
    )


def test_nineteen_in_twenty_pass_for_the_families_that_load_and_the_rest_are_explained():
    totals, failures = Counter(), {True: [], False: []}
    for fixture in fixtures():
        model = fixture["models"][0]
        name, tags, loads = next(row for start, row in MODELS.items() if model.startswith(start))
        totals[loads] += 1
        if name is None or not passes(fixture, ROWS[name], tags):
            failures[loads].append(fixture["id"])
    passed = {loads: totals[loads] - len(failures[loads]) for loads in totals}
    print(f"Families that load: {passed[True]} of {totals[True]}. Failed: {failures[True]}")
    print(f"All: {sum(passed.values())} of {totals.total()}. Also failed: {failures[False]}")
    assert set(failures[True]) == EXPLAINED.keys()
    assert passed[True] >= 0.95 * totals[True]
