"""Turns messages or raw text into the token ids that the model was trained on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvgrove.prompts.conversation import Conversation, Rendered
from kvgrove.prompts.encoder import ChatEncoder, encode
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.template import ChatTemplate, find_template
from kvgrove.tokenizer import load_tokenizer, named_tokens, pipeline_steps, read_tokenizer_config

_TAG = re.compile(r"<.+>|\[.+\]")


class Renderer:
    """One model's tokenizer and chat template. Safe to call from several threads."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is a file's path or a template's text. Raises StartError."""
        self._tokenizer = load_tokenizer(folder)
        added = self._tokenizer.get_added_tokens_decoder().values()
        specials = {token.content for token in added if token.special}
        config = read_tokenizer_config(folder)
        source = find_template(folder, config, chat_template)
        self._template = None
        if source is not None:
            # Some tokenizers do not flag their turn markers as special. The template's use tells.
            framing = "".join(ChatTemplate(source, named_tokens(config), specials).framing_text())
            tags = (token.content for token in added if _TAG.fullmatch(token.content))
            specials.update(tag for tag in tags if tag in framing)
            self._template = ChatTemplate(source, named_tokens(config), specials)
        self._encoder = ChatEncoder(self._tokenizer, specials)
        self.max_token_bytes = self._longest_token_bytes()

    def render(self, conversation: Conversation, caller_key: bytes, canonical: bool) -> Rendered:
        """`caller_key` is the tenant's own: what is remembered under one serves no other."""
        messages = [{"role": each.role, "content": each.content} for each in conversation.messages]
        return Rendered(self.chat(messages))

    def chat(self, messages: list[dict[str, Any]]) -> list[int]:
        """The prompt for the assistant's next turn. Only the template can emit special tokens."""
        if self._template is None:
            raise PromptError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template."
            )
        for index, message in enumerate(messages):
            _require_unicode(message, f"messages[{index}]")
        return self._encoder.encode(self._template.render(messages))

    def text(self, prompt: str) -> list[int]:
        """A raw prompt: special tokens are parsed, and BOS is added if the tokenizer adds one."""
        _require_unicode(prompt, "The prompt")
        return encode(self._tokenizer, prompt, add_special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a prompt, special tokens included."""
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    def _longest_token_bytes(self) -> int:
        tokenizer = self._tokenizer
        byte_level = any(step["type"] == "ByteLevel" for step in pipeline_steps(tokenizer.decoder))
        pieces = tokenizer.get_vocab(with_added_tokens=False)
        sizes = [len(piece if byte_level else piece.encode()) for piece in pieces]
        sizes += [len(t.content.encode()) for t in tokenizer.get_added_tokens_decoder().values()]
        return max(sizes, default=1)


def _require_unicode(value: object, where: str) -> None:
    """Refuse a lone surrogate in any string within `value`. The marks rest on this check."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, str) and not item.isascii():
            try:
                item.encode()
            except UnicodeEncodeError as error:
                raise PromptError(
                    f"{where} contains the lone surrogate U+{ord(item[error.start]):04X}, which is "
                    "half of a character. Send valid Unicode text."
                ) from None
