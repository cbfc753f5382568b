"""The Berkeley Function Calling Leaderboard's questions, each with a forced call.

KVGROVE_TEST_BFCL_QUESTIONS takes that many, spread over the files. KVGROVE_TEST_MODEL names
another model than the quickstart's.
"""

import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai import OpenAI

from tests.serving import serve

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(4 * 3600)]

FILES = ("BFCL_v4_simple_python.json", "BFCL_v4_multiple.json")
CLIENTS = 32
REPLY_TOKENS = 256
PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def read_lines(path):
    return [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def read_questions(folder):
    questions = []
    for name in FILES:
        answers = {
            a["id"]: a["ground_truth"] for a in read_lines(folder / "possible_answer" / name)
        }
        questions += [
            {**question, "file": name, "answer": answers[question["id"]][0]}
            for question in read_lines(folder / name)
        ]
    wanted = min(int(os.environ.get("KVGROVE_TEST_BFCL_QUESTIONS") or 10**9), len(questions))
    return [questions[index * len(questions) // wanted] for index in range(wanted)]


def as_json_schema(node):
    """The files name types as Python does."""
    schema = dict(node)
    if "type" in node:
        schema["type"] = PYTHON_TYPES.get(node["type"], node["type"])
    if "items" in node:
        schema["items"] = as_json_schema(node["items"])
    if "properties" in node:
        schema["properties"] = {k: as_json_schema(v) for k, v in node["properties"].items()}
    return schema


def matches(value, expected):
    """As the leaderboard compares: text ignores case, spaces and some punctuation."""
    if isinstance(expected, dict):
        return isinstance(value, dict) and has_accepted_values(value, expected)
    if isinstance(expected, list):
        is_as_long = isinstance(value, list) and len(value) == len(expected)
        return is_as_long and all(map(matches, value, expected))
    if isinstance(expected, str) and isinstance(value, str):
        value, expected = (re.sub(r"[ ,./\-_*^]", "", text).lower() for text in (value, expected))
    return value == expected


def has_accepted_values(arguments, accepted):
    """`accepted` lists each argument's right values. One that may be left out has "" among them."""
    options = {name: each if isinstance(each, list) else [each] for name, each in accepted.items()}
    return set(arguments) <= set(options) and all(
        any(matches(arguments[name], each) for each in values)
        if name in arguments
        else "" in values
        for name, values in options.items()
    )


def grade(client, model, question):
    functions = {
        each["name"]: {**each, "parameters": as_json_schema(each["parameters"])}
        for each in question["function"]
    }
    (choice,) = client.chat.completions.create(
        model=model,
        messages=question["question"][0],
        tools=[{"type": "function", "function": each} for each in functions.values()],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=REPLY_TOKENS,
    ).choices
    if choice.finish_reason == "length":
        return "unfinished"
    (call,) = choice.message.tool_calls
    name, arguments = call.function.name, json.loads(call.function.arguments)
    if not jsonschema.Draft202012Validator(functions[name]["parameters"]).is_valid(arguments):
        return "invalid"
    if name not in question["answer"]:
        return "wrong function"
    return (
        "right" if has_accepted_values(arguments, question["answer"][name]) else "wrong arguments"
    )


def test_every_finished_call_is_valid_against_its_schema(request, shared_data, tmp_path, capsys):
    questions = read_questions(shared_data / "bfcl")
    model = os.environ.get("KVGROVE_TEST_MODEL") or str(request.getfixturevalue("real_model"))
    with (
        serve(model, tmp_path, "--kv-cache-tokens", 32768) as server,
        OpenAI(base_url=f"{server.url}/v1", api_key=server.new_tenant(), timeout=3600) as client,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        grades = list(threads.map(lambda question: grade(client, model, question), questions))

    graded = list(zip(questions, grades, strict=True))
    with capsys.disabled():
        for name in FILES:
            if counts := Counter(each for question, each in graded if question["file"] == name):
                accuracy = counts["right"] / counts.total()
                print(f"\n{name}: {accuracy:.1%} of {counts.total()} right; {dict(counts)}")
    assert [question["id"] for question, each in graded if each == "invalid"] == []
    assert set(grades) != {"unfinished"}
