"""Turns messages or raw text into the token ids that the model was trained on."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from kvgrove.prompts.canonical import canonical_messages, canonical_tools
from kvgrove.prompts.conversation import Conversation, Message, Rendered, Span
from kvgrove.prompts.encoder import ChatEncoder, Encoded, encode
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.layout import completed, definition, lay_out
from kvgrove.prompts.spans import Locator
from kvgrove.prompts.template import ChatTemplate, find_template, find_tool_template
from kvgrove.prompts.traits import Traits, traits_of
from kvgrove.tokenizer import load_tokenizer, named_tokens, pipeline_steps, read_tokenizer_config

_TAG = re.compile(r"<.+>|\[.+\]")
_CUT = "\ud806"  # a lone surrogate, which no request holds


class _Format(Struct, frozen=True):
    template: ChatTemplate
    traits: Traits


class Renderer:
    """One model's tokenizer and chat template. Safe to call from several threads."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is a file's path or a template's text. Raises StartError."""
        self._tokenizer = load_tokenizer(folder)
        added = self._tokenizer.get_added_tokens_decoder().values()
        specials = {token.content for token in added if token.special}
        config = read_tokenizer_config(folder)
        self._plain_format = self._tool_format = None
        if (source := find_template(folder, config, chat_template)) is not None:
            # Some tokenizers do not flag their turn markers as special. The template's use tells.
            framing = "".join(ChatTemplate(source, named_tokens(config), specials).framing_text())
            tags = (token.content for token in added if _TAG.fullmatch(token.content))
            specials.update(tag for tag in tags if tag in framing)
            template = ChatTemplate(source, named_tokens(config), specials)
            self._plain_format = self._tool_format = _Format(template, traits_of(template))
            if chat_template is None and (source := find_tool_template(folder, config)):
                template = ChatTemplate(source, named_tokens(config), specials)
                self._tool_format = _Format(template, traits_of(template))
        self._encoder = ChatEncoder(self._tokenizer, specials)
        self.max_token_bytes = self._longest_token_bytes()

    def render(
        self,
        conversation: Conversation,
        caller_key: bytes,
        canonical: bool,
        tenant_id: str = "",
        check_length: Callable[[str], None] = lambda _: None,
    ) -> Rendered:
        """The prompt for the assistant's next turn. Only the template can emit special tokens.

        Tokenised text is remembered for `tenant_id`, if given, by fingerprints under `caller_key`.
        `check_length` sees the prompt's text before it is tokenised, and may raise.
        """
        _check_unicode(conversation)
        form = self._format(bool(conversation.tools))
        messages = completed(conversation.messages)
        tools = dict(enumerate(map(definition, conversation.tools)))
        rewritten = False
        if canonical:
            given_messages, given_tools = messages, list(tools.values())
            messages = canonical_messages(messages, form.traits.prints_call_ids)
            tools = canonical_tools(given_tools, [tool.name for tool in conversation.tools])
            rewritten = messages != given_messages or repr(given_tools) != repr([*tools.values()])
        parts = _parts(form, conversation, messages, list(tools.values()))
        check_length("".join(parts))
        encoded = self._encoder.encode(parts, tenant_id, caller_key)
        locator = Locator(messages, tools)
        try:
            flagged = _parts(form, conversation, locator.messages, locator.tools)
        except PromptError:
            flagged = []
        spans = locator.spans(parts, flagged, encoded)
        _check_tools_are_printed(conversation, spans, parts)
        return Rendered(_joined(encoded), spans, rewritten)

    def forget(self, tenant_id: str | None) -> None:
        """Drop the tokenised text of one tenant, or of all."""
        self._encoder.memo.forget(tenant_id)

    def render_text(self, conversation: Conversation) -> str:
        """The prompt as text, with its special tokens spelt out."""
        _check_unicode(conversation)
        form = self._format(bool(conversation.tools))
        tools = [definition(tool) for tool in conversation.tools]
        return "".join(_parts(form, conversation, completed(conversation.messages), tools))

    def text(self, prompt: str) -> list[int]:
        """A raw prompt: special tokens are parsed, and BOS is added if the tokenizer adds one."""
        _require_unicode(prompt, "The prompt")
        return encode(self._tokenizer, prompt, add_special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a prompt, special tokens included."""
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    def _format(self, has_tools: bool) -> _Format:
        form = self._tool_format if has_tools else self._plain_format
        if form is None:
            raise PromptError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template."
            )
        return form

    def _longest_token_bytes(self) -> int:
        tokenizer = self._tokenizer
        byte_level = any(step["type"] == "ByteLevel" for step in pipeline_steps(tokenizer.decoder))
        pieces = tokenizer.get_vocab(with_added_tokens=False)
        sizes = [len(piece if byte_level else piece.encode()) for piece in pieces]
        sizes += [len(t.content.encode()) for t in tokenizer.get_added_tokens_decoder().values()]
        return max(sizes, default=1)


def _parts(
    form: _Format, conversation: Conversation, messages: list[Message], tools: list[dict[str, Any]]
) -> list[str]:
    """Text and special tokens in turn."""
    turns, given_tools = lay_out(messages, tools, form.traits)
    if not (conversation.continues_last and turns):
        return form.template.render(turns, given_tools, conversation.template_kwargs)
    # The space after the cut shows whether the template trims the text.
    turns[-1]["content"] += f"{_CUT} "
    parts = form.template.render(turns, given_tools, conversation.template_kwargs, False)
    for index, part in enumerate(parts):
        kept, cut, rest = part.partition(_CUT)
        if cut:
            return [*parts[:index], kept if rest.startswith(" ") else kept.rstrip()]
    raise PromptError(
        "The model's chat template leaves out the last message's text, so the reply cannot go on "
        "from it. End the messages with a user's turn."
    )


def _joined(encoded: list[Encoded]) -> list[int]:
    return list(chain.from_iterable(part.token_ids for part in encoded))


def _check_tools_are_printed(
    conversation: Conversation, spans: list[Span], parts: list[str]
) -> None:
    """A template that takes tools may still leave them out, as Mistral's do without a user."""
    if conversation.tools and not any(span.kind == "tool" for span in spans):
        tool = conversation.tools[0]
        texts = _spelt_anyhow(tool.name), _spelt_anyhow(tool.description or "")
        if not all(text in _spelt_anyhow("".join(parts)) for text in texts):
            raise PromptError(
                "The model's chat template leaves the tools out of this prompt. Send a user's "
                "message with them, and no `chat_template_kwargs` that stand in for them."
            )


def _spelt_anyhow(text: str) -> str:
    """Without what a template may trim or escape."""
    return re.sub(r"\\(?:[nrt]|u[0-9a-f]{4})|[^A-Za-z0-9]", "", text)


def _check_unicode(conversation: Conversation) -> None:
    for index, message in enumerate(conversation.messages):
        _require_unicode(message, message.source or f"messages[{index}]")
    for index, tool in enumerate(conversation.tools):
        _require_unicode([tool.name, definition(tool)], f"tools[{index}]")
    _require_unicode(conversation.template_kwargs, "chat_template_kwargs")


def _require_unicode(value: object, where: str) -> None:
    """Refuse a lone surrogate in any string within `value`. The marks rest on this check."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, Struct):
            pending += astuple(item)
        elif isinstance(item, str) and not item.isascii():
            try:
                item.encode()
            except UnicodeEncodeError as error:
                raise PromptError(
                    f"{where} contains the lone surrogate U+{ord(item[error.start]):04X}, which is "
                    "half of a character. Send valid Unicode text."
                ) from None
