"""Turns tokens into text one at a time, at a cost that does not grow with the reply."""

import codecs
import re
from pathlib import Path
from typing import Any

from kvgrove.errors import StartError
from kvgrove.models.folder.tokenizer import load_tokenizer, pipeline_steps, read_tokenizer_config
from kvgrove.reply_parser.markers import reply_markers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


def _byte_level_alphabet() -> dict[int, int]:
    """Printable bytes stand for themselves; the others take the code points from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {byte: byte for byte in printable} | dict(enumerate(others, 256))


class Detokenizer:
    """The bytes of each token of a byte-level or SentencePiece-style tokenizer."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        shown = reply_markers(
            {each.content for each in added.values()}, read_tokenizer_config(folder)
        )
        markers = {token_id for token_id, token in added.items() if token.content in shown}
        self._hidden_in_replies = self._special_ids - markers
        self._marker_texts = {added[token_id].content for token_id in self._special_ids}
        self._marker_texts.update(shown)
        self._alphabet: dict[int, int] | None = None  # bytes by code point
        self._replacements: list[tuple[str, str]] = []
        self._byte_fallback = False
        self._texts: dict[int, str] = {}  # of tokens met so far that end with a whole character
        self._opening_spaces = 0  # how many spaces a new text loses at its start
        self._opening_token_loses_spaces = False
        steps = pipeline_steps(self._tokenizer.decoder)
        if not steps:
            raise StartError(f"{folder / 'tokenizer.json'} has no decoder.")
        for index, step in enumerate(steps):
            fused = any(earlier["type"] in ("Fuse", "ByteLevel") for earlier in steps[:index])
            self._adopt(step, fused)

    def _adopt(self, step: dict[str, Any], fused: bool) -> None:
        match step:
            case {"type": "ByteLevel"}:
                self._alphabet = _byte_level_alphabet()
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                self._replacements.append((old, " "))
                self._opening_token_loses_spaces = scheme != "never"
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Strip", "content": " ", "start": count, "stop": 0} if fused:
                self._opening_spaces = count
            case {"type": "Fuse"}:
                pass
            case _:
                raise StartError(
                    f"The tokenizer's decoder step {step['type']} is not supported. kvgrove reads "
                    "byte-level and SentencePiece-style tokenizers."
                )

    def token_bytes(self, token_id: int) -> bytes:
        """The token's own bytes: a special token's spelling, and none past the vocabulary."""
        return self._bytes(token_id, drop_spaces=False)

    def reply_bytes(self, token_id: int) -> bytes:
        """What the token adds to a chat reply."""
        return b"" if token_id in self._hidden_in_replies else self.token_bytes(token_id)

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return token_ids

    def spell(self, text: bytes) -> list[int] | None:
        """The tokenizer's own tokens for text in the middle of a reply, if they give it exactly."""
        # SentencePiece would put a space before a text's first word.
        for lead in ("", "\n"):
            own = self.encode(lead + text.decode(errors="ignore"))
            for start in range(min(len(own), 3)):
                if b"".join(self.reply_bytes(each) or b"\xff" for each in own[start:]) == text:
                    return own[start:]
        return None

    def has_marker(self, text: str) -> bool:
        """Whether `text` spells out a special token, or a marker of reasoning or of a call."""
        return not self._marker_texts.isdisjoint([text, *_TAG.findall(text)])

    def _bytes(self, token_id: int, drop_spaces: bool) -> bytes:
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._special_ids:
            return token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        for old, new in self._replacements:
            token = token.replace(old, "" if drop_spaces else new)
        if self._alphabet is not None:
            try:
                return codecs.charmap_encode(token, "strict", self._alphabet)[0]
            except UnicodeEncodeError:
                pass  # an added token may be spelt outside the alphabet, and stands for itself
        return token.encode()

    def stream(self, continues_prompt: bool) -> "TextStream":
        """A new text drops the space that SentencePiece puts first; a continuation keeps it."""
        return TextStream(self, continues_prompt)


class TextStream:
    """One sequence's text. Special tokens give none, apart from a chat reply's markers, and bytes
    that form no character give U+FFFD.

    The pieces join to the tokenizer's own decoding, with one exception: a stray byte token does
    not spoil the whole characters next to it, which have been sent by then.
    """

    def __init__(self, source: Detokenizer, continues_prompt: bool) -> None:
        self._source = source
        self._texts = source._texts
        self._hidden_ids = source._special_ids if continues_prompt else source._hidden_in_replies
        self._spaces_to_drop = 0 if continues_prompt else source._opening_spaces
        self._next_loses_spaces = source._opening_token_loses_spaces and not continues_prompt
        # Byte fallback gives one U+FFFD for each stray byte, byte level one for each broken run.
        errors = "surrogateescape" if source._byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._is_plain = False  # past the text's opening, and not inside a character

    @property
    def is_inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def hides(self, token_id: int) -> bool:
        return token_id in self._hidden_ids

    def known_text(self, token_id: int) -> str | None:
        """What `push` would return, if it is known and `push` would change nothing."""
        if token_id in self._hidden_ids:
            return ""
        return self._texts.get(token_id) if self._is_plain else None

    def push(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        if (known := self.known_text(token_id)) is not None:
            return known
        data = self._source._bytes(token_id, drop_spaces=self._next_loses_spaces)
        if self._next_loses_spaces and self._source.token_bytes(token_id):
            self._next_loses_spaces = False
        while data and self._spaces_to_drop:
            if data.startswith(b" "):
                data = data[1:]
                self._spaces_to_drop -= 1
            else:
                self._spaces_to_drop = 0
        text, was_plain = self._utf8.decode(data).translate(_ESCAPED_BYTES), self._is_plain
        is_opening = self._spaces_to_drop or self._next_loses_spaces
        self._is_plain = not (is_opening or self._utf8.getstate()[0])
        if was_plain and self._is_plain:
            self._texts[token_id] = text
        return text

    def flush(self) -> str:
        """Return U+FFFD if the sequence ended inside a character."""
        return self._utf8.decode(b"", final=True).translate(_ESCAPED_BYTES)
