"""The prefix cache of a model with state, which resumes only from snapshots.

The tree's nodes have whole pages of full-attention KV, and snapshots are leaves below them. A
running request has its own state, which starts as a copy of a snapshot. See
docs/design/prefix-cache.md.
"""

from array import array
from itertools import chain

from kvgrove_radix.accounting.accounts import Shortage
from kvgrove_radix.accounting.needs import Need, shortage_of
from kvgrove_radix.accounting.requests import (
    CacheRequest,
    Handle,
    Planned,
    RunningState,
    StateCopy,
    Taken,
)
from kvgrove_radix.cache import PrefixCache, last_hash
from kvgrove_radix.placement import is_due, optional_positions, worth_of
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.hashes import snapshot_mark
from kvgrove_radix.tree.node import OPERATOR, Namespace, Node, Snapshot, Worth
from kvgrove_radix.tree.radix_tree import Match
from kvgrove_radix.tree.removals import Loss
from kvgrove_radix.tree.state import StateSize
from kvgrove_radix.tree.tokens import Tokens, common_tokens


class StatefulCache(PrefixCache):
    """Between `acquire` and `seal`, each chunk goes through `begin_chunk` when it is scheduled."""

    def __init__(
        self,
        capacity_pages: int,
        size: StateSize,
        rules: Rules,
        hash_key: bytes = b"",
        *,
        shares_prefixes: bool = True,
    ) -> None:
        super().__init__(capacity_pages, size.page_tokens, rules, hash_key)
        self.size = size
        self.shares_prefixes = shares_prefixes
        self.pool.needs_snapshots = True
        self.accounts.overshoot_pages = size.largest_snapshot_pages - 1
        self.configure(rules)

    def request_pages(self, tokens: int) -> int:
        return self._pages_for(tokens) + self.size.running_pages(0, tokens)

    def pooled_pages(self, request: CacheRequest, tokens: Tokens, handle: Handle | None) -> int:
        """How many whole KV pages of the tokens the tree has, with or without a snapshot."""
        node, start = (handle.node, handle.tree_tokens) if handle else (self.tree.root, 0)
        match = self.tree.match_through(request.namespaces, tokens, len(tokens), node, start)
        return match.end_tokens // self.page_tokens

    def loss(self, handle: Handle, tokens: Tokens) -> Loss | None:
        return state_of(handle).loss

    # A request's way

    def grow(
        self, handle: Handle, total_tokens: int, *, overrides_shares: bool = False
    ) -> Shortage | None:
        if (kv_pages := self._pages_for(total_tokens) - len(handle.pages)) <= 0:
            return None
        state, size = state_of(handle), self.size
        window_pages = size.blocks(state.position, total_tokens) * size.block_pages
        new_pages = kv_pages + max(window_pages - len(state.window), 0)
        pages = self._more_pages(handle.request, new_pages, overrides_shares)
        if isinstance(pages, Shortage):
            return pages
        handle.pages += pages[:kv_pages]
        state.window.extend(pages[kv_pages:])
        return None

    def begin_chunk(self, handle: Handle, start: int, stop: int) -> list[Taken]:
        """Move the window to `start`, and get pages for the snapshots in [start, stop].

        The step must fill those. A snapshot that finds no room is not taken.
        """
        state = state_of(handle)
        if state.window:
            self._slide_window(handle, start)
        state.position = stop
        if stop > handle.asked_tokens and is_due(state.last_position, stop):
            state.planned[stop] = Planned(Worth.OPTIONAL)
        taken = []
        for position in sorted(each for each in state.planned if each <= stop):
            planned = state.planned.pop(position)
            state.last_position = position
            if pages := self._snapshot_pages(handle.request, position, planned.worth):
                taken.append(Taken(position, planned, pages))
        state.taken += taken
        return taken

    def pages_at(self, handle: Handle, position: int) -> list[int]:
        """The request's own pages that have what a snapshot at this position has, in its order."""
        state, size = state_of(handle), self.size
        page, open_tokens = divmod(position, self.page_tokens)
        first = (size.first_block(position) - state.first_block) * size.block_pages
        window = state.window[first : first + size.blocks(position, position) * size.block_pages]
        return [*handle.pages[page : page + bool(open_tokens)], *state.recurrent, *window]

    def will_snapshot(self, leader: Handle, prompt: Tokens, tokens: Tokens, start: int) -> bool:
        """Whether a running prompt will give `tokens` a snapshot past `start` to resume from.

        If the two part where it has none planned, and it has yet to get there, it plans one.
        """
        if prompt[start : start + 1] != tokens[start : start + 1]:
            return False
        state = state_of(leader)
        stop = common_tokens(prompt[:-1].tobytes(), tokens[:-1].tobytes())
        coming = chain(state.planned.items(), (each[:2] for each in state.taken))
        needed = (position for position, planned in coming if planned.worth is not Worth.OPTIONAL)
        last = max((position for position in needed if position <= stop), default=0)
        if stop > state.position and stop >= max(last, start) + self.page_tokens:
            state.planned[stop] = Planned(worth_of(self.size, stop, start), is_shared=True)
            return True
        return last > start

    def begin_restore(
        self, handle: Handle, tokens: Tokens, position: int, snapshots: tuple[int, ...] = ()
    ) -> None:
        """Let the request resume at a later position, whose KV and state the caller fills in.

        It holds the pages that the tree has up to there. Until `is_filled` is set again, it may
        only publish KV pages, or be released. `snapshots` are earlier positions that stay planned:
        the caller may fill those with `restore_snapshot`, and must call `end_restore`.
        """
        state = state_of(handle)
        state.position, state.first_block = position, self.size.first_block(position)
        state.last_position, state.load, state.is_filled = position, None, False
        state.planned = {
            key: each for key, each in state.planned.items() if key >= position or key in snapshots
        }
        pooled_pages = self.pooled_pages(handle.request, tokens, handle)
        self._store(handle, tokens, min(pooled_pages * self.page_tokens, position))

    def restore_snapshot(self, handle: Handle, position: int) -> list[int]:
        """Pages for a planned snapshot that a restore passes. Empty if there is no room.

        The caller fills them before it publishes as far as that position.
        """
        state = state_of(handle)
        planned = state.planned.pop(position)
        if pages := self._snapshot_pages(handle.request, position, planned.worth):
            state.taken.append(Taken(position, planned, pages))
        return pages

    def end_restore(self, handle: Handle) -> None:
        """Its state has been filled. The earlier snapshots that never came are dropped."""
        state = state_of(handle)
        state.planned = {key: each for key, each in state.planned.items() if key >= state.position}
        state.is_filled = True

    def publish(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        """Also offer the snapshots taken so far. A tenant above its cap does not keep them."""
        has_snapshots = bool(state_of(handle).taken)
        super().publish(handle, tokens, computed_tokens)
        if has_snapshots:
            self.pool.trim_to_limit(handle.request.account)

    def seal(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        if handle.request.stores:
            self._store_all(handle, tokens, computed_tokens, is_preempted=False)
        else:
            self.publish(handle, tokens, computed_tokens)

    def set_aside(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        self._store_all(handle, tokens, computed_tokens, is_preempted=True)

    # Starting

    def _match_through(self, namespaces: tuple[Namespace, ...], tokens: Tokens) -> Match:
        """It ends at the last snapshot, and its node is that one's parent."""
        snapshot = self.tree.last_snapshot(namespaces, tokens, len(tokens) - self.recomputed_tokens)
        if snapshot is None or snapshot.parent is None:
            return Match(self.tree.root, 0, 0)
        return Match(snapshot.parent, len(snapshot.parent.tokens), snapshot.position)

    def _need(self, request: CacheRequest, match: Match, tokens: int) -> Need:
        need = super()._need(request, match, tokens)
        state_pages = self.size.running_pages(match.end_tokens, tokens)
        return need._replace(new_pages=need.new_pages + state_pages)

    def _start(self, request: CacheRequest, match: Match, tokens: Tokens) -> Handle:
        size, start = self.size, match.end_tokens
        handle = self._hold(request, match, tokens)
        state = handle.state = RunningState(start, size.first_block(start), last_position=start)
        edge, namespaces = handle.tree_tokens, request.namespaces
        passed = list(self.tree.snapshots_above(handle.node, edge, namespaces, tokens, start))
        # Making room may evict the snapshot itself, whose pages then keep their content.
        sources = passed[0].pages[:] if passed else []
        matched_tokens = self.explain(handle, tokens)
        self._review(handle, passed)
        is_lasting = bool(passed) and (passed[0].pins > 0 or passed[0].namespace == OPERATOR)
        self._plan(handle, matched_tokens, start + (self.page_tokens if is_lasting else 1))

        kv_pages = self._pages_for(len(tokens)) - len(handle.pages)
        new_pages = kv_pages + size.running_pages(start, len(tokens))
        pages = self.pool.allocate(request.account, new_pages, request.limit_pages)
        handle.pages += pages[:kv_pages]
        state.recurrent.extend(pages[kv_pages : kv_pages + size.recurrent_pages])
        state.window.extend(pages[kv_pages + size.recurrent_pages :])
        if sources:
            state.load = StateCopy(sources, self.pages_at(handle, start))
        return handle

    def explain(self, handle: Handle, tokens: Tokens) -> int:
        """Note why it resumes no later, and return how many of its tokens the tree has KV for."""
        request, state, page_tokens = handle.request, state_of(handle), self.page_tokens
        match = super()._match_through(request.namespaces, tokens)
        runs = [node.hashes[:pages] for node, pages in reversed(self._whole_pages(match))]
        hashes = [0, *chain.from_iterable(runs)]  # of the page before each edge
        matched_tokens = max(match.end_tokens, state.position)
        misses = self._misses(request.namespace, tokens)
        reaches_snapshot = matched_tokens // page_tokens < len(hashes)
        state.loss = misses.loss(matched_tokens, hashes[-1]) if reaches_snapshot else None
        state.miss = misses.snapshot(state.position, matched_tokens, hashes)
        return matched_tokens

    def _review(self, handle: Handle, passed: list[Snapshot]) -> None:
        """Update the snapshots on a new request's path, which are given from the last one up.

        One that it neither names nor shares belongs to an earlier turn, and becomes optional.
        """
        request, state, pool = handle.request, state_of(handle), self.pool
        for snapshot in reversed(passed):
            is_own = snapshot.namespace == request.namespaces[-1]
            is_named = snapshot.position in request.named_positions
            if snapshot is passed[0]:
                snapshot.is_shared |= snapshot.was_resumed
                snapshot.was_resumed = True
                reply = snapshot.reply
                if is_own and not is_named and reply and not (reply.detached or reply.is_shared):
                    pool.set_worth(reply, Worth.OPTIONAL)  # the next turn does not go through it
            if is_named or snapshot.is_shared:
                worth = worth_of(self.size, snapshot.position, state.major_position)
                pool.set_worth(snapshot, max(snapshot.worth, worth))
            elif is_own:
                pool.set_worth(snapshot, Worth.OPTIONAL)
            if is_named:
                state.named.append(snapshot)
            if is_named or snapshot is passed[0]:
                pool.mark_user(snapshot, request.session)
                pool.touch(snapshot)
            if snapshot.worth is Worth.MAJOR:
                state.major_position = snapshot.position

    def _plan(self, handle: Handle, matched_tokens: int, first: int) -> None:
        """Plan the snapshots that it names from `first` on, one where it branches, and fillers.

        A snapshot that closely follows a pinned or published one is not worth its pages.
        """
        request, state = handle.request, state_of(handle)
        if not (request.stores or request.group.id):
            return
        positions = [each for each in request.named_positions if each >= first]
        known = max(each for each in (state.position, *positions) if each <= matched_tokens)
        branch = matched_tokens if matched_tokens >= known + self.page_tokens else None
        for position in sorted([*positions, branch] if branch else positions):
            worth = worth_of(self.size, position, state.major_position)
            state.planned[position] = Planned(worth, is_shared=position == branch)
            if worth is Worth.MAJOR:
                state.major_position = position
        if request.stores:
            between = optional_positions(
                self.size, state.position, handle.asked_tokens, list(state.planned)
            )
            state.planned |= dict.fromkeys(between, Planned(Worth.OPTIONAL))

    # Running

    def _slide_window(self, handle: Handle, start: int) -> None:
        """Use the blocks behind the window for the tokens to come, and free those left over."""
        state, size = state_of(handle), self.size
        passed_pages = (size.first_block(start) - state.first_block) * size.block_pages
        blocks = size.blocks(start, len(handle.pages) * self.page_tokens)
        if passed_pages or blocks * size.block_pages < len(state.window):
            window = state.window[passed_pages:] + state.window[:passed_pages]
            self.pool.free(handle.request.account, window[blocks * size.block_pages :].tolist())
            state.window = window[: blocks * size.block_pages]
            state.first_block = size.first_block(start)

    def _snapshot_pages(self, request: CacheRequest, position: int, worth: Worth) -> list[int]:
        """Empty if there is no room. A snapshot never preempts, and never takes a pin's pages."""
        account, count = request.account, self.size.snapshot_pages(position)
        if worth is Worth.OPTIONAL:
            if not (request.stores and self.pool.make_idle_room(account, count)):
                return []
        elif not (request.stores or request.group.id):
            return []
        if shortage_of(self.pool, request, Need(count), leaves_room=True):
            return []
        return self.pool.allocate(account, count, request.limit_pages)

    # Storing

    def _store(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        state = state_of(handle)
        if self.size.recurrent_pages:  # accepted drafts are computed again
            computed_tokens = min(computed_tokens, state.position)
        super()._store(handle, tokens, computed_tokens - computed_tokens % self.page_tokens)
        while state.taken and state.taken[0].position <= computed_tokens:
            self._add_snapshot(handle, tokens, state.taken.pop(0))

    def _store_all(
        self, handle: Handle, tokens: Tokens, computed_tokens: int, *, is_preempted: bool
    ) -> None:
        """Store all that has been scheduled, and let the request's own state become a snapshot.

        A step in flight cannot be taken back, but it runs before any that could read the result.
        """
        state = state_of(handle)
        position = state.position
        if not self.size.recurrent_pages:
            position = max(position, computed_tokens)
        if not (state.is_filled and 0 < position <= len(tokens)):
            self._store(handle, tokens, computed_tokens if state.is_filled else 0)
            return
        self._store(handle, tokens, position)
        pages = self.pages_at(handle, position)
        given = set(pages)
        if position % self.page_tokens:
            del handle.pages[position // self.page_tokens]
        state.recurrent = array("i")
        state.window = array("i", (page for page in state.window if page not in given))
        state.is_filled = False
        major = (each.position for each in state.named if each.worth is Worth.MAJOR)
        worth = worth_of(self.size, position, max(major, default=0))
        planned = Planned(Worth.MAJOR if is_preempted else worth)
        prompt_end = state.named[-1] if state.named else None
        end = self._add_snapshot(handle, tokens, Taken(position, planned, pages))
        if prompt_end is not None and end is not prompt_end:
            prompt_end.reply = end

    def _add_snapshot(self, handle: Handle, tokens: Tokens, taken: Taken) -> Snapshot | None:
        """Put it in the tree, or renew an equal one. The path reaches the edge before it."""
        request, pool = handle.request, self.pool
        position, planned, pages = taken
        if handle.node.detached:
            pool.free(request.account, pages)
            return None
        edge = position - position % self.page_tokens
        parent = self._node_ending_at(handle, edge)
        found = self.tree.snapshots_above(parent, edge, request.namespaces, tokens, position)
        snapshot = next(found, None)
        if snapshot is not None and snapshot.position == position:
            pool.free(request.account, pages)
            pool.mark_user(snapshot, request.session)
            pool.touch(snapshot)
        else:
            namespace, previous = request.namespaces[-1], last_hash(parent)
            identity = self._hasher.snapshot(namespace, previous, tokens[edge:position])
            hashes = [snapshot_mark(previous) if edge else 0, identity, *[0] * (len(pages) - 2)]
            snapshot = Snapshot(parent, namespace, tokens[edge:position], pages, hashes, position)
            self._adopt(request, parent, snapshot)
            pool.add_snapshot(snapshot)
        pool.set_worth(snapshot, max(snapshot.worth, planned.worth))
        snapshot.is_shared |= planned.is_shared
        if position in request.named_positions:
            state_of(handle).named.append(snapshot)
        return snapshot

    def _node_ending_at(self, handle: Handle, edge: int) -> Node:
        """Split the handle's path at a page edge."""
        start = handle.tree_tokens
        for node in handle.node.path():
            start -= len(node.tokens)
            if start < edge:
                return self.pool.split(node, (edge - start) // self.page_tokens)
        return self.tree.root

    def _let_go(self, handle: Handle) -> None:
        """Its named snapshots count as used now, and the earlier ones outlast the later."""
        super()._let_go(handle)
        state = state_of(handle)
        unstored = (page for taken in state.taken for page in taken.pages)
        self.pool.free(handle.request.account, [*state.recurrent, *state.window, *unstored])
        for snapshot in reversed(state.named):
            if not snapshot.detached:
                self.pool.touch(snapshot)
        handle.state = None

    def _longest_tokens(self, pages: int) -> int:
        return self.size.longest_tokens(pages)


def state_of(handle: Handle) -> RunningState:
    if handle.state is None:
        raise ValueError("the handle has no state")
    return handle.state
