"""Belady's rule: the page that is next asked for latest goes first. It needs the whole trace.

`foresee` finds when each part of each request is next asked for, and the policy evicts by that.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from msgspec import structs

from kvgrove.simulation.outcome import Outcome
from kvgrove.simulation.replay import Replay, Traffic
from kvgrove.simulation.traces.trace import Request, Trace
from kvgrove.simulation.turns import Turn
from kvgrove_radix.accounting.accounts import Accounts
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Node
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, common_tokens

OPTIMAL = "optimal"


class Reuse(NamedTuple):
    """A later request that shares more than any before it does."""

    number: int  # its place in the trace
    symbols: int  # how many it shares


@dataclass(slots=True)
class _Branch:
    symbols: bytes
    number: int  # the first request from now on that asks for all of it
    children: dict[bytes, "_Branch"] = field(default_factory=dict)  # by their first symbol


def foresee(trace: Trace) -> dict[int, list[Reuse]]:
    """For each request by its place in the trace, its reuses in the order in which they come."""
    roots: dict[tuple[str, str] | None, _Branch] = {}
    reuses: dict[int, list[Reuse]] = {}
    for number in reversed(range(len(trace.events))):
        if isinstance(request := trace.events[number], Request):
            symbols = request.symbols()
            # The server's symbols differ from tenant to tenant, but for a published prefix.
            owner = None if trace.symbol_tokens == 1 else (request.tenant, request.salt)
            root = roots.setdefault(owner, _Branch(b"", number))
            reuses[number] = _reuses(root, symbols)
            _ask(root, symbols[: trace.prompt_symbols(request, symbols)], number)
    return reuses


def _reuses(branch: _Branch, symbols: Tokens) -> list[Reuse]:
    shared: dict[int, int] = {}
    start = 0
    while child := branch.children.get(symbols[start : start + 1].tobytes()):
        common = _common(child, symbols, start)
        shared[child.number] = start = start + common
        if common * TOKEN_BYTES < len(child.symbols):
            break
        branch = child
    return list(map(Reuse._make, shared.items()))


def _ask(branch: _Branch, prompt: Tokens, number: int) -> None:
    start = 0
    while first := prompt[start : start + 1].tobytes():
        if (child := branch.children.get(first)) is None:
            branch.children[first] = _Branch(prompt[start:].tobytes(), number)
            return
        common = _common(child, prompt, start)
        if rest := child.symbols[common * TOKEN_BYTES :]:
            child.children = {rest[:TOKEN_BYTES]: _Branch(rest, child.number, child.children)}
            child.symbols = child.symbols[: common * TOKEN_BYTES]
        child.number = number
        branch, start = child, start + common


def _common(branch: _Branch, symbols: Tokens, start: int) -> int:
    ahead = symbols[start : start + len(branch.symbols) // TOKEN_BYTES]
    return common_tokens(ahead.tobytes(), branch.symbols)


def replay_optimal(trace: Trace, capacity_tokens: int, rules: Rules | None = None) -> Outcome:
    """Shares, leases and expiry could only bind the rule, so it has none. Pins and purges hold."""
    events = [
        structs.replace(event, session="", leases=()) if isinstance(event, Request) else event
        for event in trace.events
    ]
    rules = rules or trace.rules
    pin_limits = {
        tenant: Share(max_pinned_tokens=share.max_pinned_tokens)
        for tenant, share in rules.shares.items()
    }
    unbound = Rules(shares=pin_limits, max_pinned_fraction=rules.max_pinned_fraction)
    return _OptimalReplay(replace(trace, events=events), capacity_tokens, unbound).run()


class OptimalPolicy(EvictionPolicy):
    """A node's note is the place in the trace of the latest request that held it."""

    name = OPTIMAL

    def __init__(self, accounts: Accounts, clock: Clock) -> None:
        super().__init__(accounts, clock)
        self.reuses: dict[int, list[Reuse]] = {}
        self._now = 0
        self._entries: dict[Node, int] = {}  # for each idle node, its good entry in the heap
        self._heap: list[tuple[float, int, Node]] = []  # leaves, the latest use first
        self._order = count()
        self._changed: dict[Node, None] = {}
        self._awaiting: dict[float, list[Node]] = defaultdict(list)  # by their next use

    def move_to(self, number: int) -> None:
        """The request at this place in the trace has come."""
        for passed in range(self._now, number + 1):
            # One that only copies a part of a page does not wake its node.
            self._changed.update(dict.fromkeys(self._awaiting.pop(passed, ())))
        self._now = number

    def victim(self) -> Node | None:
        for node in self._changed:
            if node in self._entries and not node.children:
                next_use, _ = self._tail(node)
                self._entries[node] = entry = next(self._order)
                heappush(self._heap, (-next_use, entry, node))
                if next_use < inf:
                    self._awaiting[next_use].append(node)
        self._changed.clear()
        while self._heap:
            _, entry, node = self._heap[0]
            if self._entries.get(node) == entry:
                return node
            heappop(self._heap)
        return None

    def cut_pages(self, leaf: Node) -> int:
        return self._tail(leaf)[1]

    def on_acquire(self, handle: Handle, missed_hashes: Iterator[int]) -> None:
        handle.note = self._now

    def on_release(self, handle: Handle) -> None:
        for node in handle.node.path():
            node.note = handle.note if node.note is None else max(node.note, handle.note)

    def on_idle(self, node: Node) -> None:
        self._entries[node] = -1
        self._changed[node] = None

    def on_split(self, head: Node, tail: Node) -> None:
        self.on_idle(head)

    def on_wake(self, node: Node) -> None:
        del self._entries[node]

    def on_cut(self, leaf: Node, pages: int, evicted: bool) -> None:
        self._changed[leaf if pages < len(leaf.pages) else leaf.parent or leaf] = None

    def _tail(self, leaf: Node) -> tuple[float, int]:
        """When the last page is next asked for, and how many are asked for no sooner."""
        page_symbols = self.accounts.page_tokens
        path_pages = sum(len(node.pages) for node in leaf.path())
        sooner_pages = path_pages - len(leaf.pages)
        for number, symbols in self.reuses.get(leaf.note, ()):
            if number > self._now:
                # A page is not worth keeping for the first few of its tokens.
                pages = -(-(symbols - page_symbols // 8) // page_symbols)
                if pages >= path_pages:
                    return number, path_pages - sooner_pages
                sooner_pages = max(sooner_pages, pages)
        return inf, path_pages - sooner_pages


class _OptimalReplay(Replay):
    """On a trace of blocks the rule is the textbook's: a request is stored, and then the pool is
    brought back to its size, so the request's own blocks may be the ones to go."""

    def __init__(self, trace: Trace, capacity_tokens: int, rules: Rules) -> None:
        lengths = (trace.symbols_for(request.prompt_tokens) for request in trace.requests)
        self._spare_pages = max(lengths, default=0) if trace.symbol_tokens > 1 else 0
        capacity_tokens += self._spare_pages * trace.page_tokens
        super().__init__(Traffic.in_order(trace), capacity_tokens, rules, OptimalPolicy)
        self._pool = self.replicas[0].cache.pool
        assert isinstance(self._pool.policy, OptimalPolicy)
        self._policy = self._pool.policy
        self._policy.reuses = foresee(trace)
        self._numbers = count()  # of the events, which arrive in the trace's order

    def _arrive(self, turn: Turn) -> None:
        event, pool = turn.events[0], self._pool
        if self._spare_pages and isinstance(event, Request):
            account = pool.accounts[event.tenant]
            pool.free(account, pool.allocate(account, self._spare_pages, 0))
        self._policy.move_to(next(self._numbers))
        super()._arrive(turn)
