"""Twins behind a real server, asked by the openai client."""

import json
import re
from typing import NamedTuple

import pytest
from openai import OpenAI
from tokenizers import Tokenizer

from tests.models.running import random_tokens
from tests.models.twins import WINDOW, make_twin, save_twin, twin_logits
from tests.scripted import SCRIPTED, say
from tests.serving import PATIENCE_SECONDS, serve
from tests.tiny import VOCAB_SIZE

SPECIAL = re.compile(r"""<\|[^<>\s{]+>|<\w+\|>|\[/?[A-Z_]{3,}\]|</?s>|\]~!?b[\[\]]|\[e~\[""")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Tells the weather.", "parameters": PARAMETERS}
TAGGED_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
    "</tool_call>"
)


class Case(NamedTuple):
    """A real template, and what its model writes: a call, and then an answer."""

    template: str
    call: str
    answer: str
    reasoning: str = "Hm."
    flags: tuple[str, ...] = ()


CASES = {
    "gpt-oss": Case(
        "openai-gpt-oss-120b",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>',
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>"
        "Rain.<|return|>",
        flags=("--tensor-parallel-size", "2"),
    ),
    "gemma4-small": Case(
        "google-gemma-4-31B-it",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        "Rain.<turn|>",
        reasoning="",
    ),
    "glm4-moe": Case(
        "GLM-4.6",
        "\n<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n"
        "<arg_value>Oslo</arg_value>\n</tool_call><|observation|>",
        "\n<think>So.</think>\nRain.<|user|>",
    ),
    "minimax-m2": Case(
        "MiniMax-M2",
        'Hm.\n</think>\n\n<minimax:tool_call>\n<invoke name="weather">\n'
        '<parameter name="city">Oslo</parameter>\n</invoke>\n</minimax:tool_call>[e~[',
        "So.\n</think>\n\nRain.[e~[",
    ),
    "qwen3.5-moe": Case(
        "Qwen3.5-4B",
        f"Hm.\n</think>\n\n{TAGGED_CALL}<|im_end|>",
        "So.\n</think>\n\nRain.<|im_end|>",
        flags=("--tensor-parallel-size", "2"),
    ),
    "nemotron-h": Case(
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        f"Hm.\n</think>\n{TAGGED_CALL}\n<|im_end|>",
        "So.\n</think>\nRain.<|im_end|>",
    ),
    "granite4": Case(
        "ibm-granite-granite-4.0",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
        "<|end_of_text|>",
        "Rain.<|end_of_text|>",
        reasoning="",
    ),
    "lfm2": Case(
        "LFM2.5-Instruct",
        '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|><|im_end|>',
        "Rain.<|im_end|>",
        reasoning="",
    ),
    "ministral3-multimodal": Case(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>',
        "Rain.</s>",
    ),
}


def client_of(server):
    url, key = f"{server.url}/v1", server.new_tenant()
    return OpenAI(base_url=url, api_key=key, timeout=PATIENCE_SECONDS, max_retries=0)


def test_a_model_with_experts_and_windows_is_served_cold_and_warm(tmp_path):
    model, prompt = make_twin("gpt-oss"), random_tokens(3 * WINDOW)
    folder = save_twin(model, tmp_path / "model")
    expected = twin_logits(model, prompt)[-1].log_softmax(0).max().item()
    with serve(folder, tmp_path) as server, client_of(server) as client:
        for cached_tokens in (0, len(prompt) - 1):
            reply = client.completions.create(
                model=str(folder), prompt=prompt, max_tokens=1, temperature=0, logprobs=1
            )
            assert reply.usage.prompt_tokens_details.cached_tokens == cached_tokens
            assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=1e-4)]


def save_with_template(name, source, folder):
    """The twin, with the template in a file of its own and its markers as special tokens."""
    sizes = {"vocab_size": VOCAB_SIZE + 32, "max_position_embeddings": 8192}
    if name == "gemma4-small":
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    save_twin(make_twin(name, **sizes), folder)
    (folder / "chat_template.jinja").write_text(source)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    case = CASES[name]
    tokenizer.add_special_tokens(sorted(set(SPECIAL.findall(source + case.call + case.answer))))
    tokenizer.save(str(folder / "tokenizer.json"))
    if name == "glm4-moe":  # its template does not tell that this token ends a turn
        ends = {"eos_token_id": [tokenizer.token_to_id("<|observation|>")]}
        (folder / "generation_config.json").write_text(json.dumps(ends))
    if name == "ministral3-multimodal":
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


@pytest.mark.acceptance
@pytest.mark.parametrize("name", CASES)
def test_a_tool_is_called_and_answered_in_the_familys_own_format(shared_data, tmp_path, name):
    case = CASES[name]
    source = (shared_data / f"chat-templates/{case.template}.jinja").read_text()
    folder = save_with_template(name, source, tmp_path / "model")
    options = {"model": str(folder), "max_tokens": 300}
    options["tools"] = [{"type": "function", "function": TOOL}]
    with serve(folder, tmp_path, *case.flags, env=SCRIPTED) as server, client_of(server) as client:
        messages = [{"role": "user", "content": say(f"{case.call}Past the end.")}]
        first = client.chat.completions.create(messages=messages, **options)
        [choice] = first.choices
        [call] = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert call.function.name == "weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        assert not choice.message.content
        message = choice.message.model_dump(exclude_none=True)
        assert message.get("reasoning_content", "") == case.reasoning

        result = say(f"{case.answer}Past the end.")
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        stream = client.chat.completions.create(messages=messages, stream=True, **options)
        choices = [chunk.choices[0] for chunk in stream if chunk.choices]
        assert "".join(each.delta.content or "" for each in choices) == "Rain."
        assert choices[-1].finish_reason == "stop"
