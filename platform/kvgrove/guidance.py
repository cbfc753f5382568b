"""How both sides of the worker's socket call llguidance."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Compiling recurses once for each level of a schema. Only the pages that it touches take memory.
_STACK_BYTES = 256 * 1024 * 1024
_STACK_SIZE_LOCK = threading.Lock()
# Where a key begins, the parser has an item for each property of each alternative of a union.
_ITEMS_IN_ROW = 20_000


class _Vocabulary:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(
        self, tokens: Sequence[bytes], special_ids: list[int], encode: Callable[[bytes], list[int]]
    ) -> None:
        self.tokens = tokens
        self.special_token_ids = special_ids
        self.eos_token_id = special_ids[0]
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)


def token_trie(
    tokens: Sequence[bytes], end_ids: Collection[int], encode: Callable[[bytes], list[int]]
) -> LLTokenizer:
    """Empty tokens are never allowed. This holds the interpreter's lock for up to seconds."""
    special_ids = [*end_ids, *(at for at, token in enumerate(tokens) if not token)]
    spelt = [token or b"<|unused|>" for token in tokens]
    wrapper = TokenizerWrapper(_Vocabulary(spelt, special_ids, encode))
    return LLTokenizer(wrapper, eos_token=list(end_ids))


def compile_grammar(trie: LLTokenizer, source: str) -> LLMatcher:
    """A matcher at its start, or in its error state. Other threads run meanwhile."""

    def work() -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(trie, source, log_level=0, limits=limits)
        # A schema that only refers to itself compiles, and then allows no token.
        matcher.compute_bitmask()
        return matcher

    with ThreadPoolExecutor(1, "grammar") as thread:
        with _STACK_SIZE_LOCK:
            usual_bytes = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(work)
            finally:
                threading.stack_size(usual_bytes)
        return compiled.result()
