"""What a chat template can take, learnt by running it on samples."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.templates.template import ChatTemplate, RaisedByTemplate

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
    tools: bool = False  # prints tools, calls and results, all three
    object_arguments: bool = True
    text_arguments: bool = True
    parallel_calls: bool = True
    prints_call_ids: bool = False
    long_call_ids: bool = True  # otherwise an id has nine letters and digits
    # It drops the text beside calls, and prints that text as a turn before them.
    text_needs_own_turn: bool = False
    # The message of a check on the order of roles that such a turn fails. It is not raised.
    waived_check: str | None = None


def traits_of(template: ChatTemplate, with_tools: bool) -> Traits:
    no_tools: list[_Json] | None
    for no_tools in (None, []):
        bare = _Probe(template, no_tools)
        if bare.prints([_ASK], "AskText"):
            return _traits(bare, _Probe(template, [SAMPLE_TOOL]), with_tools)
    return Traits()


class _Probe:
    """Renders samples with one list of tools."""

    def __init__(self, template: ChatTemplate, tools: list[_Json] | None) -> None:
        self._template = template
        self.tools = tools

    def text(self, messages: list[_Json], waived_check: str | None = None) -> str:
        """Empty if the template refuses the messages."""
        try:
            return "".join(self._template.render(messages, self.tools, waived_check=waived_check))
        except PromptError:
            return ""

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


def _traits(bare: _Probe, equipped: _Probe, with_tools: bool) -> Traits:
    probe = equipped if with_tools else bare
    objects = probe.prints([_ASK, *_tool_turns([_SHORT_ID], False)], "Value0", "Result0")
    texts = probe.prints([_ASK, *_tool_turns([_SHORT_ID], True)], "Value0", "Result0")
    if not ((objects or texts) and equipped.prints([_ASK], "ToolText")):
        # Tools, calls and results will reach it as the text of plain turns.
        return _role_traits(bare, [], Traits(tools_may_be_none=bare.tools is None))

    as_text = not objects
    call, result = _tool_turns([_SHORT_ID], as_text)
    parallel = [_ASK, *_tool_turns([_SHORT_ID, _OTHER_ID], as_text)]
    needs_own_turn, waived_check = _text_beside_calls(probe, call, result)
    traits = Traits(
        tools_may_be_none=bare.tools is None,
        tools=True,
        object_arguments=objects,
        text_arguments=texts,
        parallel_calls=probe.prints(parallel, "Value0", "Value1", "Result0", "Result1"),
        prints_call_ids=probe.prints([_ASK, call, result], _SHORT_ID),
        long_call_ids=probe.prints([_ASK, *_tool_turns([_LONG_ID], as_text)], "Result0"),
        user_after_result=probe.prints([_ASK, call, result, _AGAIN], "Result0", "AgainText"),
        text_needs_own_turn=needs_own_turn,
        waived_check=waived_check,
    )
    return _role_traits(probe, [call, result], traits)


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
    if all(probe.prints([_ASK, call | _PREFACE, *each], "PrefaceText") for each in endings):
        return False, None
    apart = [_ASK, _PREFACE, call, result, _ANSWER, _AGAIN]
    check = probe.failed_check(apart)
    if probe.prints(apart, "PrefaceText", "Value0", "Result0", "AnswerText", waived_check=check):
        return True, check
    return False, None


def _tool_turns(ids: list[str], as_text: bool) -> list[_Json]:
    calls, results = [], []
    for index, call_id in enumerate(ids):
        value = f"Value{index}"
        arguments = f'{{"sample_key": "{value}"}}' if as_text else {"sample_key": value}
        function = {"name": "sample_tool", "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        names = {"tool_call_id": call_id, "name": "sample_tool"}
        results.append({"role": "tool", "content": f"Result{index}", **names})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
