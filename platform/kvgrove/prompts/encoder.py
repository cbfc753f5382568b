"""Tokenises a rendered chat, in which only the template's special tokens count as such."""

import secrets
from array import array
from collections.abc import Collection
from hashlib import blake2b
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.tenant_lru import TenantLRU

# A remembered token takes 8 bytes, and an entry as much again as this many.
_ENTRY_TOKENS = 128
_TENANT_TOKENS = 2**21
_TOTAL_TOKENS = 2**23


class Encoded(NamedTuple):
    """The tokens of one part, and for each the character at which it ends."""

    token_ids: "array[int]"
    ends: "array[int]"


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Unlike encode(), the batch call releases the GIL.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


class ChatEncoder:
    """A copy of the tokenizer that knows the special tokens only under private aliases.

    Each text is tokenised between its two special tokens, so the library's rules on spaces at the
    start and around them hold as in the whole prompt. The two share one vocabulary in memory.
    """

    def __init__(self, original: Tokenizer, specials: Collection[str]) -> None:
        """`specials` are the spellings of the added tokens that text must not produce."""
        self._twin = Tokenizer(original.model)
        self._twin.normalizer = original.normalizer
        self._twin.pre_tokenizer = original.pre_tokenizer
        self._alias_stem = "\ue000" + secrets.token_hex(16)
        # It gives no token, and no token reaches across it. Templates leave ASCII as it is.
        self.token_break = "~" + secrets.token_hex(6)
        self.aliases: dict[str, str] = {}  # by the special token's spelling
        self._special_ids: dict[str, int] = {}
        self.memo: TenantLRU[Encoded] = TenantLRU(_TENANT_TOKENS, _TOTAL_TOKENS)

        added = original.get_added_tokens_decoder()
        twins: dict[int, AddedToken] = {}
        for token_id, token in added.items():
            if token.content in specials:
                alias = self.aliases[token.content] = f"{self._alias_stem}{token_id}\ue001"
                self._special_ids[token.content] = token_id
                token = AddedToken(
                    alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
            twins[token_id] = token
        self._twin.add_tokens([*twins.values(), AddedToken(self.token_break, normalized=False)])
        twin_ids = {t.content: i for i, t in self._twin.get_added_tokens_decoder().items()}
        self._original_ids = {twin_ids[t.content]: [token_id] for token_id, t in twins.items()}
        self._original_ids[twin_ids[self.token_break]] = []

        # A special token that is also in the model's vocabulary can be reached by merging its
        # letters, and is then spelt out. The unknown token stays: it is how rare text is encoded.
        model = original.model
        unknown_ids = {piece.id for piece in model.tokenize("\U0010fffd")}
        for token_id, token in added.items():
            in_model = model.token_to_id(token.content) == token_id
            if token.content in specials and in_model and token_id not in unknown_ids:
                letters = [piece.id for letter in token.content for piece in model.tokenize(letter)]
                self._original_ids[token_id] = letters

    def encode(self, parts: list[str], tenant_id: str = "", key: bytes = b"") -> list[Encoded]:
        """Tokenise `parts`: text and special tokens in turn, beginning and ending with text.

        With a tenant, its texts are looked up and remembered by their fingerprints under `key`.
        """
        encoded = []
        for index, part in enumerate(parts):
            if index % 2:
                token_id = self._special_ids[part]
                encoded.append(Encoded(array("I", [token_id]), array("I", [len(part)])))
                continue
            before = self.aliases[parts[index - 1]] if index else ""
            after = self.aliases[parts[index + 1]] if index + 1 < len(parts) else ""
            if self._alias_stem in part:
                raise PromptError("The messages contain a string that the server reserves.")
            fingerprint = blake2b((before + part + after).encode(), key=key).digest()
            if (tokens := self.memo.get(tenant_id, fingerprint)) is None:
                tokens = self._tokenise(before, part, after)
                if tenant_id:
                    size = len(tokens.token_ids) + _ENTRY_TOKENS
                    self.memo.put(tenant_id, [fingerprint], tokens, size)
            encoded.append(tokens)
        return encoded

    def _tokenise(self, before: str, text: str, after: str) -> Encoded:
        (encoding,) = self._twin.encode_batch([before + text + after], add_special_tokens=False)
        own = slice(1 if before else 0, -1 if after else None)
        encoded = Encoded(array("I"), array("I"))
        for twin_id, (_, end) in zip(encoding.ids[own], encoding.offsets[own], strict=True):
            for token_id in self._original_ids.get(twin_id, (twin_id,)):
                encoded.token_ids.append(token_id)
                encoded.ends.append(max(end - len(before), 0))
        return encoded
