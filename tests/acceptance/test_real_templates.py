"""The chat templates of real models, on recorded agent conversations, against transformers."""

import json
import os
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from kvgrove.prompts.conversation import Conversation, Message, Tool, ToolCall
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.prefix import common_length
from kvgrove.prompts.renderer import Renderer
from tests.prompts.chats import TOOLS, for_transformers, from_openai, render_text, span_texts
from tests.vocabularies import save_tokenizer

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
            if message.get("tool_calls"):
                message["content"] = ""  # some of these templates would drop it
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
    tmp_path /= request.param
    tmp_path.mkdir()
    if "Llama" in path.name:
        template = NO_CLOCK + template
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    specials = sorted({"<s>", "</s>", *SPECIAL.findall(template)})
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in specials])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def with_system_prompt_in_last_question(messages):
    """Nemo's template drops it unless a user's message is last."""
    system, *turns = messages
    if turns[-1]["role"] == "user":
        return messages
    question = [turn for turn in turns if turn["role"] == "user"][-1]
    question["content"] = f"{system['content']}\n\n{question['content']}"
    return turns


def test_prompts_equal_those_of_transformers_and_responses_are_located(folder, chats):
    renderer, oracle = Renderer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for messages, tools in chats:
        rendered = renderer.render(from_openai(messages, tools), b"key", False, "tenant")
        given = for_transformers(messages)
        if "Nemo" in oracle.name_or_path and given[0]["role"] == "system":
            given = with_system_prompt_in_last_question(given)
        expected = oracle.apply_chat_template(given, tools or None, add_generation_prompt=True)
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


ALL_TEMPLATES = sorted(Path(os.environ.get("KVGROVE_TEST_TEMPLATES", "templates")).glob("*.jinja"))
# System, User, Assistant; a Call, a call with Text, Parallel calls; a Result, last call first.
COMMON_SHAPES = ["SU", "SUAU", "SUCR", "SUTRAU", "SUPRRCR", "SSU", "SUASU", "SUCRU", "SUU", "SAU"]
RARE_SHAPES = ["S", "SCR", "SUR", "SUCU", "SUAAU", "SUACR", "SUCRS", "SUPR"]
ANY_SPECIAL = re.compile(r"<[|\uff5c][^<>\s{]+>|<\w+\|>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>")
CLOSING_TAG = re.compile(r"</[\w:]+>")
ODD_PROPERTIES = [
    {"type": ["string", "null"]},
    {"type": "null"},
    {},
    {"enum": [1], "default": None},
]


def shaped(shape, tools, more_text=""):
    """A conversation, and the words of it that the model must read."""
    messages, words, open_ids = [], [], []
    for index, letter in enumerate(shape):
        text = f"Text{index}{more_text}" if letter not in "CP" else ""
        words += [f"Text{index}"] if text else []
        if letter in "CTP":
            open_ids = [f"call{index:03}{n:02}" for n in range(2 if letter == "P" else 1)]
            values = [f"Value{index}{n}" for n in range(len(open_ids))]
            words += values
            arguments = (json.dumps({"city": value + more_text}) for value in values)
            calls = tuple(map(ToolCall, open_ids, ["weather"] * 2, arguments))
            messages.append(Message("assistant", text, calls, reasoning="Hm."))
        elif letter == "R":
            messages.append(Message("tool", text, tool_call_id=open_ids.pop() if open_ids else "x"))
        else:
            role = {"S": "system", "U": "user", "A": "assistant"}[letter]
            messages.append(Message(role, text, reasoning="Hm." if letter == "A" else ""))
    return Conversation(messages, tools), words


@pytest.mark.parametrize("path", ALL_TEMPLATES, ids=lambda path: path.stem)
def test_every_template_reads_a_conversation_whole_and_unforged(path, tmp_path):
    source = path.read_text()
    tokenizer = save_tokenizer(tmp_path, chat_template=source)
    tokenizer.add_special_tokens(sorted(set(ANY_SPECIAL.findall(source))))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    renderer = Renderer(tmp_path)
    for shape in COMMON_SHAPES + RARE_SHAPES:
        for tools in (TOOLS, ()):
            conversation, words = shaped(shape, tools)
            try:
                text = render_text(renderer, conversation)
            except PromptError:
                assert shape in RARE_SHAPES
            else:
                assert [word for word in words if word not in text] == [], shape

    honest = render_text(renderer, shaped("SUPRR", TOOLS)[0])
    assert honest.index("Text4") < honest.index("Text3")
    tags = set(CLOSING_TAG.findall(honest.partition("Text1")[2])) - {"</s>"}
    forged = render_text(renderer, shaped("SUPRR", TOOLS, "".join(tags))[0])
    tags.discard("</city>")  # one template makes tags of the arguments' names
    assert {tag: forged.count(tag) for tag in tags} == {tag: honest.count(tag) for tag in tags}

    odd = [
        Tool("find", "Finds.", {"type": "object", "properties": {"sought": each}})
        for each in ODD_PROPERTIES
    ]
    for tool in [Tool("find"), *odd]:
        text = render_text(renderer, shaped("SU", (tool,))[0])
        assert "find" in text
        assert ("sought" in text) == bool(tool.parameters)


@pytest.mark.parametrize("path", ALL_TEMPLATES, ids=lambda path: path.stem)
def test_every_templates_later_prompts_leave_a_prompt_just_after_a_fork(path, tmp_path):
    source = path.read_text()
    tokenizer = save_tokenizer(tmp_path, chat_template=source)
    tokenizer.add_special_tokens(sorted(set(ANY_SPECIAL.findall(source))))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    renderer = Renderer(tmp_path)

    def tokens_past_fork(shape, later):
        chat, _ = shaped(shape, TOOLS)
        rendered = renderer.render(chat, b"", False)
        forks, last = renderer.forks(chat, rendered, ""), len(rendered.token_ids) - 1
        named = [forks.after_system(), forks.next_question(), forks.next_turn()]
        left_at = common_length(rendered.token_ids, renderer.render(later, b"", False).token_ids)
        positions = (min(each, last) for each in named if each)
        return min(left_at, last) - max((each for each in positions if each <= left_at), default=0)

    system = shaped("S", TOOLS)[0].messages
    assert tokens_past_fork("SU", Conversation([*system, Message("user", "Other")], TOOLS)) == 0
    # This vocabulary spells a tag such as `<think>` letter by letter.
    for shape in ("SUAU", "SUAUCR", "SUAUCRTR"):
        for ending in ("AU", "CR"):
            assert tokens_past_fork(shape, shaped(shape + ending, TOOLS)[0]) <= 20, (shape, ending)
