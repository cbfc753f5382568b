"""Tokenises a rendered chat, in which only the template's special tokens count as such."""

import secrets
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer

from kvgrove.prompts.errors import PromptError


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Unlike encode(), the batch call releases the GIL.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


class ChatEncoder:
    """A twin of the tokenizer that knows the special tokens only under private aliases.

    The prompt is still tokenised as one text, so the library's rules on spaces at the start and
    around special tokens hold as they do for the original. The two share one vocabulary in memory.
    """

    def __init__(self, original: Tokenizer, specials: Collection[str]) -> None:
        """`specials` are the spellings of the added tokens that text must not produce."""
        self._twin = Tokenizer(original.model)
        self._twin.normalizer = original.normalizer
        self._twin.pre_tokenizer = original.pre_tokenizer
        self._alias_stem = "\ue000" + secrets.token_hex(16)
        self.aliases: dict[str, str] = {}  # by the special token's spelling

        added = original.get_added_tokens_decoder()
        twins: dict[int, AddedToken] = {}
        for token_id, token in added.items():
            if token.content in specials:
                alias = self.aliases[token.content] = f"{self._alias_stem}{token_id}\ue001"
                token = AddedToken(
                    alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
            twins[token_id] = token
        self._twin.add_tokens(list(twins.values()))
        twin_ids = {t.content: i for i, t in self._twin.get_added_tokens_decoder().items()}
        self._original_ids = {twin_ids[t.content]: [token_id] for token_id, t in twins.items()}

        # A special token that is also in the model's vocabulary can be reached by merging its
        # letters, and is then spelt out. The unknown token stays: it is how rare text is encoded.
        model = original.model
        unknown_ids = {piece.id for piece in model.tokenize("\U0010fffd")}
        for token_id, token in added.items():
            in_model = model.token_to_id(token.content) == token_id
            if token.content in specials and in_model and token_id not in unknown_ids:
                letters = [piece.id for letter in token.content for piece in model.tokenize(letter)]
                self._original_ids[token_id] = letters

    def encode(self, parts: list[str]) -> list[int]:
        """`parts` holds text and special tokens in turn, beginning with text."""
        if any(self._alias_stem in text for text in parts[::2]):
            raise PromptError("The messages contain a string that the server reserves.")
        joined = "".join(self.aliases[part] if i % 2 else part for i, part in enumerate(parts))
        token_ids: list[int] = []
        for twin_id in encode(self._twin, joined, add_special_tokens=False):
            if twin_id in self._original_ids:
                token_ids += self._original_ids[twin_id]
            else:
                token_ids.append(twin_id)
        return token_ids
