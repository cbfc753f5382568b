"""Agent frameworks, told only a base URL and a key, complete a tool loop through each API.

The tiny model's words are scripted. Everything else is real: the server renders the tools and
parses the call, and the framework runs the function and sends its result back.
"""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.api.calls import bearer
from tests.api.responses.asking import call_text
from tests.manual.pages import FRAMEWORKS, blocks
from tests.manual.serving import ANSWER, serve_examples
from tests.scripted import SCRIPTED, say
from tests.serving import serve

pytestmark = pytest.mark.acceptance

PACKAGES = [
    "openai-agents",
    "langchain",
    "langchain-openai",
    "langchain-anthropic",
    "pydantic-ai-slim[openai,anthropic]",
]
APIS = {
    "agents": ["responses", "chat_completions"],
    "langchain": ["responses", "chat_completions", "messages"],
    "pydantic-ai": ["responses", "chat_completions", "messages"],
}
QUESTION = "Is it raining?" + say(call_text("weather", "Lima"), ANSWER)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    command = [folder / "bin/pip", "install", "--quiet", "--no-compile", *PACKAGES]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"NOT CHECKED: the frameworks could not be installed: {done.stderr[-500:]}")
    return folder / "bin/python"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", "16384"]
    with serve(tiny_model, tmp_path_factory.mktemp("server"), *flags, env=SCRIPTED) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("framework", APIS)
def test_a_tool_loop_completes_and_its_second_call_is_cached(python, server, framework):
    loops = [
        (api, streamed, server.new_tenant())
        for api in APIS[framework]
        for streamed in (False, True)
    ]
    # Nothing is inherited, so no variable of the user's can turn tracing on.
    environment = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    command = [python, "-I", Path(__file__).with_name("framework_loops.py"), framework, QUESTION]
    done = subprocess.run(
        command, input=json.dumps(loops), env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    for (api, streamed, _), line in zip(loops, done.stdout.splitlines(), strict=True):
        print(framework, api, "streamed" if streamed else "whole", line)
        result = json.loads(line)
        assert (result["answer"], result["cities"]) == (ANSWER, ["Lima"])
        (first_tokens, first_cached), (_, second_cached) = result["usages"]
        assert first_cached == 0 < first_tokens <= second_cached


def test_the_manuals_examples_run_in_sessions(python, tiny_model, tmp_path):
    examples = [
        block.text for block in blocks("docs/reference/clients.md") if block.mark == FRAMEWORKS
    ]
    with serve_examples(tiny_model, tmp_path) as server:
        key = server.new_tenant()
        environment = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": key,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
        }
        command = [python, "-I", "-c", "\n".join(examples)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.stdout.splitlines() == [ANSWER] * len(APIS), done.stdout + done.stderr
        sessions = httpx.get(f"{server.url}/v1/sessions", headers=bearer(key)).json()["data"]
        assert [session["requests"] for session in sessions] == [2] * len(APIS)
