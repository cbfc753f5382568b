"""Keeps reserves, and evicts the page with the least expected reuse while that beats LRU."""

from collections.abc import Iterator
from itertools import chain
from typing import cast

from kvgrove_radix.accounting.accounts import Accounts, PageAccount
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.policies.adaptive.contest import Shadow, Verdict
from kvgrove_radix.policies.adaptive.curves import Curve, Learner
from kvgrove_radix.policies.adaptive.history import History, Run
from kvgrove_radix.policies.adaptive.ranking import Ranking
from kvgrove_radix.policies.adaptive.visit import Visit
from kvgrove_radix.policies.elastic import ElasticPolicy
from kvgrove_radix.tree.node import OPERATOR, Node, Snapshot, State


class AdaptivePolicy(ElasticPolicy):
    """Both orders are always kept up, so changing between them costs nothing.

    A note is the `Visit` of the last request that used the node. Published nodes and those that
    were cached before the policy took over have none, and lose worth with age alone.
    """

    name = "adaptive"
    protects_recent = False  # what it learns says better which pages a tenant wants

    def __init__(self, accounts: Accounts, clock: Clock) -> None:
        super().__init__(accounts, clock)
        self.verdict = Verdict()
        self.history = history = History(accounts.capacity_pages, self._forget)
        self._by_age = Curve()
        self._learners: dict[PageAccount, Learner] = {}
        self._leaves = Ranking[Node](clock, history.band_ends)
        self._shadows = Shadow(clock, history), Shadow(clock, history, self._by_age)
        self._fixed_pages: dict[PageAccount, int] = {}
        self._all_fixed_pages = 0

    # Choosing

    def victim(self) -> Node | None:
        return self._leaves.least() if self.verdict.trusts_learning else super().victim()

    def own_victim(self, account: PageAccount) -> Node:
        if self.verdict.trusts_learning:
            return self._leaves.least_of(account)
        return super().own_victim(account)

    def cut_pages(self, leaf: Node) -> int:
        if leaf.note is None or not self.verdict.trusts_learning:
            return len(leaf.pages)
        depth, visit = _depth(leaf), cast(Visit, leaf.note)
        return min(depth - visit.stretch_before(depth).start, len(leaf.pages))

    # Following the tree

    def on_account(self, account: PageAccount) -> None:
        super().on_account(account)
        self._leaves.shelter(account, not account.spare_pages)
        for shadow in self._shadows:
            shadow.review(account)
        self._all_fixed_pages += account.fixed_pages - self._fixed_pages.pop(account, 0)
        if account.fixed_pages:
            self._fixed_pages[account] = account.fixed_pages

    def on_idle(self, node: Node) -> None:
        if isinstance(node, Snapshot):  # it is worth what the last page before it is
            assert node.parent is not None
            node.note = node.parent.note
            self._rank(node, _depth(node.parent))
        elif not node.children:
            self._rank(node, _depth(node))

    def on_wake(self, node: Node) -> None:
        self._leaves.discard(node)
        if not node.pages and node.parent is not None and node.parent.state is State.IDLE:
            self.on_idle(node.parent)

    def on_cut(self, leaf: Node, pages: int, evicted: bool) -> None:
        if leaf.note is not None and pages < len(leaf.pages):
            depth = _depth(leaf)
            if depth - pages <= leaf.note.stretch_before(depth).start:
                self._leaves.discard(leaf)
                self._rank(leaf, depth - pages)

    def _rank(self, leaf: Node, depth: int) -> None:
        account, curve = self.accounts[leaf.namespace.tenant_id], self._by_age
        if leaf.note is not None:
            curve = self._learner(account).curve(leaf.note.stretch_before(depth).kind)
        self._leaves.add(leaf, account, curve, leaf.rested_tick)

    # Learning

    def on_acquire(self, handle: Handle, missed_hashes: Iterator[int]) -> None:
        account, cached_pages = handle.request.account, len(handle.pages)
        prompt_pages = self._prompt_pages(handle)
        self.history.age(self.clock.ticks)
        reuses = self.history.take(chain(_hashes(handle.node), missed_hashes), cached_pages)
        last, known = handle.node.note, cached_pages
        if reuses and reuses[-1].depth >= known:
            last, known = reuses[-1].run.visit, min(reuses[-1].depth, prompt_pages)
        handle.note = Visit.after(last, known, prompt_pages)

        learnt_hits, lru_hits = (shadow.take(reuses) for shadow in self._shadows)
        self.verdict.count((learnt_hits - lru_hits) * account.share.weight)
        # The fixed pages are as they were before this request, which may share some of them.
        asked_pages = prompt_pages - sum(
            len(node.pages) for node in handle.node.path() if node.holds > 1 or node.pins
        )
        own_room_pages = account.limit_pages - self._fixed_pages.get(account, 0) - asked_pages
        room_pages = self.accounts.capacity_pages - self._all_fixed_pages - asked_pages
        for shadow in self._shadows:
            shadow.trim(account, own_room_pages, room_pages)

    def on_release(self, handle: Handle) -> None:
        visit, history = handle.note, self.history
        if not isinstance(visit, Visit):
            visit = Visit.after(None, 0, self._prompt_pages(handle))
        hashes = _hashes(handle.node)
        published_pages = end = len(hashes)
        for node in handle.node.path():
            if node.namespace != OPERATOR:
                node.note = visit
                published_pages -= len(node.pages)

        # Requests that ran beside it may have left the same pages.
        history.age(self.clock.ticks)
        reuses = history.take(hashes, len(hashes))
        for shadow in self._shadows:
            shadow.take(reuses)
        while end > published_pages:
            start, kind = visit.stretch_before(end)
            if sample := history.sample(hashes[max(start, published_pages) : end]):
                learner, pages = self._learner(handle.request.account), len(sample)
                curve = learner.curve(kind)
                run = Run(learner, curve, visit, end, self.clock.ticks, sample, pages, pages)
                for shadow in self._shadows:
                    shadow.add(run)
                history.add(run)
            end = start

    def _forget(self, run: Run) -> None:
        for shadow in self._shadows:
            shadow.forget(run)

    def _learner(self, account: PageAccount) -> Learner:
        if (learner := self._learners.get(account)) is None:
            if len(self._learners) > 2 * len(self.accounts.by_tenant):
                self._learners = {
                    each: kept for each, kept in self._learners.items() if not each.forgotten
                }
            learner = self._learners[account] = Learner(account, self._by_age)
        return learner

    def _prompt_pages(self, handle: Handle) -> int:
        return -(-handle.asked_tokens // self.accounts.page_tokens)


def _depth(end: Node) -> int:
    return sum(len(node.pages) for node in end.path())


def _hashes(end: Node) -> list[int]:
    return list(chain.from_iterable(node.hashes for node in reversed(list(end.path()))))
