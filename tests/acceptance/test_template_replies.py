"""What real templates print for an assistant's turn is parsed back, and their grammars allow it."""

import json
import os
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvgrove.gateway.preparation.replies import ReplyPlan
from kvgrove.gateway.refusal import Refusal
from kvgrove.guidance import compile_grammar
from kvgrove.prompts.conversation import Conversation, Message, ToolChoice
from kvgrove.prompts.prefix import common_length
from kvgrove.prompts.renderer import Renderer
from kvgrove.prompts.replies.formats import probe, reply_shape
from kvgrove.reply_parser.markers import reply_markers
from tests.prompts.chats import render_text
from tests.prompts.replies.test_grammar import TRIE, WRITER
from tests.prompts.replies.turns import (
    ANSWER,
    CALLS,
    QUESTION,
    THOUGHT,
    TOOLS,
    parsed,
    plan_for,
    with_results,
)
from tests.vocabularies import save_tokenizer

pytestmark = pytest.mark.acceptance

TEMPLATES = sorted(Path(os.environ.get("KVGROVE_TEST_TEMPLATES", "templates")).glob("*.jinja"))
SPECIAL = re.compile(r"""<[|\uff5c][^<>\s{]+>|<\w+\|>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>""")
THINKING = {"enable_thinking": True, "thinking": True}
WITHOUT_TOOL_SYNTAX = {
    "google-gemma-2-2b-it",
    "HuggingFaceTB-SmolLM3-3B",
    "microsoft-Phi-3.5-mini-instruct",
}
# Their history is not what the grammar lets the model write.
PRINTED_OTHERWISE = {
    "Apriel-1.6-15b-Thinker-fixed": "ids",
    "unsloth-Apriel-1.5": "ids",
    "mistralai-Mistral-Nemo-Instruct-2407": "ids",
    "ByteDance-Seed-OSS": "Python's notation for objects",
    "openbmb-MiniCPM5-1B": "Python's notation for objects",
    "LFM2.5-8B-A1B": "strings without escapes",
    "LFM2.5-VL": "strings without escapes",
    "CohereForAI-c4ai-command-r-plus-tool_use": "spacing",
    "inclusionai-ling-3.0-flash": "spacing",
    "llm-jp-llm-jp-4.1-8b-thinking": "spacing",
    "thinkingmachines-Inkling-2-Small": "spacing",
    "thinkingmachines-Inkling": "an empty message before the calls",
}
REFUSED = {
    "GigaChat3-10B-A1.8B": "a call is a turn of another role, after the end token",
    "meetkai-functionary-medium-v3.2": "only `>>>`, which is common in code, marks a call",
    "MiniMax-M3": "arguments are nested XML, with a tag for each key",
}


@pytest.fixture(params=TEMPLATES, ids=lambda path: path.stem, scope="module")
def model(request, tmp_path_factory):
    """A template's name, its renderer, and the special tokens that a reply does not show."""
    folder, source = tmp_path_factory.mktemp("model"), request.param.read_text()
    tokenizer = save_tokenizer(folder, chat_template=source)
    specials = set(SPECIAL.findall(source))
    tokenizer.add_special_tokens(sorted(specials))
    tokenizer.save(str(folder / "tokenizer.json"))
    return request.param.stem, Renderer(folder), specials - reply_markers(specials, {})


def read_back(model, conversation, marker):
    """Parse the assistant's turn. It begins where the prompt for it ends, or they part."""
    _, renderer, hidden = model
    asked = Conversation([QUESTION], conversation.tools, template_kwargs=THINKING)
    prompt, text = render_text(renderer, asked), render_text(renderer, conversation)
    start = common_length(prompt, text)
    if start < len(prompt):
        start = re.search(r"(<[^<>]*)?\Z", text[:start]).start()
    turn = text[start:].partition(marker)[0]
    for token in hidden:
        turn = turn.replace(token, "")
    # One template opens reasoning in the prompt, and leaves that opener out of the history.
    formats = probe(renderer)
    is_opened = turn.startswith(THOUGHT) and prompt.rstrip().endswith(formats.tags.opener)
    shape = reply_shape(formats, asked, prompt if is_opened else text[:start])
    whole = parsed([turn], shape)
    assert parsed(turn, shape) == whole
    return turn, shape, whole


def test_reasoning_never_reaches_the_content(model):
    messages = [QUESTION, Message("assistant", ANSWER, reasoning=THOUGHT)]
    conversation = Conversation(messages, template_kwargs=THINKING, continues_last=True)
    turn, _, (reasoning, content, _) = read_back(model, conversation, "\0")
    if THOUGHT in turn:
        assert (reasoning, content.strip()) == (THOUGHT, ANSWER)
    else:
        assert ANSWER in reasoning + content


def test_calls_are_in_the_templates_own_syntax_and_are_read_back_or_refused(model):
    name, renderer, _ = model
    asked = Conversation([QUESTION], TOOLS)
    if name in REFUSED:
        for choice in ("auto", "required"):
            with pytest.raises(Refusal, match="cannot read"):
                plan_for(renderer, Conversation([QUESTION], TOOLS, ToolChoice(choice)))
        return
    is_built_in = '<tool_call>\n{"name": "function_name"' in render_text(renderer, asked)
    assert is_built_in == (name in WITHOUT_TOOL_SYNTAX)

    turns = with_results(Message("assistant", "", CALLS, reasoning=THOUGHT))
    conversation = Conversation(turns, TOOLS, template_kwargs=THINKING)
    turn, shape, (reasoning, content, calls) = read_back(model, conversation, "Result")
    expected = [(call.name, json.loads(call.arguments)) for call in CALLS]
    assert calls == expected[: 2 if "Second" in turn else 1]
    assert reasoning == (THOUGHT if THOUGHT in turn else "")
    assert not re.search(f"{THOUGHT}|Oslo", content)

    # A forced call that is spaced as the template prints it is found cached in the next turn.
    forced = Conversation([QUESTION], TOOLS, ToolChoice("required"))
    plan = ReplyPlan(forced, replace(shape, enforced=True), True, "tools", "json_format")
    matcher = compile_grammar(TRIE, WRITER.write(plan, b"").source)
    last_value = "42" if "Second" in turn else "1.5"
    written = list(turn[: turn.rindex(last_value)].encode())
    is_allowed = matcher.validate_tokens(written) == len(written)
    assert is_allowed == (name not in PRINTED_OTHERWISE)
