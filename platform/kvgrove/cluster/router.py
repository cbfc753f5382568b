"""Chooses the replica for a prompt. It works on integers, and has no clock and no I/O.

It knows a prompt as chains of page hashes (see `chains.py`), and a replica by what its worker
reports and by what has been sent to it since. It keeps nothing by tenant. Costs are in tokens that
have to be computed.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cachetools import LRUCache

from kvgrove.protocol import Report
from kvgrove_radix.tree.hashes import snapshot_mark

Chain = Sequence[int]
Policy = Literal["cache_aware", "round_robin"]

# What a replica's load costs a newcomer. Short prompts overtake long ones, so tokens that wait
# there count for less than its own.
_TOKENS_PER_SEQUENCE = 128
_TOKENS_PER_SESSION = 128
_WAITING_TOKENS_PER_TOKEN = 4
# A prefix that many prompts branch from would keep them all on one replica while other pools stand
# empty. It is copied once its replica has taken this many times the mean of new tokens, and this
# many times what the copy costs.
_FORKS = 4
_CROWDED = 1.25
_PAYBACK = 8
_SESSIONS = 2**17
# A prompt stays on its decode replica if a prefill replica would compute over this many times as
# much before its first token: that one is far behind, or lacks a long history.
_REMOTE_WORK_FACTOR = 3


@dataclass(eq=False, slots=True)
class _ReplicaView:
    name: str
    pages: set[int]
    has_state: bool  # its model resumes only from snapshots
    coming_pages: set[int] = field(default_factory=set)  # of prompts that are being computed
    forks: dict[int, int] = field(default_factory=dict)  # how many matches have ended at a page
    sequences: int = 0
    foreign_sequences: int = 0  # other gateways'
    resident_sessions: int = 0
    waiting_tokens: int = 0
    recent_tokens: int = 0  # computed here lately
    last_routed: int = 0

    def load(self) -> int:
        sequences = self.sequences + self.foreign_sequences
        return sequences * _TOKENS_PER_SEQUENCE + self.waiting_tokens // _WAITING_TOKENS_PER_TOKEN

    def session_load(self) -> int:
        return self.resident_sessions * _TOKENS_PER_SESSION

    def match(self, chains: Sequence[Chain]) -> tuple[int, Chain]:
        """The most pages of any chain. A cache that has a page has all before it."""
        pages, coming = self.pages, self.coming_pages
        best: tuple[int, Chain] = 0, chains[0] if chains else ()
        for chain in chains:
            if len(chain) > best[0] and (chain[best[0]] in pages or chain[best[0]] in coming):
                found = bisect_left(chain, True, key=lambda h: h not in pages and h not in coming)
                if self.has_state:
                    found = self._resumable_pages(chain, found)
                if found > best[0]:
                    best = found, chain
        return best

    def _resumable_pages(self, chain: Chain, pages: int) -> int:
        """Up to the last snapshot. A prompt that is being computed takes one for its followers."""
        for stop in range(pages, 0, -1):
            if chain[stop - 1] in self.coming_pages or snapshot_mark(chain[stop - 1]) in self.pages:
                return stop
        return 0


class RouteChoice(NamedTuple):
    replica: str
    cached_pages: int
    elsewhere_pages: int  # the most that any other replica has


@dataclass(eq=False, slots=True)
class Reservation:
    """A sequence's part of a replica's load."""

    view: _ReplicaView
    waiting_tokens: int
    coming_pages: Chain


class Router:
    """A view of each replica's pages and load. Only `holds` is safe in another thread."""

    def __init__(self, page_tokens: int, policy: Policy = "cache_aware") -> None:
        self.policy = policy
        self._page_tokens = page_tokens
        self._views: dict[str, _ReplicaView] = {}
        self._sessions: LRUCache[int, str] = LRUCache(_SESSIONS)  # each one's replica
        self._routed = 0

    def reset(self, name: str, pages: Iterable[int] = (), *, has_state: bool = False) -> None:
        """A replica joins, or has lost its worker. It now has these pages and no load."""
        self._views = self._views | {name: _ReplicaView(name, set(pages), has_state)}

    def report(self, name: str, report: Report) -> None:
        """Take in what a worker says of itself. Its sequences are those of all gateways."""
        view = self._views[name]
        view.foreign_sequences = max(report.sequences - view.sequences, 0)
        view.resident_sessions = report.sessions
        for page_hash in report.removed:
            view.pages.discard(page_hash)
            view.forks.pop(page_hash, None)
        view.pages.update(report.stored)

    def holds(self, page_hash: int) -> bool:
        return any(page_hash in view.pages for view in self._views.values())

    def choose(
        self, names: Sequence[str], chains: Sequence[Chain], session: int = 0
    ) -> RouteChoice:
        """One of `names`, which must not be empty. Changes nothing. 0 is no session."""
        matches = {name: view.match(chains) for name, view in self._views.items()}
        views = [self._views[name] for name in names]
        if self.policy == "round_robin":
            name = min(views, key=lambda view: view.last_routed).name
        elif (name := self._sessions.get(session, "")) not in names:
            name = self._best(views, matches).name
        cached_pages, _ = matches.pop(name)
        return RouteChoice(
            name, cached_pages, max((each for each, _ in matches.values()), default=0)
        )

    def choose_prefill(
        self,
        names: Sequence[str],
        decode: str,
        chains: Sequence[Chain],
        prompt_tokens: int,
        least_tokens: int,
    ) -> str | None:
        """One of the prefill replicas `names`, or None if the decode replica is to compute it.

        Changes nothing. `least_tokens` must be uncached on the decode replica.
        """
        view = self._views[decode]
        uncached_tokens = prompt_tokens - view.match(chains)[0] * self._page_tokens
        if not names or uncached_tokens < least_tokens:
            return None
        name, pages, _ = self.choose(names, chains)
        local_tokens = view.waiting_tokens + uncached_tokens
        remote_tokens = self._views[name].waiting_tokens + prompt_tokens - pages * self._page_tokens
        return name if remote_tokens <= _REMOTE_WORK_FACTOR * local_tokens else None

    def reserve(
        self,
        name: str,
        chains: Sequence[Chain],
        prompt_tokens: int,
        session: int = 0,
        stores: bool = True,
    ) -> Reservation:
        """Count a sequence in. Call `computed` at its first token, and `release` at its end."""
        view = self._views[name]
        pages, chain = view.match(chains)
        new_tokens = prompt_tokens - pages * self._page_tokens
        reservation = Reservation(view, new_tokens, chain[pages:] if stores else ())
        view.sequences += 1
        view.waiting_tokens += new_tokens
        view.coming_pages.update(reservation.coming_pages)
        if 0 < pages < len(chain) and (last := chain[pages - 1]) in view.pages:
            view.forks[last] = view.forks.get(last, 0) + 1
        self._routed += 1
        view.last_routed = self._routed
        view.recent_tokens += new_tokens
        if view.recent_tokens > 2 * (len(view.pages) * self._page_tokens + prompt_tokens):
            for each in self._views.values():
                each.recent_tokens //= 2
        if session:
            self._sessions[session] = name
        return reservation

    def offloaded(self, reservation: Reservation) -> None:
        """A prefill replica computes the prompt. Its pages are still coming here."""
        reservation.view.waiting_tokens -= reservation.waiting_tokens
        reservation.waiting_tokens = 0

    def computed(self, reservation: Reservation) -> None:
        """From now on the worker's reports speak for the prompt's pages."""
        self.offloaded(reservation)
        reservation.view.coming_pages.difference_update(reservation.coming_pages)
        reservation.coming_pages = ()

    def release(self, reservation: Reservation) -> None:
        self.computed(reservation)
        reservation.view.sequences -= 1

    def _best(
        self, views: list[_ReplicaView], matches: dict[str, tuple[int, Chain]]
    ) -> _ReplicaView:
        """Resident sessions are load too, but never cost a prompt any of its hit."""

        def cost(view: _ReplicaView) -> int:
            return view.load() - matches[view.name][0] * self._page_tokens

        best = _cheapest(views, cost)
        pages, chain = matches[best.name]
        if self._is_crowded(best, views, pages, chain):
            return _cheapest(views, lambda view: view.load() + view.session_load())
        as_good = [view for view in views if matches[view.name][0] >= pages]
        return _cheapest(as_good, lambda view: cost(view) + view.session_load())

    def _is_crowded(
        self, view: _ReplicaView, views: list[_ReplicaView], pages: int, chain: Chain
    ) -> bool:
        if not pages or view.forks.get(chain[pages - 1], 0) < _FORKS:
            return False
        mean_tokens = sum(each.recent_tokens for each in views) / len(views)
        worth_tokens = max(_CROWDED * mean_tokens, _PAYBACK * pages * self._page_tokens)
        return view.recent_tokens > worth_tokens


def _cheapest(views: list[_ReplicaView], cost: Callable[[_ReplicaView], int]) -> _ReplicaView:
    """Among equals, the one whose cache has had the least to make room for."""
    return min(views, key=lambda view: (cost(view), view.recent_tokens))
