"""All of tau-bench's recorded conversations, turn by turn: nothing is computed twice."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest
from transformers import PreTrainedTokenizerFast

from kvgrove.prompts.prefix import common_length
from tests.api.calls import bearer, chat, ok
from tests.prompts.chats import for_transformers
from tests.serving import serve
from tests.tiny import make_model

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

TEMPLATE = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}
{%- if loop.first %}{% for t in tools or [] %}{{ '\n' + t | tojson }}{% endfor %}{% endif %}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


@pytest.fixture(scope="module")
def model(real_model, tmp_path_factory):
    """As small as a model can be, with a real tokenizer."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("model")
    make_model(folder, vocab_size=49152, max_position_embeddings=32768, **sizes, **heads)
    shutil.copyfile(real_model / "tokenizer.json", folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ["--dtype", "float32", "--kv-cache-tokens", 2**20, "--served-model-name", "tiny"]
    with serve(model, tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def tools(shared_data):
    return json.loads((shared_data / "tau-bench/airline_tools.json").read_text())


@pytest.fixture(scope="module")
def conversations(shared_data):
    """For each, the messages that the agent sent at each of its turns."""
    runs = json.loads((shared_data / "tau-bench/gpt-4o-airline.json").read_text())
    return [
        [run["traj"][:end] for end, each in enumerate(run["traj"]) if each["role"] == "assistant"]
        for run in runs
    ]


@pytest.fixture(scope="module")
def minimum_tokens(model, tools, conversations):
    """The distinct prefixes of the last turns, which hold the others, by transformers' count."""
    oracle = PreTrainedTokenizerFast.from_pretrained(model)
    last_turns = [for_transformers(turns[-1]) for turns in conversations]
    prompts = oracle.apply_chat_template(last_turns, tools, add_generation_prompt=True)["input_ids"]
    return sum(len(b) - common_length(a, b) for a, b in pairwise([[], *sorted(prompts)]))


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return value


@pytest.mark.parametrize("shuffles", [False, True], ids=["as recorded", "shuffled tools"])
def test_computed_tokens_are_within_a_percent_of_the_minimum(
    server, tools, conversations, minimum_tokens, shuffles
):
    def replay(index):
        rng, usages = random.Random(index), []
        for messages in conversations[index]:
            sent = [shuffled(t, rng) for t in rng.sample(tools, len(tools))] if shuffles else tools
            usages.append(ok(chat(http, messages=messages, tools=sent, max_tokens=1))["usage"])
        return usages

    headers = bearer(server.new_tenant(canonical_tools=shuffles))
    with httpx.Client(base_url=server.url, headers=headers, timeout=600) as http:
        with ThreadPoolExecutor(4) as pool:
            usages = [u for each in pool.map(replay, range(len(conversations))) for u in each]
        report = ok(http.get("/v1/cache"))
        ok(http.delete("/v1/cache"))
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    computed = prompt_tokens - sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages)
    blamed = {miss["cause"]: (miss["requests"], miss["lost_tokens"]) for miss in report["misses"]}
    print(f"{len(usages)} requests, {prompt_tokens} prompt tokens, {computed} computed")
    print(f"minimum {minimum_tokens}; blamed {blamed}; {report['repeats']}")
    assert len(conversations) == 200
    assert computed == pytest.approx(minimum_tokens, rel=0.01)
    assert sum(tokens for _, tokens in blamed.values()) < 0.01 * computed
