"""Closes a reply's reasoning once it has used its budget of tokens."""

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.reply_parser.parser import ReplyParser

# Reasoning may run this far past its budget to complete a character.
_CHARACTER_TOKENS = 3


class ThinkingBudget:
    """Forces the closing tag, token by token. It is sampled under a mask like any other token, so
    the scheduler, the cache and a grammar see an ordinary reply.
    """

    def __init__(self, tokens: int, parser: ReplyParser, detokenizer: Detokenizer) -> None:
        self.forced_token_id: int | None = None  # the next token, if it is not the model's choice
        self._tokens_left = tokens
        self._parser = parser
        self._detokenizer = detokenizer
        self._was_reasoning = False
        self.advance(is_inside_character=False)

    def advance(self, is_inside_character: bool) -> None:
        """Call it after the parser has read each token."""
        self._tokens_left -= self._was_reasoning
        self._was_reasoning = self._parser.in_reasoning
        slack_tokens = _CHARACTER_TOKENS if is_inside_character else 0
        self.forced_token_id = None
        if self._was_reasoning and self._tokens_left + slack_tokens <= 0:
            closer = self._parser.missing_closer
            token_ids = self._detokenizer.spell(closer.encode()) or self._detokenizer.encode(closer)
            self.forced_token_id = token_ids[0]

    def narrow(self, mask: bytes) -> bytes:
        """The mask for the next token. A grammar's own `mask` can put the closing tag off."""
        if self.forced_token_id is None:
            return mask
        byte, bit = divmod(self.forced_token_id, 8)
        if mask and not mask[byte] >> bit & 1:
            return mask
        return bytes(byte) + bytes([1 << bit])
