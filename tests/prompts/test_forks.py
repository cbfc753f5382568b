"""A prompt's forks are where the prompts that follow it really leave it."""

import pytest
from msgspec.structs import replace

from kvgrove.prompts.conversation import Conversation, Message, ToolCall
from kvgrove.prompts.prefix import common_length
from tests.prompts.chats import PLAIN, STRICT, TAGGED, THINKING, TOOLS, renderer_for
from tests.vocabularies import CHATML

SYSTEM, ASK = Message("system", "Be brief."), Message("user", "Rain?")
ANSWER, AGAIN = Message("assistant", "No.", reasoning="Dry."), Message("user", "Snow?")
OPENING = [SYSTEM, ASK, ANSWER, AGAIN]


def tool_turns(number, reasoning="Look.", result="grey"):
    call = ToolCall(f"call0000{number}", "weather", '{"city": "Oslo"}')
    turn = Message("assistant", "", (call,), reasoning=reasoning)
    return [turn, Message("tool", result, tool_call_id=call.id)]


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    templates = {"plain": PLAIN, "chatml": CHATML, "moving": STRICT}
    templates |= {"tagged": TAGGED, "thinking": THINKING}
    return {name: renderer_for(tmp_path_factory.mktemp(name), t) for name, t in templates.items()}


class Prompt:
    def __init__(self, renderer, messages, tools=TOOLS, **variables):
        self.renderer = renderer
        self.chat = Conversation(messages, tools, template_kwargs=variables)
        self.rendered = renderer.render(self.chat, b"", False)
        self.forks = renderer.forks(self.chat, self.rendered, "tenant")
        self.tokens = len(self.rendered.token_ids)

    def left_by(self, messages):
        other = self.renderer.render(replace(self.chat, messages=messages), b"", False)
        return min(common_length(self.rendered.token_ids, other.token_ids), self.tokens - 1)


@pytest.mark.parametrize("name", ["plain", "chatml", "moving", "tagged", "thinking"])
@pytest.mark.parametrize("tools", [TOOLS, ()])
def test_prompts_that_share_a_system_prompt_part_at_its_fork(renderers, name, tools):
    prompt = Prompt(renderers[name], [SYSTEM, ASK], tools)
    assert prompt.forks.after_system() == prompt.left_by([SYSTEM, AGAIN])


def test_tools_have_a_fork_only_where_they_come_first(renderers):
    prompt = Prompt(renderers["thinking"], [SYSTEM, ASK])
    assert prompt.forks.after_tools() == prompt.left_by([Message("system", "Other."), ASK])
    assert Prompt(renderers["chatml"], [SYSTEM, ASK]).forks.after_tools() is None


def test_a_bare_question_has_no_shared_head(renderers):
    forks = Prompt(renderers["thinking"], [ASK], ()).forks
    assert (forks.after_tools(), forks.after_system(), forks.next_question()) == (None, None, None)


@pytest.mark.parametrize("name", ["plain", "chatml", "tagged", "thinking"])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_the_next_turn_leaves_a_prompt_at_its_fork(renderers, name, variables):
    prompt = Prompt(renderers[name], OPENING, (), **variables)
    assert prompt.forks.next_turn() == prompt.left_by([*OPENING, ANSWER, ASK])


@pytest.mark.parametrize("name", ["plain", "tagged", "thinking"])
@pytest.mark.parametrize("result", ["grey", ""])
def test_the_next_call_leaves_a_tool_loop_at_its_fork(renderers, name, result):
    loop = [*OPENING, *tool_turns(1, result=result)]
    prompt = Prompt(renderers[name], loop)
    assert prompt.forks.next_turn() == prompt.left_by([*loop, *tool_turns(2)])


@pytest.mark.parametrize(
    ("name", "reasonings", "turns_before"),
    [("thinking", ("", ""), 0), ("tagged", ("Look.", "Again."), 0), ("tagged", ("", "Again."), 2)],
)
def test_a_new_question_resumes_where_an_earlier_turn_named_a_fork(
    renderers, name, reasonings, turns_before
):
    turns = [*tool_turns(1, reasonings[0]), *tool_turns(2, reasonings[1])]
    prompt = Prompt(renderers[name], [*OPENING, *turns])
    earlier = Prompt(renderers[name], [*OPENING, *turns[:turns_before]])
    fork = prompt.forks.next_question()
    assert fork == earlier.forks.next_turn()
    assert 0 <= prompt.left_by([*OPENING, *turns, ANSWER, ASK]) - fork <= 1


@pytest.mark.parametrize(("name", "reasoning"), [("plain", "Look."), ("tagged", "")])
def test_a_loop_that_stays_as_it_is_has_no_such_fork(renderers, name, reasoning):
    prompt = Prompt(renderers[name], [*OPENING, *tool_turns(1, reasoning)])
    assert prompt.forks.next_question() is None


def test_tools_that_move_to_the_last_question_fork_before_it(renderers):
    prompt = Prompt(renderers["moving"], OPENING)
    later = [*OPENING, ANSWER, Message("user", "Hail?")]
    assert prompt.forks.next_question() == prompt.left_by(later)


def test_a_second_prompt_is_rendered_no_further(renderers, monkeypatch):
    renderer = renderers["thinking"]
    prompt = Prompt(renderer, OPENING)
    monkeypatch.setattr(renderer, "render", None)
    forks = renderer.forks(prompt.chat, prompt.rendered, "another")
    assert forks.next_turn() == prompt.forks.next_turn()
