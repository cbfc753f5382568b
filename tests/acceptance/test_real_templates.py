"""The chat templates of real models, on recorded agent conversations, against transformers."""

import json
import os
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from kvgrove.prompts.renderer import Renderer
from tests.prompts.chats import for_transformers, from_openai, span_texts

pytestmark = pytest.mark.acceptance

TEMPLATES = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
]
# Otherwise the oracle and the renderer might read the clock on two days.
NO_CLOCK = "{%- set strftime_now = 'DATE'.format %}"
SPECIAL = re.compile(r"<\|\w+\|>|\[/?[A-Z_]{3,}\]")


@pytest.fixture(scope="module")
def chats(shared_data):
    """Turns of recorded conversations, with ids that Mistral's templates take as they are."""
    tools = json.loads((shared_data / "tau-bench/airline_tools.json").read_text())
    runs = json.loads((shared_data / "tau-bench/gpt-4o-airline.json").read_text())
    cases = []
    for run in runs[:5]:
        messages = json.loads(re.sub(r'"call_(\w{9})\w*"', r'"\1"', json.dumps(run["traj"])))
        for message in messages:
            if message["role"] == "assistant":
                message["reasoning_content"] = "Let me see."
        ends = [end for end, message in enumerate(messages) if message["role"] == "assistant"]
        cases += [(messages[:end], tools) for end in ends[::4]]
        cases += [(messages[1 : ends[-1]], tools), (messages[:2], [])]
    return cases


@pytest.fixture(params=TEMPLATES)
def folder(request, real_model, tmp_path):
    """A real vocabulary, with the template and the special tokens that it spells."""
    path = Path(os.environ.get("KVGROVE_TEST_TEMPLATES", "templates"), f"{request.param}.jinja")
    if not path.is_file():
        pytest.skip(f"NOT CHECKED: there is no {path}. Set KVGROVE_TEST_TEMPLATES.")
    template = path.read_text()
    if "Llama" in path.name:
        template = NO_CLOCK + template
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    specials = sorted({"<s>", "</s>", *SPECIAL.findall(template)})
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in specials])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_prompts_equal_those_of_transformers_and_responses_are_located(folder, chats):
    renderer, oracle = Renderer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for messages, tools in chats:
        rendered = renderer.render(from_openai(messages, tools), b"key", False, "tenant")
        expected = oracle.apply_chat_template(
            for_transformers(messages), tools or None, add_generation_prompt=True
        )
        assert rendered.token_ids == expected["input_ids"]
        texts = span_texts(renderer, rendered)
        for index, tool in enumerate(tools):
            assert tool["function"]["name"] in texts["tool", index]
        for index, message in enumerate(messages):
            if message["role"] == "tool" and (content := message["content"]):
                text = texts["message", index]
                own = content if content in text else json.dumps(content)[1:-1]
                assert own in text
                assert len(text) <= len(own) + 4  # a token may reach over each edge
    print(f"{len(chats)} prompts equal")
