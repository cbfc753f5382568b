"""The sequences whose prompts a prefill replica computes, and where their KV goes as it comes.

Such a sequence has been admitted, so it holds a slot and pages for its whole prompt under the rules
that share those among tenants. It gets no tokens in a step until all but its last token have KV.
"""

from dataclasses import dataclass, field

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.protocol import PageRun
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache, state_of
from kvgrove_radix.tree.node import Worth


@dataclass(slots=True, eq=False)
class RemotePrefill:
    """One sequence that waits for KV. Its pages come first, then its snapshots, then its state."""

    sequence: Sequence
    handle: Handle
    start: int  # how many of its tokens had KV here
    first_page: int  # that it lacks
    snapshots: tuple[int, ...]  # the positions before the last token at which it would keep one
    moved_tokens: int = 0  # past `start`, that it no longer has to compute
    found_tokens: int = 0  # the prefix that the prefill replica had cached
    computed_tokens: int = 0  # the part of `moved_tokens` past that prefix
    snapshot_pages: list[int] = field(default_factory=list)  # of the one that is coming
    has_failed: bool = False

    @property
    def stop(self) -> int:
        """The last token is computed here: its logits are what the request came for."""
        return self.sequence.prompt_tokens - 1

    @property
    def is_waiting(self) -> bool:
        """False once it has all, has given up, or its sequence has ended or been preempted."""
        is_complete = self.start + self.moved_tokens == self.stop
        return not (is_complete or self.has_failed) and self.sequence.handle is self.handle


class RemotePrefills:
    """For each run of pages that comes, call `targets`, fill those, and call `filled`."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._begun: list[RemotePrefill] = []
        self._failures: list[RemotePrefill] = []

    def begin(self, sequence: Sequence) -> bool:
        """Called before each chunk. Returns true if the sequence is `restoring`, and must wait.

        A sequence is considered once. After a preemption it computes its prompt itself.
        """
        if not (least_tokens := sequence.remote_prefill_tokens):
            return False
        sequence.remote_prefill_tokens = 0
        cache, handle = self._cache, sequence.handle
        assert handle is not None
        start, stop = sequence.computed_tokens, sequence.prompt_tokens - 1
        if sequence.pending_tokens < least_tokens or stop <= start:
            return False
        sequence.restoring = True
        snapshots: tuple[int, ...] = ()
        if isinstance(cache, StatefulCache):
            planned = state_of(handle).planned.items()
            needed = (position for position, each in planned if each.worth is not Worth.OPTIONAL)
            snapshots = tuple(sorted(position for position in needed if start < position < stop))
            cache.begin_restore(handle, sequence.tokens, stop, snapshots)
            sequence.update_page_table(handle.pages, 0)
        else:
            # A page that matched in part comes whole.
            sequence.computed_tokens = sequence.scheduled_tokens = handle.tree_tokens
        first_page = handle.tree_tokens // cache.page_tokens
        self._begun.append(RemotePrefill(sequence, handle, start, first_page, snapshots))
        return True

    def take_begun(self) -> list[RemotePrefill]:
        """Those for which no prefill replica has been asked yet."""
        begun, self._begun = self._begun, []
        return [each for each in begun if each.is_waiting]

    def take_failures(self) -> list[Sequence]:
        """The running sequences that have been left without a state. Preempt them."""
        failures, self._failures = self._failures, []
        return [each.sequence for each in failures if each.sequence.handle is each.handle]

    def targets(self, prefill: RemotePrefill, run: PageRun) -> list[int]:
        """The pages to fill with a run. Empty for a snapshot that finds no room."""
        cache, handle = self._cache, prefill.handle
        pages = handle.pages
        if run.position and isinstance(cache, StatefulCache):
            if run.position == prefill.stop:
                pages = cache.pages_at(handle, run.position)
            else:
                if not run.first_page:
                    prefill.snapshot_pages = cache.restore_snapshot(handle, run.position)
                pages = prefill.snapshot_pages
        return pages[run.first_page : run.stop_page]

    def filled(self, prefill: RemotePrefill, run: PageRun, found_tokens: int) -> None:
        """Offer what has come for reuse, and let the sequence run if that was all.

        `found_tokens` is the prefix that the prefill replica had cached.
        """
        cache, sequence = self._cache, prefill.sequence
        prefill.found_tokens = found_tokens
        if not run.position:
            tokens = min(run.stop_page * cache.page_tokens, prefill.stop)
            self._publish(prefill, tokens)
            if isinstance(cache, StatefulCache):
                return  # KV is of no use without the state behind it
        else:
            assert isinstance(cache, StatefulCache)
            tokens = run.position
            if run.stop_page < cache.size.snapshot_pages(tokens):
                return
            if tokens < prefill.stop:
                self._publish(prefill, tokens)
                _count_moved(prefill, tokens)
                return
            cache.end_restore(prefill.handle)
        _count_moved(prefill, tokens)
        sequence.computed_tokens = sequence.scheduled_tokens = tokens
        if tokens == prefill.stop:
            sequence.restoring = False

    def give_up(self, prefill: RemotePrefill) -> None:
        """No more will come, so the sequence computes the rest itself."""
        if not prefill.is_waiting:
            return
        prefill.has_failed = True
        if prefill.handle.state is None:
            prefill.sequence.restoring = False
        else:
            self._failures.append(prefill)

    def _publish(self, prefill: RemotePrefill, tokens: int) -> None:
        sequence, handle = prefill.sequence, prefill.handle
        settled_pages = handle.tree_tokens // self._cache.page_tokens
        self._cache.publish(handle, sequence.tokens, tokens)
        sequence.update_page_table(handle.pages, settled_pages)


def _count_moved(prefill: RemotePrefill, tokens: int) -> None:
    """The sequence's first `tokens` have KV. The prefill replica's hit and work count as its."""
    sequence, cached_tokens = prefill.sequence, min(prefill.found_tokens, tokens)
    computed_tokens = max(tokens - max(prefill.start, cached_tokens), 0)
    sequence.forward_tokens += computed_tokens - prefill.computed_tokens
    sequence.reached_tokens = max(sequence.reached_tokens, tokens)
    prefill.moved_tokens = max(tokens - prefill.start, 0)
    prefill.computed_tokens = computed_tokens
    _extend_hit(sequence, cached_tokens)


def _extend_hit(sequence: Sequence, cached_tokens: int) -> None:
    """Count so many tokens as cached, and report as missed only what lies past them."""
    if (new_tokens := cached_tokens - (sequence.cached_tokens or 0)) <= 0:
        return
    sequence.cached_tokens = cached_tokens
    if sequence.counts_hits:
        sequence.account.hit_tokens += new_tokens
    if (loss := sequence.loss) is not None:
        lost_tokens = loss.tokens - new_tokens
        sequence.loss = loss._replace(tokens=lost_tokens) if lost_tokens > 0 else None
    if (miss := sequence.snapshot_miss) is not None and miss.matched_tokens <= cached_tokens:
        sequence.snapshot_miss = None
