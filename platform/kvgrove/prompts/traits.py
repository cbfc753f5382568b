"""What a chat template can take, learnt by running it on samples."""

from typing import Any

from msgspec import Struct

from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.template import ChatTemplate

_Json = dict[str, Any]
_SHORT_ID, _OTHER_ID, _LONG_ID = "Zq7Xk2Pw9", "Yh4Vn8Rt3", "call_Zq7Xk2Pw9_long"
_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "ToolText",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}


class Traits(Struct, frozen=True, kw_only=True):
    first_system: bool = True  # prints a system message that opens the chat
    later_system: bool = True  # prints any other where it stands
    repeated_roles: bool = True  # takes two turns of one role in a row
    tools_may_be_none: bool = True  # otherwise a chat without tools needs an empty list
    tools: bool = False  # prints tools, calls and responses, all three
    object_arguments: bool = True
    text_arguments: bool = True
    parallel_calls: bool = True
    prints_call_ids: bool = False
    long_call_ids: bool = True  # otherwise an id has nine letters and digits


def traits_of(template: ChatTemplate) -> Traits:
    return _probe(template, None) or _probe(template, []) or Traits()


def _probe(template: ChatTemplate, no_tools: list[_Json] | None) -> Traits | None:
    def prints(messages: list[_Json], *texts: str, tools: list[_Json] | None = None) -> bool:
        """Whether the template takes the messages, and prints the texts in this order."""
        try:
            rest = "".join(template.render(messages, tools or no_tools))
        except PromptError:
            return False
        for text in texts:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def prints_calls(ids: list[str], *texts: str, as_text: bool = False) -> bool:
        return prints([ask, *_tool_turns(ids, as_text)], *texts, tools=[_TOOL])

    system, note = _turn("system", "SystemText"), _turn("system", "NoteText")
    ask, answer = _turn("user", "AskText"), _turn("assistant", "AnswerText")
    again = _turn("user", "AgainText")
    if not prints([ask], "AskText"):
        return None
    objects = prints_calls([_SHORT_ID], "Value0", "Result0")
    texts = prints_calls([_SHORT_ID], "Value0", "Result0", as_text=True)
    tools = (objects or texts) and prints([ask], "ToolText", tools=[_TOOL])
    both_calls = ("Value0", "Value1", "Result0", "Result1")
    return Traits(
        first_system=prints([system, ask], "SystemText"),
        later_system=prints([system, ask, answer, note, again], "AnswerText", "NoteText"),
        repeated_roles=prints([ask, again], "AskText", "AgainText"),
        tools_may_be_none=no_tools is None,
        tools=tools,
        object_arguments=objects,
        text_arguments=texts,
        parallel_calls=prints_calls([_SHORT_ID, _OTHER_ID], *both_calls, as_text=not objects),
        prints_call_ids=tools and prints_calls([_SHORT_ID], _SHORT_ID, as_text=not objects),
        long_call_ids=not tools or prints_calls([_LONG_ID], as_text=not objects),
    )


def _turn(role: str, content: str) -> _Json:
    return {"role": role, "content": content}


def _tool_turns(ids: list[str], as_text: bool) -> list[_Json]:
    calls, responses = [], []
    for index, call_id in enumerate(ids):
        arguments = f'{{"key": "Value{index}"}}' if as_text else {"key": f"Value{index}"}
        function = {"name": "sample_tool", "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        response = {"tool_call_id": call_id, "name": "sample_tool"}
        responses.append(_turn("tool", f"Result{index}") | response)
    return [_turn("assistant", "") | {"tool_calls": calls}, *responses]
