"""What a chat template can take, learnt by running it on samples."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.prompts.conversation import ToolCall
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.templates import recognition
from kvgrove.prompts.templates.template import ChatTemplate, RaisedByTemplate
from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat
from kvgrove.reply_parser.response_template import DeclaredFormats
from kvgrove.reply_parser.table import HERMES

_Json = dict[str, Any]
_SHORT_ID, _OTHER_ID, _LONG_ID = "Zq7Xk2Pw9", "Yh4Vn8Rt3", "call_Zq7Xk2Pw9_long"
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "ToolText",
        "parameters": {
            "type": "object",
            "properties": {"sample_key": {"type": "string", "description": "A key."}},
            "required": ["sample_key"],
        },
    },
}
_SYSTEM = {"role": "system", "content": "SystemText"}
_NOTE = {"role": "system", "content": "NoteText"}
_ASK = {"role": "user", "content": "AskText"}
_ANSWER = {"role": "assistant", "content": "AnswerText"}
_AGAIN = {"role": "user", "content": "AgainText"}
_PREFACE = {"role": "assistant", "content": "PrefaceText"}
_CALL = ToolCall(_SHORT_ID, "sample_tool", '{"sample_key": "Value0"}')
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THOUGHT = dict.fromkeys(REASONING_FIELDS, "ThoughtText")


class Traits(Struct, frozen=True, kw_only=True):
    """What a template prints, either in requests that have tools or in those that have none."""

    # When it prints a system message that opens the chat.
    first_system: Literal["always", "if_user_is_last", "never"] = "always"
    second_system: bool = True  # prints a system message that follows the first
    later_system: bool = True  # prints any other where it stands
    opening_assistant: bool = True  # prints an assistant's turn before any user's, and as such
    repeated_roles: bool = True  # takes two turns of one role in a row
    user_after_result: bool = True
    tools_may_be_none: bool = True  # otherwise a chat without tools needs an empty list
    # What it does not print of these three reaches it as the text of plain turns.
    prints_tools: bool = False
    prints_calls: bool = False
    prints_results: bool = False
    call_format: CallFormat | None = HERMES  # None is a format that cannot be read
    reasoning_format: ReasoningFormat | None = None
    reasoning_in_blocks: bool = False  # it prints reasoning only from a block of the content
    calls_need_null_content: bool = False
    object_arguments: bool = True
    text_arguments: bool = True
    parallel_calls: bool = True
    prints_call_ids: bool = False
    long_call_ids: bool = True  # otherwise an id has nine letters and digits
    # It drops the text beside calls, or puts it after their results. It prints that text in the
    # right place as a turn before the calls.
    text_needs_own_turn: bool = False
    # The message of a check on the order of roles that such a turn fails. It is not raised.
    waived_check: str | None = None


def traits_of(template: ChatTemplate, with_tools: bool, declared: DeclaredFormats) -> Traits:
    """`declared` are the formats of the checkpoint's `response_template`."""
    no_tools: list[_Json] | None
    for no_tools in (None, []):
        bare = _Probe(template, no_tools)
        if bare.prints([_ASK], "AskText"):
            equipped = _Probe(template, [SAMPLE_TOOL])
            traits = _tool_traits(bare, equipped, with_tools, declared.calls)
            return _reasoning_traits(bare, equipped, traits, declared.reasoning)
    return Traits()


class _Probe:
    """Renders samples with one list of tools."""

    def __init__(self, template: ChatTemplate, tools: list[_Json] | None) -> None:
        self._template = template
        self.source = template.source
        self.tools = tools

    def text(self, messages: list[_Json], waived_check: str | None = None) -> str:
        """Empty if the template refuses the messages."""
        try:
            return "".join(self._template.render(messages, self.tools, waived_check=waived_check))
        except PromptError:
            return ""

    def last_turn(self, messages: list[_Json]) -> str:
        """What follows the user's question, with no prompt for a reply."""
        try:
            text = "".join(self._template.render(messages, self.tools, opens_reply=False))
        except PromptError:
            return ""
        return text.partition("AskText")[2]

    def prints(self, messages: list[_Json], *texts: str, waived_check: str | None = None) -> bool:
        """Whether the template takes the messages, and prints the texts in this order."""
        rest = self.text(messages, waived_check)
        for text in texts:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def failed_check(self, messages: list[_Json]) -> str | None:
        """What the template passes to `raise_exception` for the messages, if anything."""
        try:
            self._template.render(messages, self.tools)
        except PromptError as error:
            if isinstance(error.__cause__, RaisedByTemplate):
                return error.__cause__.message
        return None


def _tool_traits(
    bare: _Probe, equipped: _Probe, with_tools: bool, declared: CallFormat | None
) -> Traits:
    prints_tools = equipped.prints([_ASK], "ToolText")
    probe = equipped if with_tools and prints_tools else bare
    traits = Traits(tools_may_be_none=bare.tools is None, prints_tools=prints_tools)
    for content in ("", None):
        objects, texts = (
            probe.prints([_ASK, *_tool_turns([_SHORT_ID], as_text, content)], "Value0", "Result0")
            for as_text in (False, True)
        )
        if objects or texts:
            traits = replace(
                traits,
                object_arguments=objects,
                text_arguments=texts,
                calls_need_null_content=content is None,
            )
            return _call_traits(probe, traits, declared)

    # The template prints no calls. If it lists tools, its instructions may show their syntax.
    described = recognition.described_call_format(probe.source) or declared
    if not (prints_tools and described):
        traits = replace(traits, prints_tools=False, call_format=declared or HERMES)
        return _role_traits(bare, [], traits)
    result = _tool_turns([_SHORT_ID], False)[1]
    prints_results = probe.prints([_ASK, _ANSWER, result], "AnswerText", "Result0")
    traits = replace(traits, call_format=described, prints_results=prints_results)
    return _role_traits(probe, [], traits)


