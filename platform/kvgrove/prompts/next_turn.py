"""Guesses the conversation that a client will send after a reply."""

from msgspec.structs import replace

from kvgrove.prompts.conversation import Conversation, Message, Rendered
from kvgrove.prompts.forks import has_reasoning

_NEW_TEXT = "Next"


def next_turn(conversation: Conversation, reply: Message) -> Conversation:
    """The reply as history, and then a result for each of its calls, or else a user's message.

    A client that has sent no reasoning back so far is taken to leave it out again.
    """
    replies = [each for each in conversation.messages if each.role == "assistant"]
    if not any(map(has_reasoning, replies)):
        reply = replace(reply, reasoning="")
    results = [Message("tool", _NEW_TEXT, tool_call_id=call.id) for call in reply.tool_calls]
    new_messages = results or [Message("user", _NEW_TEXT)]
    return replace(conversation, messages=[*conversation.messages, reply, *new_messages])


def history_tokens(conversation: Conversation, rendered: Rendered) -> list[int]:
    """The tokens of a rendered `next_turn` of the conversation that come before its new text."""
    new_index = len(conversation.messages) + 1
    starts = (s.start for s in rendered.spans if s.kind == "message" and s.index >= new_index)
    # The token before the new text may merge with the text's first characters.
    return rendered.token_ids[: max(next(starts, 0) - 1, 0)]


def goes_on_from(later: Conversation, earlier: Conversation) -> bool:
    """Whether a conversation has an earlier one's first and last messages in their places."""
    places = (0, len(earlier.messages) - 1)
    return 0 < len(earlier.messages) <= len(later.messages) and all(
        later.messages[place].content == earlier.messages[place].content for place in places
    )
