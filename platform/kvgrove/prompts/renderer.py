"""Turns messages or raw text into the token ids that the model was trained on."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from itertools import chain
from pathlib import Path

import msgspec

from kvgrove.models.folder.tokenizer import (
    load_tokenizer,
    named_tokens,
    pipeline_steps,
    read_tokenizer_config,
)
from kvgrove.prompts.conversation import Conversation, Rendered
from kvgrove.prompts.encoder import ChatEncoder, encode
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.forks import Forks, HistoryTraits, history_traits, sample_like
from kvgrove.prompts.json_text import map_strings, well_formed
from kvgrove.prompts.templates.chat_format import ChatFormat, PromptText
from kvgrove.prompts.templates.template import ChatTemplate, find_template, find_tool_template
from kvgrove.prompts.templates.turn_end import find_turn_end
from kvgrove.prompts.tenant_lru import TenantLRU
from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat
from kvgrove.reply_parser.response_template import declared_formats

_TAG = re.compile(r"<.+>|\[.+\]")
# How many `HistoryTraits` are remembered.
_TENANT_TRAITS, _TOTAL_TRAITS = 64, 4096


class Renderer:
    """One model's tokenizer and chat template. Safe to call from several threads."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is a file's path or a template's text. Raises StartError."""
        self._tokenizer = load_tokenizer(folder)
        added = self._tokenizer.get_added_tokens_decoder().values()
        specials = {token.content for token in added if token.special}
        tags = {token.content for token in added if _TAG.fullmatch(token.content)}
        config = read_tokenizer_config(folder)
        variables = named_tokens(config)
        source = find_template(folder, config, chat_template)
        if source is not None:
            # Some tokenizers do not flag their turn markers as special. The template's use tells.
            framing = "".join(ChatTemplate(source, variables, specials).framing_text())
            specials.update(tag for tag in tags if tag in framing)
        self._encoder = ChatEncoder(self._tokenizer, specials)
        self.max_token_bytes = self._longest_token_bytes()
        self._history_traits: TenantLRU[HistoryTraits] = TenantLRU(_TENANT_TRAITS, _TOTAL_TRAITS)

        self._formats: dict[bool, ChatFormat] = {}  # by whether the request has tools
        self.call_format: CallFormat | None = None  # None if calls cannot be read
        self.reasoning_format: ReasoningFormat | None = None
        if source is not None:
            plain = for_tools = ChatTemplate(source, variables, specials)
            if chat_template is None and (source := find_tool_template(folder, config)):
                for_tools = ChatTemplate(source, variables, specials)
            token_break = self._encoder.token_break
            declared = declared_formats(config)
            self._formats[False] = ChatFormat(plain, False, tags - specials, token_break, declared)
            self._formats[True] = ChatFormat(
                for_tools, True, tags - specials, token_break, declared
            )
            self.call_format = self._formats[True].call_format
            self.reasoning_format = self._formats[False].reasoning_format
        ends = [find_turn_end(form.template, specials | tags) for form in self._formats.values()]
        # What ends an assistant's turn in the templates: tokens, or else plain text.
        end_tokens = {end.token for end in ends if end.token}
        if self.call_format is not None and self.call_format.end_token in specials | tags:
            end_tokens.add(self.call_format.end_token)
        self.end_token_ids = tuple(map(self._tokenizer.token_to_id, sorted(end_tokens)))
        self.end_texts = tuple(sorted({end.text for end in ends if end.text}))

    def render(
        self,
        conversation: Conversation,
        caller_key: bytes,
        canonical: bool,
        tenant_id: str = "",
        check_length: Callable[[str], None] = lambda _: None,
    ) -> Rendered:
        """The prompt for the assistant's next turn. Only the template can emit its markers.

        Tokenised text is remembered for `tenant_id`, if given, by fingerprints under `caller_key`.
        `check_length` sees the prompt's text before it is tokenised, and may raise.
        """
        prompt = self._prompt_text(conversation, canonical, check_length)
        encoded = self._encoder.encode(prompt.parts, tenant_id, caller_key)
        spans = prompt.locator.spans(prompt.parts, prompt.places, encoded)
        token_ids = list(chain.from_iterable(part.token_ids for part in encoded))
        dropped_reasoning = prompt.locator.dropped_reasoning(prompt.places)
        return Rendered(token_ids, spans, prompt.canonical, dropped_reasoning)

    def forks(self, conversation: Conversation, rendered: Rendered, tenant_id: str) -> Forks:
        """The forks of a prompt that `render` has made."""
        sample = _without_lone_surrogates(sample_like(conversation))
        owner = tenant_id if sample.template_kwargs else ""
        fingerprint = blake2b(repr(sample).encode()).digest()
        if (traits := self._history_traits.get(owner, fingerprint)) is None:
            traits = history_traits(partial(self.render, caller_key=b"", canonical=False), sample)
            self._history_traits.put(owner, [fingerprint], traits)
        return Forks(conversation, rendered, traits, self.decode)

    def forget(self, tenant_id: str | None) -> None:
        """Drop the tokenised text of one tenant, or of all."""
        self._encoder.memo.forget(tenant_id)
        self._history_traits.forget(tenant_id)

    def text(self, prompt: str) -> list[int]:
        """A raw prompt: special tokens are parsed, and BOS is added if the tokenizer adds one."""
        return encode(self._tokenizer, well_formed(prompt), add_special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a prompt, special tokens included."""
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    def _prompt_text(
        self, conversation: Conversation, canonical: bool, check_length: Callable[[str], None]
    ) -> PromptText:
        if not self._formats:
            raise PromptError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template."
            )
        return self._formats[bool(conversation.tools)].render(
            _without_lone_surrogates(conversation),
            canonical,
            lambda parts: check_length(self._joined(parts)),
        )

    def _joined(self, parts: list[str]) -> str:
        return "".join(parts).replace(self._encoder.token_break, "")

    def _longest_token_bytes(self) -> int:
        tokenizer = self._tokenizer
        byte_level = any(step["type"] == "ByteLevel" for step in pipeline_steps(tokenizer.decoder))
        pieces = tokenizer.get_vocab(with_added_tokens=False)
        sizes = [len(piece if byte_level else piece.encode()) for piece in pieces]
        sizes += [len(t.content.encode()) for t in tokenizer.get_added_tokens_decoder().values()]
        return max(sizes, default=1)


def _without_lone_surrogates(conversation: Conversation) -> Conversation:
    """The marks and flags that rendering uses are lone surrogates, so no client's may pass."""
    try:
        msgspec.json.encode(conversation)  # the quickest way to visit every string
    except UnicodeEncodeError:
        return map_strings(conversation, well_formed)
    return conversation
