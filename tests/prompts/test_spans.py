import json
import random

import pytest
from transformers import PreTrainedTokenizerFast

from kvgrove.prompts import encoder
from kvgrove.prompts.conversation import Conversation, Message
from kvgrove.prompts.templates.layout import definition
from kvgrove.prompts.tenant_lru import TenantLRU
from tests.prompts.chats import (
    ESCAPING,
    PLAIN,
    STRICT,
    TEMPLATES,
    TOOLS,
    for_transformers,
    from_openai,
    renderer_for,
    span_texts,
    tool_loop,
)
from tests.vocabularies import CHATML, STYLES

WORDS = ["hello", "the", " ", "  ", "\n", "é", "🙂", "<b>", "<日 本>", "user", "|>", '"', "s>"]


def texts_of(renderer, chat):
    return span_texts(renderer, renderer.render(chat, b"", False))


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_tool_and_message_has_the_tokens_of_its_own_text(tmp_path, name):
    texts = texts_of(renderer_for(tmp_path, TEMPLATES[name]), tool_loop(response="user 🙂"))
    assert [json.loads(texts["tool", index]) for index in (0, 1)] == list(map(definition, TOOLS))
    assert [texts["message", index] for index in (0, 1, 3)] == ["Be brief.", "Rain?", "user 🙂"]
    assert texts["message", 2].startswith("weather")
    assert texts["message", 2].rstrip("}").endswith("7")


def test_spans_follow_what_the_template_trims_and_escapes(tmp_path):
    chat = tool_loop(response='\n"a"\n')
    chat.messages[1] = Message("user", "\tRain?\n")
    kept, changed = (texts_of(renderer_for(tmp_path, each), chat) for each in (PLAIN, ESCAPING))
    assert (kept["message", 1], kept["message", 3]) == ("\tRain?\n", '\n"a"\n')
    assert (changed["message", 1], changed["message", 3]) == ("Rain?", '\\n\\"a\\"\\n')


def test_spans_survive_a_template_that_escapes_all_but_ascii(tmp_path):
    renderer = renderer_for(tmp_path, ESCAPING.replace("tojson(", "tojson(ensure_ascii=true, "))
    chat = tool_loop()
    chat.messages[1] = Message("user", "\\ud8040\\ud805 \\ud804999\\ud805")
    texts = texts_of(renderer, chat)
    assert [json.loads(texts["tool", index]) for index in (0, 1)] == list(map(definition, TOOLS))
    assert texts["message", 0] == "Be brief."


def test_equal_messages_and_moved_tools_are_told_apart(tmp_path):
    yes = Message("user", "yes")
    chat = Conversation([Message("user", "no"), Message("assistant", "yes"), yes], TOOLS[:1])
    spans = renderer_for(tmp_path, STRICT).render(chat, b"", False).spans
    assert [(s.kind[0], s.index) for s in spans] == [("m", 0), ("m", 1), ("t", 0), ("m", 2)]
    spans = renderer_for(tmp_path, PLAIN).render(Conversation([yes] * 3), b"", False).spans
    assert [span.index for span in spans] == [0, 1, 2]


def test_a_template_that_reads_the_text_changes_no_token_and_keeps_the_other_spans(tmp_path):
    template = CHATML.replace("m.content +", "('Hush' if m.content == '/quiet' else m.content) +")
    renderer = renderer_for(tmp_path, template)
    chat = Conversation([Message("system", "/quiet"), Message("user", "Rain?")])
    rendered = renderer.render(chat, b"", False)
    assert "Hush" in renderer.decode(rendered.token_ids)
    assert span_texts(renderer, rendered)["message", 1] == "Rain?"


def random_chats(count):
    rng = random.Random(0)
    texts = ["".join(rng.choices(WORDS, k=rng.randint(0, 4))) for _ in range(20)]
    for _ in range(count):
        roles = rng.choices(["system", "user", "assistant", "tool"], k=rng.randint(1, 5))
        messages = [{"role": role, "content": rng.choice(texts)} for role in roles]
        for message in messages:
            if message["role"] == "assistant" and rng.random() < 0.5:
                function = {"name": "clock", "arguments": json.dumps({"a": rng.choice(texts)})}
                message["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
        yield messages, [definition(tool) for tool in rng.sample(TOOLS, rng.randint(0, 2))]


# In the second, one text stands first, last, and beside tokens of several kinds.
BARE = PLAIN.replace("<|im_start|>{{ m.role }}:", "").replace(
    "{%- endfor %}<|im_end|>", "{%- endfor %}{{ '</s>' if m.role != 'user' else '' }}"
)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("template", [PLAIN, BARE], ids=["plain", "bare"])
def test_remembered_segments_give_the_ids_of_the_whole_text(tmp_path, style, template):
    renderer = renderer_for(tmp_path, template, style)
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for messages, tools in random_chats(60):
        rendered = renderer.render(from_openai(messages, tools), b"key", False, "tenant")
        expected = oracle.apply_chat_template(
            for_transformers(messages), tools or None, add_generation_prompt=True
        )
        assert rendered.token_ids == expected["input_ids"]
        edges = [edge for span in rendered.spans for edge in (span.start, span.stop)]
        assert edges == sorted(edges)
        assert all(span.start < span.stop <= len(rendered.token_ids) for span in rendered.spans)


def test_text_is_tokenised_once_for_each_tenant_until_it_is_forgotten(tmp_path, monkeypatch):
    renderer, tokenise, seen = renderer_for(tmp_path, PLAIN), encoder.ChatEncoder._tokenise, []

    def counting(self, before, text, after):
        seen.append(text)
        return tokenise(self, before, text, after)

    def tokenises(tenant_id, first="Be brief."):
        seen.clear()
        chat = tool_loop()
        chat.messages[0] = Message("system", first)
        renderer.render(chat, tenant_id.encode(), False, tenant_id)
        return [word for word in ("The time.", "grey") if any(word in text for text in seen)]

    monkeypatch.setattr(encoder.ChatEncoder, "_tokenise", counting)
    both = ["The time.", "grey"]
    assert [tokenises(each) for each in ("a", "b", "a", "", "")] == [both, both, [], both, both]
    assert tokenises("a", first="Another prefix.") == []
    renderer.forget("a")
    assert (tokenises("a"), tokenises("b")) == (both, [])
    renderer.forget(None)
    assert tokenises("b") == both


def test_the_lru_is_bounded_for_each_tenant_and_in_all():
    def held(tenant_id):
        return [key for key in "abcd" if cache.get(tenant_id, key)]

    cache = TenantLRU(tenant_size=4, total_size=6)
    cache.put("quiet", "a", True, size=2)
    cache.put("busy", "ab", True, size=2)
    cache.get("busy", "a")
    cache.put("busy", "c", True, size=2)
    cache.put("busy", "d", True, size=5)
    assert (held("quiet"), held("busy")) == (["a"], ["a", "c"])
    cache.put("third", "a", True, size=2)
    assert (held("quiet"), held("busy"), held("third")) == ([], ["a", "c"], ["a"])
