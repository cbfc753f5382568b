"""An assistant's turn with reasoning and calls, and the means to plan and parse it."""

import json
from contextlib import suppress

from kvgrove.gateway.deltas import ChoiceReader
from kvgrove.gateway.preparation.replies import ReplyPlanner
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.conversation import Message, Tool, ToolCall
from kvgrove.protocol import Output
from kvgrove.reply_parser import table

QUESTION = Message("user", "Question")
THOUGHT, ANSWER = "Let me think", "It is dry"
PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "code": {"type": "string", "description": "A string that looks like a number"},
    "days": {"type": "integer", "description": "How long"},
    "exact": {"type": "boolean", "description": "Whether"},
    "filter": {"type": "object", "description": "What"},
}
TOOLS = (Tool("weather", "Looks", {"type": "object", "properties": PROPERTIES}),)
ARGUMENTS = {
    "city": '  Oslo "S"\n\tNorge ',
    "code": "0150",
    "days": 3,
    "exact": True,
    "filter": {"kinds": ["rain", 1.5]},
}
CALLS = (
    ToolCall("a1b2c3d4e", "weather", json.dumps(ARGUMENTS)),
    ToolCall("f5g6h7i8j", "weather", '{"city": "Second", "code": "42"}'),
)


def channels_of(form):
    """The format of reasoning that goes with a format of calls, if that is a message of its own."""
    opener = {
        "Harmony": table.HARMONY_CHANNELS.opener,
        "Muse": table.MUSE_CHANNELS.opener,
        "Inkling": "<|content_thinking|>",
        "Solar Open": "<|think|>",
    }.get(form.name, "<think>")
    return next(tags for tags in table.REASONING_FORMATS if tags.opener == opener)


def with_results(turn):
    results = [Message("tool", "Result", tool_call_id=call.id) for call in turn.tool_calls]
    return [QUESTION, turn, *results]


def plan_for(renderer, conversation):
    token_ids = renderer.render(conversation, b"", False).token_ids
    request = InferenceRequest(model="m", prompts=[conversation])
    return ReplyPlanner(renderer).plan(request, conversation, token_ids)


def parsed(parts, shape, end="stop"):
    """Reasoning, content and calls. Arguments that are no JSON stay text."""
    reader = ChoiceReader(0, shape)
    deltas = [delta for part in parts for delta in reader.read(Output(1, [5], part), None)]
    whole = reader.whole(deltas + reader.read(Output(1), end))
    calls = []
    for call in whole.calls:
        arguments = call.arguments
        with suppress(ValueError):
            arguments = json.loads(arguments)
        calls.append((call.name, arguments))
    return whole.reasoning, whole.text, calls
