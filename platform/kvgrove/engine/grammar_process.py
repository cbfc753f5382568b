"""The worker's child that compiles and follows grammars.

It is a process because llguidance holds the interpreter's lock while it builds the token trie.
Masks are then also computed while the model runs, and a crash in here spares all other requests.

    python -m kvgrove.engine.grammar_process FD
"""

import os
import sys
import threading
import time
import traceback
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLTokenizer

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.grammar_messages import (
    Advance,
    Close,
    DraftMasks,
    Explore,
    Forget,
    Mask,
    Open,
    Order,
    Setup,
)
from kvgrove.guidance import compile_grammar, token_trie
from kvgrove.protocol import Grammar

CACHED_GRAMMARS = 512
CACHED_SOURCE_CHARS = 8 * 1024 * 1024
# Of text that a grammar forces, only the first token is needed.
_FORCED_BYTES = 128
# Of processor time, after which a draft gets no more masks. Other sequences wait for theirs.
_EXPLORING_SECONDS = 0.01


class GrammarCache:
    """Compiled grammars. When it is full, the tenant that holds most loses its least recent."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, OrderedDict[bytes, tuple[LLMatcher, int]]] = {}

    def get(self, tenant_id: str, grammar: Grammar) -> LLMatcher | None:
        own = self._by_tenant.get(tenant_id)
        if own is None or grammar.fingerprint not in own:
            return None
        own.move_to_end(grammar.fingerprint)
        return own[grammar.fingerprint][0]

    def add(self, tenant_id: str, grammar: Grammar, matcher: LLMatcher) -> None:
        cost = max(len(grammar.source), CACHED_SOURCE_CHARS // CACHED_GRAMMARS)
        self._by_tenant.setdefault(tenant_id, OrderedDict())[grammar.fingerprint] = matcher, cost
        while sum(map(self._cost, self._by_tenant)) > CACHED_SOURCE_CHARS:
            largest = max(self._by_tenant, key=self._cost)
            self._by_tenant[largest].popitem(last=False)
            if not self._by_tenant[largest]:
                self.forget(largest)

    def forget(self, tenant_id: str | None) -> None:
        """None is all."""
        if tenant_id is None:
            self._by_tenant.clear()
        else:
            self._by_tenant.pop(tenant_id, None)

    def _cost(self, tenant_id: str) -> int:
        return sum(cost for _, cost in self._by_tenant[tenant_id].values())


class _Follower:
    """The main thread answers orders. Each tenant with something to compile has a thread for it."""

    def __init__(self, connection: Connection, trie: LLTokenizer) -> None:
        self._connection = connection
        self._trie = trie
        self._cache = GrammarCache()
        self._matchers: dict[int, LLMatcher | None] = {}  # None until it is opened
        self._waiting: dict[str, deque[Open]] = {}  # by tenant that has a thread
        self._state = threading.Lock()
        self._sending = threading.Lock()

    def obey(self, order: Order) -> None:
        if isinstance(order, Advance):
            matcher = self._matchers[order.sequence_id]
            assert matcher is not None
            matcher.consume_tokens(order.token_ids)
            return self._send_mask(order.sequence_id, matcher)
        if isinstance(order, Explore):
            # One that was lost with an earlier process is unknown here.
            matcher = self._matchers.get(order.sequence_id)
            bits = [] if matcher is None else _masks_along(matcher, order.draft)
            return self._send(DraftMasks(order.sequence_id, order.draft, bits))
        with self._state:
            match order:
                case Open():
                    self._matchers[order.sequence_id] = None
                    compiled = self._cache.get(order.tenant_id, order.grammar)
                    if compiled is not None:
                        self._begin(order, compiled)
                    elif order.tenant_id in self._waiting:
                        self._waiting[order.tenant_id].append(order)
                    else:
                        self._waiting[order.tenant_id] = deque([order])
                        threading.Thread(target=self._compile, args=[order.tenant_id]).start()
                case Close():
                    self._matchers.pop(order.sequence_id, None)
                case Forget():
                    self._cache.forget(order.tenant_id)
        return None

    def _compile(self, tenant_id: str) -> None:
        with _exiting_on_failure():
            while self._open_next(tenant_id):
                pass

    def _open_next(self, tenant_id: str) -> bool:
        with self._state:
            if not self._waiting[tenant_id]:
                del self._waiting[tenant_id]
                return False
            order = self._waiting[tenant_id].popleft()
            if order.sequence_id not in self._matchers:
                return True
            compiled = self._cache.get(tenant_id, order.grammar)
        compiled = compiled or compile_grammar(self._trie, order.grammar.source)
        with self._state:
            # A tenant that was deleted meanwhile has no sequence left, and must leave nothing.
            if order.sequence_id in self._matchers:
                self._cache.add(tenant_id, order.grammar, compiled)
                self._begin(order, compiled)
        return True

    def _begin(self, order: Open, compiled: LLMatcher) -> None:
        matcher = self._matchers[order.sequence_id] = compiled.deep_copy()
        self._send_mask(order.sequence_id, matcher)

    def _send_mask(self, sequence_id: int, matcher: LLMatcher) -> None:
        bits = matcher.compute_bitmask()
        error = matcher.get_error().partition("\n")[0][:300]
        self._send(Mask(sequence_id, b"" if error else bits, error))

    def _send(self, answer: Mask | DraftMasks) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(answer))


def _masks_along(matcher: LLMatcher, draft: tuple[int, ...]) -> list[bytes]:
    """They come from a copy, since a matcher never recovers from an error."""
    deadline = time.thread_time() + _EXPLORING_SECONDS
    matcher = matcher.deep_copy()
    masks = []
    for token_id in draft:
        matcher.consume_token(token_id)
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            break
        masks.append(bits)
        if time.thread_time() > deadline:
            break
    return masks


def model_trie(setup: Setup) -> LLTokenizer:
    """Tokens have the bytes that a reply shows for them, so grammar and parser see one text."""
    detokenizer = Detokenizer(Path(setup.model_folder))
    tokens = [detokenizer.reply_bytes(token_id) for token_id in range(setup.vocab_size)]
    for token_id in setup.end_token_ids:
        tokens[token_id] = b""
    ids = {token: token_id for token_id, token in enumerate(tokens)}

    def encode(text: bytes) -> list[int]:
        """The tokenizer's own tokens where they spell the text, or else the longest that do."""
        text = text[:_FORCED_BYTES]
        # SentencePiece would put a space before a text's first word.
        for lead in ("", "\n"):
            own = detokenizer.encode(lead + text.decode(errors="ignore"))
            own = [token_id for token_id in own if token_id < len(tokens)]
            for start in range(min(len(own), 3)):
                if b"".join(tokens[i] or b"\xff" for i in own[start:]) == text:
                    return own[start:]
        longest = []
        while text:
            size = next((n for n in range(len(text), 0, -1) if text[:n] in ids), 0)
            if not size:
                break
            longest.append(ids[text[:size]])
            text = text[size:]
        return longest

    return token_trie(tokens, setup.end_token_ids, encode)


@contextmanager
def _exiting_on_failure() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):  # the worker has gone
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    with _exiting_on_failure():
        trie = model_trie(msgspec.msgpack.decode(connection.recv_bytes(), type=Setup))
        follower = _Follower(connection, trie)
        decoder = msgspec.msgpack.Decoder(list[Order])
        while True:
            for order in decoder.decode(connection.recv_bytes()):
                follower.obey(order)


if __name__ == "__main__":
    main()