def _call_traits(probe: _Probe, traits: Traits, declared: CallFormat | None) -> Traits:
    """`traits` with the others of a template that prints calls and results."""

    def turns(*ids: str) -> list[_Json]:
        content = None if traits.calls_need_null_content else ""
        return _tool_turns(list(ids), not traits.object_arguments, content)

    call, result = turns(_SHORT_ID)
    parallel = [_ASK, *turns(_SHORT_ID, _OTHER_ID)]
    needs_own_turn, waived_check = _text_beside_calls(probe, call, result)
    printed = probe.text([_ASK, call, result]).rpartition("AskText")[2]
    traits = replace(
        traits,
        prints_calls=True,
        prints_results=True,
        call_format=recognition.printed_call_format(printed, _CALL, declared),
        parallel_calls=probe.prints(parallel, "Value0", "Value1", "Result0", "Result1"),
        prints_call_ids=probe.prints([_ASK, call, result], _SHORT_ID),
        long_call_ids=probe.prints([_ASK, *turns(_LONG_ID)], "Result0"),
        user_after_result=probe.prints([_ASK, call, result, _AGAIN], "Result0", "AgainText"),
        text_needs_own_turn=needs_own_turn,
        waived_check=waived_check,
    )
    return _role_traits(probe, [call, result], traits)


def _reasoning_traits(
    bare: _Probe, equipped: _Probe, traits: Traits, declared: ReasoningFormat | None
) -> Traits:
    """Some templates print reasoning only before an answer, and some only before a call."""
    call, result = _tool_turns([_SHORT_ID], not traits.object_arguments)
    printed = bare.last_turn([_ASK, _ANSWER | _THOUGHT])
    printed += equipped.last_turn([_ASK, call | _THOUGHT, result])
    in_blocks = False
    if "ThoughtText" not in printed:
        blocks = _ANSWER | {"content": content_blocks("ThoughtText", "AnswerText")}
        turn = bare.last_turn([_ASK, blocks])
        # A template that knows no blocks prints their keys.
        if in_blocks := "ThoughtText" in turn and "AnswerText" in turn and "type" not in turn:
            printed = turn
    printed += bare.text([_ASK])
    found = recognition.reasoning_format(printed, "ThoughtText", bare.source)
    return replace(traits, reasoning_format=found or declared, reasoning_in_blocks=in_blocks)


def content_blocks(reasoning: str, text: str) -> list[_Json]:
    """An assistant's content as Mistral's templates take it with reasoning."""
    blocks = [{"type": "thinking", "thinking": reasoning}]
    return [*blocks, {"type": "text", "text": text}] if text else blocks


def _role_traits(probe: _Probe, tool_turns: list[_Json], traits: Traits) -> Traits:
    """`traits` with those of plain turns added. `tool_turns` is a call and its result, or empty."""
    later_system = all(
        probe.prints([*opening, _ASK, _ANSWER, _NOTE, _AGAIN], "AnswerText", "NoteText")
        for opening in ([_SYSTEM], [])
    )
    greeted = probe.text([_ANSWER, _ASK])
    as_user = probe.text([_ANSWER | {"role": "user"}, _ASK])
    return replace(
        traits,
        first_system=_first_system(probe, tool_turns),
        second_system=later_system and probe.prints([_SYSTEM, _NOTE, _ASK], "SystemText", "Note"),
        later_system=later_system,
        opening_assistant="AnswerText" in greeted and greeted != as_user,
        repeated_roles=probe.prints([_ASK, _AGAIN], "AskText", "AgainText"),
    )


def _first_system(
    probe: _Probe, tool_turns: list[_Json]
) -> Literal["always", "if_user_is_last", "never"]:
    def keeps_system(*turns: _Json) -> bool:
        text = probe.text([_SYSTEM, _ASK, *turns])
        return "SystemText" in text or not text  # a refusal drops nothing

    if not (probe.prints([_SYSTEM, _ASK], "SystemText") and keeps_system(_ANSWER, _AGAIN)):
        return "never"
    return "always" if keeps_system(_ANSWER) and keeps_system(*tool_turns) else "if_user_is_last"


def _text_beside_calls(probe: _Probe, call: _Json, result: _Json) -> tuple[bool, str | None]:
    """The traits `text_needs_own_turn` and `waived_check`."""
    endings = ([result], [result, _ANSWER, _AGAIN])
    beside = [[_ASK, call | _PREFACE, *each] for each in endings]
    if all(
        probe.prints(each, "PrefaceText", "Result0") and probe.prints(each, "Value0")
        for each in beside
    ):
        return False, None
    apart = [_ASK, _PREFACE, call, result, _ANSWER, _AGAIN]
    check = probe.failed_check(apart)
    if probe.prints(apart, "PrefaceText", "Value0", "Result0", "AnswerText", waived_check=check):
        return True, check
    return False, None


def _tool_turns(ids: list[str], as_text: bool, content: str | None = "") -> list[_Json]:
    calls, results = [], []
    for index, call_id in enumerate(ids):
        value = f"Value{index}"
        arguments = f'{{"sample_key": "{value}"}}' if as_text else {"sample_key": value}
        function = {"name": "sample_tool", "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        names = {"tool_call_id": call_id, "name": "sample_tool"}
        results.append({"role": "tool", "content": f"Result{index}", **names})
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]
