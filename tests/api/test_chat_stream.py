"""A chat stream's chunks, as the SDK's helper puts them together."""

import json

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from kvgrove.api.http.exchange import Origin
from kvgrove.api.openai.chat import ChatBody, ChatReply
from kvgrove.gateway.deltas import Delta


def test_choices_may_get_their_first_tokens_in_any_order():
    body = ChatBody(model="tiny", messages=[], stream=True, n=4)
    reply, state = ChatReply(body, Origin("req_1", "", None)), ChatCompletionStreamState()
    for index in (2, 0, 3, 1):
        for event in reply.events([Delta(index, f"text {index}", [], "stop")]).splitlines()[::2]:
            state.handle_chunk(ChatCompletionChunk(**json.loads(event.removeprefix(b"data: "))))
    choices = state.get_final_completion().choices
    assert [(each.index, each.message.role, each.message.content) for each in choices] == [
        (index, "assistant", f"text {index}") for index in range(4)
    ]
