"""Says why each request missed the cache, from hashes of its tenant's own recent prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from kvgrove.gateway.insight import records
from kvgrove.gateway.insight.miss_report import (
    ADVICE,
    Miss,
    MissCounters,
    MissKind,
    MissReport,
    RepeatCounts,
    RepeatKind,
)
from kvgrove.gateway.insight.records import MissingSnapshot, MissReason, RequestRecord
from kvgrove.gateway.insight.telemetry import RequestObserver
from kvgrove.gateway.preparation.prepare import PreparedPrompt, PreparedRequest
from kvgrove.prompts.comparison.divergence import Divergence, reprinted_reply
from kvgrove.prompts.comparison.fingerprints import Fingerprints, PromptPiece
from kvgrove.prompts.comparison.history import PastPrompt, PromptHistory
from kvgrove.prompts.prefix import common_length
from kvgrove.prompts.tenant_lru import TenantLRU
from kvgrove.protocol import Finish
from kvgrove_radix.tree.removals import Cause as Removal
from kvgrove_radix.tree.tokens import Tokens
from kvgrove_tenants.directory.callers import Caller

_EXPLAINED_PROMPTS = 16  # of one request
_REMEMBERED_CHOICES = 4  # of one prompt
_TENANT_SEGMENTS, _TOTAL_SEGMENTS = 2**14, 2**17
_NEW_SEGMENTS = 1024  # of one prompt
# Two texts often begin with the same few tokens, which are not worth a snapshot.
_SNAPSHOT_TOKENS = 16
_SNAPSHOT_KINDS: dict[Removal | None, MissKind] = {
    None: "snapshot_never_made",
    "evicted": "snapshot_evicted",
    "expired": "snapshot_expired",
    "purged": "snapshot_purged",
}
# What no cache would have had, however large.
_UNAVOIDABLE = ("purged", "snapshot_purged", "not_stored")


class Comparison(NamedTuple):
    reason: Literal["none", "tools_changed", "system_changed", "messages_changed"]
    lost_tokens: int


class Explainer:
    """A `TrafficObserver` that adds to each record why it missed, and how it was rewritten."""

    def __init__(
        self,
        registry: CollectorRegistry,
        caches_prompts: bool,
        forget_tokens: Callable[[str | None], None],
    ) -> None:
        """`forget_tokens` drops the tokenised text of a tenant, or of all."""
        self._memory = _Memory(caches_prompts, MissCounters(registry))
        self._forget_tokens = forget_tokens

    def watch(self, caller: Caller, prepared: PreparedRequest) -> RequestObserver:
        return _ExplainedRequest(self._memory, caller, prepared)

    def purged(self, tenant_id: str | None, session_id: str = "") -> None:
        # Tokenised text is not filed by session, so a session's purge drops all the tenant's.
        self._forget_tokens(tenant_id)
        if not session_id:
            self._memory.purged_at[tenant_id] = self._memory.history.next_serial()

    def forget(self, tenant_id: str) -> None:
        memory = self._memory
        self._forget_tokens(tenant_id)
        memory.history.forget(tenant_id)
        memory.segments.forget(tenant_id)
        memory.counters.forget(tenant_id)
        memory.purged_at.pop(tenant_id, None)
        memory.tenant_ids.discard(tenant_id)

    def report(self, tenant_id: str) -> MissReport:
        return self._memory.counters.report(tenant_id)

    def compare(self, tenant_id: str, request_id: str, earlier_id: str) -> Comparison | None:
        """What an admitted request changed since another. None if that one is not known."""
        history = self._memory.history
        this, that = history.find(tenant_id, request_id), history.find(tenant_id, earlier_id)
        if not this or not that or this.digest.namespace != that.digest.namespace:
            return None
        now, earlier = this.digest, that.digest
        same = common_length(now.prefixes, earlier.prefixes)
        if same == min(len(now.prefixes), len(earlier.prefixes)):
            return Comparison("none", 0)
        lost_tokens = min(now.stops[-1], earlier.stops[-1]) - (now.stops[same - 1] if same else 0)
        if now.tools != earlier.tools:
            return Comparison("tools_changed", lost_tokens)
        if now.system != earlier.system:
            return Comparison("system_changed", lost_tokens)
        return Comparison("messages_changed", lost_tokens)


@dataclass
class _Memory:
    caches_prompts: bool
    counters: MissCounters
    history: PromptHistory = field(default_factory=PromptHistory)
    # The fingerprints of tool sets and tool responses.
    segments: TenantLRU[bool] = field(
        default_factory=lambda: TenantLRU(_TENANT_SEGMENTS, _TOTAL_SEGMENTS)
    )
    purged_at: dict[str | None, int] = field(default_factory=dict)  # in the history's serials
    tenant_ids: set[str] = field(default_factory=set)  # a deleted tenant's requests still settle


class _ExplainedRequest:
    def __init__(self, memory: _Memory, caller: Caller, prepared: PreparedRequest) -> None:
        self._memory, self._tenant_id = memory, caller.tenant_id
        self._choices = prepared.choices_per_prompt
        self._canonical = any(prompt.rendered.canonical for prompt in prepared.prompts)
        chats = [prompt.conversation for prompt in prepared.prompts if prompt.conversation]
        self._dropped_images = sum(each.dropped_images for chat in chats for each in chat.messages)
        self._prompts = [_Prompt(memory, caller, p) for p in prepared.prompts[:_EXPLAINED_PROMPTS]]

    def admitted(self, record: RequestRecord) -> None:
        self._record = record
        record.canonical_tools = self._canonical
        record.dropped_images = self._dropped_images
        self._memory.tenant_ids.add(self._tenant_id)
        for prompt in self._prompts:
            prompt.remember(record.id)

    def settled(self, finishes: Sequence[Finish], outputs: Sequence[Tokens]) -> None:
        use = self._record.cache
        if use is None or self._tenant_id not in self._memory.tenant_ids:
            return
        leaders = records.leaders(finishes, self._choices)
        blended_tokens = min(sum(each.blended_tokens for each in leaders), use.computed_tokens)
        use = replace(
            use, computed_tokens=use.computed_tokens - blended_tokens, blended_tokens=blended_tokens
        )
        misses: list[Miss] = []
        appended: list[bool] = []
        avoidable_tokens = 0
        for index, (prompt, finish) in enumerate(zip(self._prompts, leaders, strict=False)):
            prompt.note_storage(finish)
            prompt.note_replies(outputs[index * self._choices : (index + 1) * self._choices])
            # One that was never scheduled met no cache.
            if finish.cached_tokens or finish.computed_tokens:
                absences = list(prompt.absences(finish))
                misses += [*absences, *prompt.changes(finish)]
                lost = (each.lost_tokens for each in absences if each.cause not in _UNAVOIDABLE)
                avoidable_tokens += min(sum(lost), finish.computed_tokens)
                appended.append(prompt.only_appends(finish))
                prompt.count_repeats(finish)
        use = replace(
            use,
            missing_snapshot=_missing_snapshot(leaders),
            avoidable_tokens=min(avoidable_tokens, use.computed_tokens),
            recomputed_tokens=sum(each.recomputed_tokens for each in finishes),
        )
        self._memory.counters.add_prefill(self._tenant_id, use)
        if misses:
            worst = max(misses, key=lambda miss: miss.lost_tokens)
            reason, remedy = ADVICE[worst.cause]
            use = replace(
                use,
                miss_reason=reason,
                diverged_at=worst.diverged_at,
                diverged_at_token=worst.token_offset,
                lost_tokens=worst.lost_tokens,
                remedy=remedy,
            )
        elif appended:
            plain: MissReason = "none" if all(appended) else "first_seen"
            use = replace(use, miss_reason=plain)
        if use.miss_reason is not None:
            self._memory.counters.add_misses(self._tenant_id, use.miss_reason, misses)
        self._record.cache = use


class _Prompt:
    """One prompt of a request, set against the history as it stood on its arrival."""

    def __init__(self, memory: _Memory, caller: Caller, prompt: PreparedPrompt) -> None:
        self._memory, self._tenant_id = memory, caller.tenant_id
        self._stores, self._route = prompt.caching.store, prompt.route
        self._now = Fingerprints(
            prompt.conversation,
            prompt.rendered,
            caller.prompt_hash_key,
            prompt.caching.namespace(caller.tenant_id),
            caller.config.canonical_tools,
        )
        self._relatives = memory.history.relatives(caller.tenant_id, self._now)
        holder = self._relatives.holder
        self._holder_stored = None if holder is None else holder.stored
        self._entry: PastPrompt | None = None
        self._new_segments: dict[int, None] = {}
        self._repeats: list[tuple[RepeatKind, list[PromptPiece]]] = []
        for kind, fingerprint, pieces in self._segments():
            seen = memory.segments.get(caller.tenant_id, fingerprint)
            if seen or fingerprint in self._new_segments:
                self._repeats.append((kind, pieces))
            else:
                self._new_segments[fingerprint] = None

    def remember(self, request_id: str) -> None:
        memory, fork = self._memory, self._relatives.fork
        self._entry = memory.history.add(self._tenant_id, request_id, self._now, fork, self._stores)
        memory.segments.put(self._tenant_id, list(self._new_segments)[-_NEW_SEGMENTS:], True)

    def note_storage(self, finish: Finish) -> None:
        if self._entry is not None:
            whole = finish.cached_tokens + finish.computed_tokens >= self._now.tokens
            self._entry.stored = finish.stored and whole

    def note_replies(self, outputs: Sequence[Tokens]) -> None:
        if self._entry is not None and self._now.roles:
            endings = (self._now.reply_ending(each) for each in outputs[:_REMEMBERED_CHOICES])
            self._entry.replies = tuple(endings)

    def absences(self, finish: Finish) -> Iterator[Miss]:
        """What matched and had no snapshot, and then what the cache once had or could have had."""
        cached_tokens, matched_tokens = finish.cached_tokens, _matched_tokens(finish)
        if (miss := finish.snapshot_miss) is not None and (
            miss.cause is not None or matched_tokens - cached_tokens >= _SNAPSHOT_TOKENS
        ):
            yield self._miss(_SNAPSHOT_KINDS[miss.cause], cached_tokens, matched_tokens)
        if (cause := self._absence(finish)) is not None:
            yield self._miss(cause, matched_tokens, self._found_tokens(finish))

    def changes(self, finish: Finish) -> Iterator[Miss]:
        """What the costliest change put out of reach."""
        found_tokens = self._found_tokens(finish)
        if self._memory.caches_prompts:
            contrasts = self._relatives.contrasts
            divergences = [each.divergence(found_tokens) for each in contrasts]
            divergences.append(self._reprinted_reply(found_tokens))
            if worst := max(filter(None, divergences), key=lambda d: d.lost_tokens, default=None):
                yield Miss(*worst)

    def only_appends(self, finish: Finish) -> bool:
        """The cache itself shows this, if the turn before is no longer in the history."""
        now, matched_tokens = self._now, _matched_tokens(finish)
        if self._relatives.extends or matched_tokens >= now.pieces[-1].stop - 1:
            return True
        replies = [index for index, piece in enumerate(now.pieces) if piece.role == "assistant"]
        return any(replies) and matched_tokens >= now.pieces[replies[-1] - 1].stop

    def count_repeats(self, finish: Finish) -> None:
        found_tokens = self._found_tokens(finish)
        ran_tokens = finish.cached_tokens + finish.computed_tokens
        counts: dict[RepeatKind, RepeatCounts] = {
            "tool_set": RepeatCounts(),
            "tool_response": RepeatCounts(),
        }
        for kind, pieces in self._repeats:
            counts[kind].count += 1
            counts[kind].reused_tokens += _tokens_within(pieces, 0, finish.cached_tokens)
            counts[kind].recomputed_tokens += _tokens_within(pieces, found_tokens, ran_tokens)
        responses = counts["tool_response"]
        responses.blended_tokens = finish.blended_tokens
        responses.recomputed_tokens = max(responses.recomputed_tokens - finish.blended_tokens, 0)
        for kind, each in counts.items():
            self._memory.counters.add_repeats(self._tenant_id, kind, each)

    def _miss(self, cause: MissKind, start: int, stop: int) -> Miss:
        pieces = self._now.pieces
        piece = next((each for each in pieces if each.stop > start), pieces[-1])
        return Miss(cause, piece.name, start, stop - start)

    def _reprinted_reply(self, found_tokens: int) -> Divergence | None:
        earlier = self._relatives.previous_turn
        if earlier is None or not earlier.stored or not earlier.replies:
            return None
        return reprinted_reply(self._now, earlier.digest, earlier.replies, found_tokens)

    def _found_tokens(self, finish: Finish) -> int:
        """What a cache that keeps everything would have found. It never gives the last token."""
        found_tokens = max(_once_here_tokens(finish), self._route.elsewhere_tokens.start)
        if self._holder_stored is None:
            return found_tokens
        return max(found_tokens, min(self._relatives.known_tokens, self._now.tokens - 1))

    def _absence(self, finish: Finish) -> MissKind | None:
        if not self._memory.caches_prompts:
            return "cache_off"
        elsewhere_tokens = self._route.elsewhere_tokens
        if elsewhere_tokens.start > _once_here_tokens(finish):
            return "other_replica"
        matched_tokens = _matched_tokens(finish)
        if finish.loss is not None and _once_here_tokens(finish) > matched_tokens:
            return finish.loss.cause
        holder = self._relatives.holder
        if holder is None or self._found_tokens(finish) <= matched_tokens:
            return None
        if not self._holder_stored:
            return "not_stored"
        # The worker remembers removals only for a while.
        purged_at = max(self._memory.purged_at.get(each, 0) for each in (self._tenant_id, None))
        if purged_at > holder.serial:
            return "purged"
        return "other_replica" if self._found_tokens(finish) in elsewhere_tokens else "evicted"

    def _segments(self) -> Iterator[tuple[RepeatKind, int, list[PromptPiece]]]:
        pieces, digest = self._now.pieces, self._now.digest
        if digest.tools:
            yield "tool_set", digest.tool_set, [each for each in pieces if each.part == "tools"]
        for piece in pieces:
            if piece.role == "tool":
                yield "tool_response", digest.dialogue[piece.place], [piece]


def _matched_tokens(finish: Finish) -> int:
    """What the tree had of the prompt. A model that has state may have resumed before its end."""
    return finish.snapshot_miss.matched_tokens if finish.snapshot_miss else finish.cached_tokens


def _once_here_tokens(finish: Finish) -> int:
    lost_tokens = finish.loss.tokens if finish.loss else 0
    return max(finish.cached_tokens + lost_tokens, _matched_tokens(finish))


def _missing_snapshot(finishes: Sequence[Finish]) -> MissingSnapshot | None:
    """The costliest of a request's prompts."""
    missing = (
        MissingSnapshot(miss.matched_tokens, finish.cached_tokens, miss.cause or "never_made")
        for finish in finishes
        if (miss := finish.snapshot_miss) is not None
    )
    return max(missing, key=lambda each: each.matched_tokens - each.resumed_tokens, default=None)


def _tokens_within(pieces: list[PromptPiece], start: int, stop: int) -> int:
    return sum(max(min(piece.stop, stop) - max(piece.start, start), 0) for piece in pieces)
