"""Anthropic's Messages."""

from kvgrove.api.anthropic.body import CountTokensBody, MessagesBody
from kvgrove.api.anthropic.routes import count_message_tokens, create_message
from kvgrove.api.anthropic.shapes import MessageReply, TokenCount
from kvgrove.api.openapi.feature import Feature
from kvgrove.api.openapi.operation import Operation, inference

_HELLO = [{"role": "user", "content": "Hello"}]

FEATURE = Feature(
    for_tenants={
        create_message: inference(
            "Create a message", MessagesBody, MessageReply, max_tokens=32, messages=_HELLO
        ),
        count_message_tokens: Operation(
            "Count a prompt's tokens",
            CountTokensBody,
            {"model": "MODEL", "messages": _HELLO},
            reply=TokenCount,
        ),
    },
)
