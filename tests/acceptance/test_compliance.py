"""llm-comply, an outside suite, against a server on loopback in all three dialects.

It is installed into an environment of its own, unless KVGROVE_TEST_LLM_COMPLY names the program.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.scripted import SCRIPTED, say
from tests.serving import serve
from tests.tiny import CHAT_TEMPLATE

pytestmark = pytest.mark.acceptance

REQUIREMENT = "llm-comply==0.5.0"
IMAGE_CHECKS = {
    "openai-chat": "chat-image-input",
    "open-responses": "image-input",
    "anthropic": "anth-image-input",
}
FORMATS = pytest.mark.parametrize("api_format", IMAGE_CHECKS)
# The suite checks reasoning only for models with such names.
REASONING_NAME = "gpt-5-claude-opus"
# It samples with no seed, so a small model now and then talks on until it is cut off.
TRIES = 3


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if named := os.environ.get("KVGROVE_TEST_LLM_COMPLY"):
        return named
    folder = tmp_path_factory.mktemp("llm-comply")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    done = subprocess.run([folder / "bin/pip", "install", REQUIREMENT], capture_output=True)
    if done.returncode:
        pytest.skip(f"NOT CHECKED: {REQUIREMENT} could not be installed: {done.stderr[-300:]}")
    return folder / "bin/llm-comply"


def check(program, server, api_format, model, *options, **config):
    """Each check's result, by its id."""
    command = [program, "--json", "--format", api_format, "--base-url", f"{server.url}/v1"]
    command += ["--api-key", server.new_tenant(**config), "--model", model, "--timeout", "1800"]
    if api_format == "anthropic":
        # Its schema requires `citations` in a text block, which Anthropic itself leaves out.
        options = (*options, "--ignore", "'type': 'text'")
        command += ["--auth-header", "x-api-key", "--no-bearer"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    print(api_format, report["summary"])
    for each in report["results"]:
        if each["status"] != "passed" or "warnings" in each:
            print("  ", each)
    return {each["id"]: each for each in report["results"]}


def with_status(results, status):
    return {name for name, each in results.items() if each["status"] == status}


@contextmanager
def serving_any_name(model, tmp_path_factory, *flags, env=None):
    folder = tmp_path_factory.mktemp("compliance")
    with serve(model, folder, "--served-model-name", "*", *flags, env=env) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def scripted_server(tiny_model, tmp_path_factory):
    """Its template cues the tiny model to reason and answer, or to call the suite's one tool."""
    call = {"name": "get_weather", "arguments": {"location": "San Francisco"}}
    calling = say(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    answering = say("<think>Easy.</think>Hello.")
    cue = f"{{{{ '{calling}' if 'get_weather' in messages[0].content else '{answering}' }}}}"
    flags = ["--chat-template", cue + CHAT_TEMPLATE]
    with serving_any_name(tiny_model, tmp_path_factory, *flags, env=SCRIPTED) as server:
        yield server


@pytest.fixture(scope="module")
def real_server(real_model, tmp_path_factory):
    with serving_any_name(real_model, tmp_path_factory, "--max-model-len", "1024") as server:
        yield server


@FORMATS
def test_a_scripted_model_passes_all_with_the_placeholder(program, scripted_server, api_format):
    # The suite knows these events only by the name that Open Responses has, and OpenAI has not.
    options = ["--ignore", "unknown SSE event type: response.reasoning_text."]
    results = check(
        program, scripted_server, api_format, REASONING_NAME, *options, on_image="placeholder"
    )
    assert with_status(results, "passed") == set(results)
    assert {name for name, each in results.items() if "warnings" in each} <= {"compact-response"}


@FORMATS
def test_the_real_model_passes_all_but_images(program, real_server, api_format):
    results = check(program, real_server, api_format, "smol")
    assert results.pop(IMAGE_CHECKS[api_format])["errors"][0].startswith("HTTP 400")
    for _ in range(TRIES - 1):
        if failed := with_status(results, "failed"):
            results |= check(program, real_server, api_format, "smol", "--filter", ",".join(failed))
    assert not with_status(results, "failed")
    assert len(with_status(results, "skipped")) == 1
