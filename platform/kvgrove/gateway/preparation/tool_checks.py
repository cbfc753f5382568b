"""Checks a conversation's tools and its choice among them, whichever dialect they came in."""

import re

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation

# Templates put a name between quotes or markers without escaping it.
_NAME = re.compile(r"[\w.:/-]+")


def check_tools(conversation: Conversation, request: InferenceRequest, limits: Limits) -> None:
    param, choice_param = request.spelt("tools"), request.spelt("tool_choice")
    tools, choice = conversation.tools, conversation.tool_choice
    if len(tools) > limits.tools:
        raise invalid(param, f"has {len(tools)} tools; the limit is {limits.tools}")
    names: set[str] = set()
    for index, tool in enumerate(tools):
        if len(tool.name) > limits.tool_name_chars or not _NAME.fullmatch(tool.name):
            raise invalid(
                f"{param}[{index}]",
                f"has the name {shown(tool.name)}; a name is 1 to {limits.tool_name_chars} "
                "letters, digits and any of _ - . : /",
            )
        if tool.name in names:
            raise invalid(f"{param}[{index}]", f"repeats the name {shown(tool.name)}")
        names.add(tool.name)
    for name in choice.names:
        if name not in names:
            raise invalid(choice_param, f"names the tool {shown(name)}, which is not in `{param}`")
    if choice.mode == "required" and not tools:
        raise invalid(choice_param, f"requires a call, and there are no `{param}`")
    if conversation.continues_last and (choice.mode == "required" or conversation.json_format):
        raise invalid(
            choice_param if choice.mode == "required" else request.spelt("json_format"),
            "shapes a whole reply, so it cannot be used to continue an assistant's message",
        )
