"""The grammar process: a child of the worker that compiles grammars and computes their masks.

It is a process because llguidance holds the GIL while it builds the token trie.
Masks are then also computed while the model runs, and the worker outlives a crash in here.
Tenants share the time for compiling, the time for masks and the cache by their weights.

    python -m kvgrove.engine.grammar.process FD
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from llguidance import LLMatcher, LLTokenizer

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.grammar.messages import (
    Advance,
    Close,
    DraftMasks,
    Forget,
    GrammarCommand,
    GrammarSetup,
    Mask,
    MaskDraft,
    Open,
    RunningTenants,
    VocabularyLoaded,
)
from kvgrove.guidance import compile_grammar, token_trie
from kvgrove.protocol import Grammar
from kvgrove.system.child_process import ParentLink, crash, run_child
from kvgrove.system.fair_executor import FairExecutor
from kvgrove.system.machine import usable_cores

CACHED_GRAMMARS = 512
CACHED_SOURCE_CHARS = 8 * 1024 * 1024
# Of text that a grammar forces, only as much as a draft holds is needed.
_FORCED_BYTES = 128
# Of processor time, after which a draft gets no more masks. Other sequences wait for theirs.
_DRAFT_SECONDS = 0.01
_TOO_COMPLEX = "following it takes more work for one token than the server allows"

Compiler = Callable[[LLTokenizer, str], LLMatcher]


class GrammarCache:
    """Compiled grammars. When it is full, the tenant that holds most for its weight loses one."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, OrderedDict[bytes, tuple[LLMatcher, int]]] = {}
        self._weights: dict[str, float] = {}

    def get(self, tenant_id: str, grammar: Grammar) -> LLMatcher | None:
        own = self._by_tenant.get(tenant_id)
        if own is None or grammar.fingerprint not in own:
            return None
        own.move_to_end(grammar.fingerprint)
        return own[grammar.fingerprint][0]

    def add(self, tenant_id: str, weight: float, grammar: Grammar, matcher: LLMatcher) -> None:
        cost = max(len(grammar.source), CACHED_SOURCE_CHARS // CACHED_GRAMMARS)
        self._by_tenant.setdefault(tenant_id, OrderedDict())[grammar.fingerprint] = matcher, cost
        self._weights[tenant_id] = weight
        while sum(map(self._cost, self._by_tenant)) > CACHED_SOURCE_CHARS:
            largest = max(self._by_tenant, key=lambda each: self._cost(each) / self._weights[each])
            self._by_tenant[largest].popitem(last=False)
            if not self._by_tenant[largest]:
                self.forget(largest)

    def forget(self, tenant_id: str | None) -> None:
        """None is all."""
        for each in list(self._by_tenant) if tenant_id is None else [tenant_id]:
            self._by_tenant.pop(each, None)
            self._weights.pop(each, None)

    def _cost(self, tenant_id: str) -> int:
        return sum(cost for _, cost in self._by_tenant[tenant_id].values())


@dataclass(slots=True)
class _Matching:
    """One sequence's progress through its grammar."""

    opened: Open
    matcher: LLMatcher | None = None  # once its grammar is compiled
    is_closed: bool = False


class _GrammarServer:
    """The main thread takes commands, and hands their work to threads that tenants share."""

    def __init__(
        self, link: ParentLink, trie: LLTokenizer, compiler: Compiler, tenants: RunningTenants
    ) -> None:
        self._link = link
        self._trie = trie
        self._compile = compiler
        self._tenants = tenants
        self._cache = GrammarCache()
        self._sequences: dict[int, _Matching] = {}
        threads = max(usable_cores() // 8, 1)  # the model needs the cores
        self._compiling = FairExecutor(threads)
        self._masking = FairExecutor(threads)
        self._cache_lock = threading.Lock()

    def handle(self, command: GrammarCommand) -> None:
        match command:
            case Open():
                self._open(_Matching(command))
            case Advance(sequence_id, token_ids):
                sequence = self._sequences[sequence_id]
                self._run(self._masking, sequence, partial(self._advance, sequence, token_ids))
            case MaskDraft(sequence_id, draft):
                sequence = self._sequences[sequence_id]
                self._run(self._masking, sequence, partial(self._mask_draft, sequence, draft))
            case Close(sequence_id):
                self._sequences.pop(sequence_id).is_closed = True
            case Forget(tenant_id):
                with self._cache_lock:
                    self._cache.forget(tenant_id)

    def _run(self, executor: FairExecutor, sequence: _Matching, work: Callable[[], object]) -> None:
        def job() -> None:
            if sequence.is_closed:
                return
            try:
                with self._tenants.running(sequence.opened.tenant_id):
                    answer = work()
                self._link.send([answer])
            except BaseException:
                crash()

        executor.submit(sequence.opened.tenant_id, sequence.opened.weight, job)

    def _open(self, sequence: _Matching) -> None:
        """A grammar that is cached does not wait for its tenant's others to compile."""
        self._sequences[sequence.opened.sequence_id] = sequence
        executor = self._compiling if self._cached(sequence.opened) is None else self._masking
        self._run(executor, sequence, partial(self._begin, sequence))

    def _cached(self, opened: Open) -> LLMatcher | None:
        with self._cache_lock:
            return self._cache.get(opened.tenant_id, opened.grammar)

    def _begin(self, sequence: _Matching) -> Mask:
        opened = sequence.opened
        if (compiled := self._cached(opened)) is None:
            compiled = self._compile(self._trie, opened.grammar.source)
            with self._cache_lock:
                # A tenant that was deleted meanwhile has no sequence left, and must leave nothing.
                if not sequence.is_closed:
                    self._cache.add(opened.tenant_id, opened.weight, opened.grammar, compiled)
        sequence.matcher = compiled.deep_copy()
        return self._advance(sequence, opened.token_ids)

    def _advance(self, sequence: _Matching, token_ids: list[int]) -> Mask:
        matcher, sequence_id = sequence.matcher, sequence.opened.sequence_id
        assert matcher is not None
        if token_ids:
            matcher.consume_tokens(token_ids)
        bits = matcher.compute_bitmask()
        forced = tuple(matcher.compute_ff_tokens())
        if matcher.is_error():
            return Mask(sequence_id, b"", _TOO_COMPLEX)
        return Mask(sequence_id, bits, forced=forced)

    def _mask_draft(self, sequence: _Matching, draft: tuple[int, ...]) -> DraftMasks:
        assert sequence.matcher is not None
        return _masks_along(sequence.opened.sequence_id, sequence.matcher, draft)


def _masks_along(sequence_id: int, matcher: LLMatcher, draft: tuple[int, ...]) -> DraftMasks:
    """The mask after each token of a draft. It uses a copy: no matcher recovers from an error."""
    deadline = time.thread_time() + _DRAFT_SECONDS
    matcher = matcher.deep_copy()
    masks = DraftMasks(sequence_id, draft, [], [])
    for token_id in draft:
        matcher.consume_token(token_id)
        bits = matcher.compute_bitmask()
        forced = tuple(matcher.compute_ff_tokens())
        if matcher.is_error():
            break
        masks.bits.append(bits)
        masks.forced.append(forced)
        if time.thread_time() > deadline:
            break
    return masks


def model_trie(setup: GrammarSetup) -> LLTokenizer:
    """The model's tokens, with the bytes that a reply shows: grammar and parser see one text."""
    detokenizer = Detokenizer(Path(setup.model_folder))
    tokens = [detokenizer.reply_bytes(token_id) for token_id in range(setup.vocab_size)]
    for token_id in setup.end_token_ids:
        tokens[token_id] = b""
    ids = {token: token_id for token_id, token in enumerate(tokens)}

    def encode(text: bytes) -> list[int]:
        """The tokenizer's own tokens where they spell the text, or else the longest that do."""
        text = text[:_FORCED_BYTES]
        own = detokenizer.spell(text)
        if own is not None and all(each < len(tokens) and tokens[each] for each in own):
            return own
        longest = []
        while text:
            size = next((n for n in range(len(text), 0, -1) if text[:n] in ids), 0)
            if not size:
                break
            longest.append(ids[text[:size]])
            text = text[size:]
        return longest

    return token_trie(tokens, setup.end_token_ids, encode)


def serve_grammars(link: ParentLink, compiler: Compiler = compile_grammar) -> NoReturn:
    setup, descriptor = msgspec.msgpack.decode(link.inbox.get(), type=tuple[GrammarSetup, int])
    server = _GrammarServer(link, model_trie(setup), compiler, RunningTenants(descriptor))
    link.send([VocabularyLoaded()])
    decoder = msgspec.msgpack.Decoder(list[GrammarCommand])
    while True:
        for command in decoder.decode(link.inbox.get()):
            server.handle(command)


if __name__ == "__main__":
    run_child(serve_grammars)
