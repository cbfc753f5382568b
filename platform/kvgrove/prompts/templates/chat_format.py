"""One chat template with all that was learnt of it at start: a conversation in, its text out."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvgrove.prompts.canonical import canonical_messages, canonical_tools
from kvgrove.prompts.conversation import Conversation, Message
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.spans import Locator, flag_places
from kvgrove.prompts.templates.escaping import Escaper
from kvgrove.prompts.templates.layout import definition, lay_out
from kvgrove.prompts.templates.markers import find_markers
from kvgrove.prompts.templates.template import ChatTemplate
from kvgrove.prompts.templates.tool_repairs import respellings
from kvgrove.prompts.templates.tool_results import in_call_order
from kvgrove.prompts.templates.traits import traits_of
from kvgrove.reply_parser.response_template import DeclaredFormats

_Json = dict[str, Any]
_CUT = "\ud806"  # a lone surrogate, which no request holds


class PromptText(NamedTuple):
    parts: list[str]  # text and special tokens in turn
    locator: Locator
    places: list[tuple[int, int]]  # of the locator's flags
    canonical: bool  # `canonical_tools` rewrote something


class _Input(NamedTuple):
    """A conversation in the prompt's order, with the client's text escaped."""

    messages: list[Message]
    message_indexes: list[int | None]  # in the request
    tools: list[_Json]
    tool_indexes: list[int]
    variables: dict[str, Any]
    canonical: bool


class ChatFormat:
    """Serves either the requests that have tools or those that have none. Safe among threads."""

    def __init__(
        self,
        template: ChatTemplate,
        with_tools: bool,
        added_tokens: Collection[str],
        token_break: str,
        declared: DeclaredFormats,
    ) -> None:
        """`added_tokens` are the tokenizer's that look like tags and are not special."""
        self.template = template
        self._traits = traits_of(template, with_tools, declared)
        self.call_format = self._traits.call_format
        self.reasoning_format = self._traits.reasoning_format
        markers = find_markers(self._render_sample, template.source, added_tokens)
        self._chat_escaper = Escaper(markers, False, token_break, template.deleted_words)
        self._tool_escaper = Escaper(markers, True, token_break, template.deleted_words)

    def render(
        self, conversation: Conversation, canonical: bool, check: Callable[[list[str]], None]
    ) -> PromptText:
        """Raises PromptError if the template refuses the conversation or leaves out a part of it.

        `check` sees the prompt's parts before more work is spent on them, and may raise.
        """
        given = self._input(conversation, canonical)
        try:
            return self._render(conversation, given, check)
        except PromptError:
            if not given.tools or self._prints_tools(given.tools):
                raise
            tools = next(filter(self._prints_tools, respellings(given.tools)), None)
            if tools is None:
                raise
        return self._render(conversation, given._replace(tools=tools), check)

    def _input(self, conversation: Conversation, canonical: bool) -> _Input:
        placed = in_call_order(conversation.messages)
        messages = [each.message for each in placed]
        tools = dict(enumerate(map(definition, conversation.tools)))
        rewritten = False
        if canonical:
            given_messages, given_tools = messages, list(tools.values())
            messages = canonical_messages(messages, self._traits.prints_call_ids)
            tools = canonical_tools(given_tools, [tool.name for tool in conversation.tools])
            rewritten = messages != given_messages or repr(given_tools) != repr([*tools.values()])
        uses_tools = tools or any(each.tool_calls or each.role == "tool" for each in messages)
        escaper = self._tool_escaper if uses_tools else self._chat_escaper
        return _Input(
            messages=[escaper.message(message) for message in messages],
            message_indexes=[each.request_index for each in placed],
            tools=escaper.definitions(list(tools.values())),
            tool_indexes=list(tools),
            variables=escaper.variables(conversation.template_kwargs),
            canonical=rewritten,
        )

    def _render(
        self, conversation: Conversation, given: _Input, check: Callable[[list[str]], None]
    ) -> PromptText:
        continues = conversation.continues_last
        parts = self._parts(given.messages, given.tools, given.variables, continues)
        check(parts)
        locator = Locator(
            zip(given.message_indexes, given.messages, strict=True),
            zip(given.tool_indexes, given.tools, strict=True),
        )
        try:
            flagged = self._parts(locator.messages, locator.tools, given.variables, continues)
        except PromptError:
            _check_tools_are_printed(given.tools, parts, len(given.tools))
            return PromptText(parts, locator, [], given.canonical)
        places = flag_places(parts, flagged)
        left_out = locator.left_out(places, flagged)
        _check_tools_are_printed(given.tools, parts, sum(kind == "tool" for kind, _ in left_out))
        for kind, index in left_out:
            if kind == "message":
                self._check_is_cut_on_purpose(conversation.messages[index], index)
        return PromptText(parts, locator, places, given.canonical)

    def _parts(
        self,
        messages: list[Message],
        tools: list[_Json],
        variables: Mapping[str, Any] | None = None,
        continues_last: bool = False,
    ) -> list[str]:
        """Text and special tokens in turn."""
        if continues_last and messages:
            # The space after the cut shows whether the template trims the text.
            messages = [
                *messages[:-1],
                replace(messages[-1], content=f"{messages[-1].content}{_CUT} "),
            ]
        turns, given_tools = lay_out(messages, tools, self._traits, self.template.mark)
        waived_check = self._traits.waived_check
        if not (continues_last and turns):
            return self.template.render(turns, given_tools, variables, True, waived_check)
        parts = self.template.render(turns, given_tools, variables, False, waived_check)
        for index, part in enumerate(parts):
            kept, cut, rest = part.partition(_CUT)
            if cut:
                return [*parts[:index], kept if rest.startswith(" ") else kept.rstrip()]
        raise PromptError(
            "The model's chat template leaves out the last message's text, so the reply cannot go "
            "on from it. End the messages with a user's turn."
        )

    def _render_sample(self, messages: list[Message], tools: list[_Json]) -> list[str]:
        with suppress(PromptError):
            return self._parts(messages, tools)
        return []

    def _prints_tools(self, tools: list[_Json]) -> bool:
        """It depends on the tools alone, so every turn of a conversation spells them alike."""
        return _are_printed(tools, self._render_sample([Message("user", "Hello")], tools))

    def _check_is_cut_on_purpose(self, message: Message, index: int) -> None:
        """A template may print only what stands between two tags of an assistant's text."""
        sought = self.template.sought_tags
        if message.role != "assistant" or not any(tag in message.content for tag in sought):
            name = message.source or f"messages[{index}]"
            raise PromptError(
                f"The model's chat template leaves out `{name}`, which has the role "
                f"`{message.role}`, or a part of it, so the model would not read it. Move its "
                "content to another message, or ask the operator for another --chat-template."
            )


def _check_tools_are_printed(tools: list[_Json], parts: list[str], unflagged_tools: int) -> None:
    """A template that takes tools may still leave them out, as Mistral's do without a user.

    If no tool's flag was printed, the template may have printed the tools without the flags.
    """
    if unflagged_tools and (unflagged_tools < len(tools) or not _are_printed(tools, parts)):
        raise PromptError(
            "The model's chat template leaves the tools out of this prompt. Send a user's "
            "message with them, and no `chat_template_kwargs` that stand in for them."
        )


def _are_printed(tools: list[_Json], parts: list[str]) -> bool:
    """Whether the prompt has every tool's name, in order, and the first one's description."""
    prompt = _spelt_anyhow("".join(parts))
    functions = [tool["function"] for tool in tools]
    place = 0
    for function in functions:
        name = _spelt_anyhow(function["name"])
        place = prompt.find(name, place)
        if place < 0:
            return False
        place += len(name)
    return bool(parts) and _spelt_anyhow(functions[0].get("description") or "") in prompt


def _spelt_anyhow(text: str) -> str:
    """Without what a template may trim or escape."""
    return re.sub(r"\\(?:[nrt]|u[0-9a-f]{4})|[^A-Za-z0-9]", "", text)
