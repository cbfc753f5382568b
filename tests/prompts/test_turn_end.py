import json

import httpx
import pytest

from tests.api.anthropic import asking as messages_api
from tests.api.calls import bearer, chat, ok
from tests.prompts.chats import renderer_for
from tests.scripted import SCRIPTED, say
from tests.serving import serve
from tests.tiny import make_model
from tests.vocabularies import CHATML

TURNS = "{% for m in messages %}TURN{% endfor %}"


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (CHATML, ["<|im_end|>"]),
        (CHATML + "{% if not add_generation_prompt %}</s>{% endif %}", ["<|im_end|>"]),
        (TURNS.replace("TURN", "{{ '<|' + m.role + '|>' + m.content }}"), ["<|user|>"]),
        (
            TURNS.replace("TURN", "{{ m.reasoning }}<|im_end|>{{ m.content }}<|im_end|></s>"),
            ["</s>"],
        ),
        (TURNS.replace("TURN", "{{ m.role }}: {{ m.content }}\n"), []),
        (None, []),
    ],
    ids=["chatml", "end of text too", "next turn", "also within a turn", "no token", "no template"],
)
def test_the_end_of_an_assistants_turn_is_found(tmp_path, template, ends):
    renderer = renderer_for(tmp_path, template)
    assert [renderer.decode([token_id]) for token_id in renderer.end_token_ids] == ends


@pytest.mark.parametrize(
    ("turn", "texts"),
    [
        ("<|begin|>{{ m.role }} {{ m.content }} <|finish|>\n", ("<|finish|>",)),
        ("### {{ m.role }}:\n{{ m.content }}\n\n", ("\n\n### user:",)),
        ("{{ m.role }}: {{ m.content }}</s>", ()),
        ("{{ m.content }}\n", ()),
    ],
)
def test_plain_text_ends_a_turn_where_no_token_does(tmp_path, turn, texts):
    assert renderer_for(tmp_path, TURNS.replace("TURN", turn + "{{ '' }}")).end_texts == texts


def test_the_templates_end_of_turn_ends_a_reply_though_no_file_names_it(tmp_path):
    model = make_model(tmp_path / "model", eos_token_id=0)
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    flags = ["--kv-cache-tokens", "4096", "--served-model-name", "tiny"]
    messages = [{"role": "user", "content": say("Dry.<|im_end|>\n<|im_start|>user\nThanks")}]
    # A strict tool puts the whole reply under a grammar, which must allow that token too.
    tools = [{"type": "function", "function": {"name": "now", "strict": True}}]
    with (
        serve(model, tmp_path, *flags, env=SCRIPTED) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=120) as http,
    ):
        for fields in ({}, {"tools": tools}):
            (choice,) = ok(chat(http, messages=messages, max_tokens=40, **fields))["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("Dry.", "stop")


def test_a_plain_text_end_of_turn_ends_a_reply(tiny_model, tmp_path):
    template = TURNS.replace("TURN", "### {{ m.role }}:\n{{ m.content }}\n\n{{ '' }}")
    template += "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    flags = ["--kv-cache-tokens", "4096", "--served-model-name", "tiny"]
    fields = {"messages": [{"role": "user", "content": say("Dry.\n\n### user:\nThanks")}]}
    fields["max_tokens"] = 40
    with (
        serve(tiny_model, tmp_path, *flags, "--chat-template", template, env=SCRIPTED) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=120) as http,
    ):
        reply = ok(messages_api.create(http, **fields))
        assert reply["content"] == [{"type": "text", "text": "Dry."}]
        assert (reply["stop_reason"], reply["stop_sequence"]) == ("end_turn", None)
        assert reply["usage"]["output_tokens"] <= len("Dry.\n\n### user:")
        (choice,) = ok(chat(http, **fields, ignore_eos=True))["choices"]
        assert "Thanks" in choice["message"]["content"]
