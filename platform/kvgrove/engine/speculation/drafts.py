"""Which sequences get a draft in a step of decodes, and how long it is.

A draft stays inside the page that its sequence is filling. So it takes no memory, and can neither
evict, preempt nor pass a cap.

Under overlap the next step is planned before anyone knows how much of a draft was accepted. Either
the sequences with drafts *sit out* that step, which costs each a token, or the host *waits* for
this one before it plans, which leaves the device idle. Each step takes the faster way.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import itemgetter

from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.speculation.searches import Guess, Searches

LONGEST_DRAFT_TOKENS = 15
# Probabilities and costs are estimates, so a token less likely than this is never drafted.
LEAST_CHANCE = 0.2
# Under overlap, drafts may raise no tenant's expected time for a token by more than this factor.
MOST_SLOWDOWN = 1.1
# Of a step's time, what searches may take: for the promising sequences, and again for the others.
_SEARCH_FRACTION = 0.2
# Under overlap those others get only what the sequences leave of the host's spare time.
_SPARE_HOST_SECONDS = 1e-3
_SEQUENCE_HOST_SECONDS = 4e-6
_LEAST_SEARCH_SECONDS = 1e-4


@dataclass(slots=True)
class _Draft:
    token_ids: list[int] = field(default_factory=list)
    accepted_tokens: float = 0.0  # expected
    seconds: float = 0.0  # that its rows add to the step


class _Step:
    """A step of decodes as drafts are added to it, with its expected tokens and time."""

    def __init__(self, decodes: Counter[str], seconds: float, lost_tokens: int) -> None:
        """`decodes` is by tenant id. A sequence with a draft loses `lost_tokens` to sitting out."""
        self.drafts: dict[Sequence, _Draft] = {}
        self.rows = decodes.total()
        self.tokens = float(self.rows)
        self.seconds = seconds
        self._decodes = decodes
        self._plain_seconds = seconds
        self._plain_rate = self.rows / seconds if seconds else 0.0
        self._lost_tokens = lost_tokens
        self._speed_ups = dict.fromkeys(decodes, 1.0)

    def add(self, guess: Guess, seconds: float) -> None:
        probability, sequence, token_id = guess
        if (draft := self.drafts.get(sequence)) is None:
            draft = self.drafts[sequence] = _Draft()
        draft.token_ids.append(token_id)
        draft.accepted_tokens += probability
        draft.seconds += seconds
        self.rows += 1
        self.seconds += seconds
        if (gain := min(probability, draft.accepted_tokens - self._lost_tokens)) > 0:
            tenant_id = sequence.namespace.tenant_id
            self.tokens += gain
            self._speed_ups[tenant_id] += gain / self._decodes[tenant_id]

    def drop_losers(self) -> None:
        """Take out the drafts that do not make up for the lost token and for their rows."""
        for sequence, draft in list(self.drafts.items()):
            gain = draft.accepted_tokens - self._lost_tokens
            if gain <= draft.seconds * self._plain_rate:
                del self.drafts[sequence]
                self.tokens -= max(gain, 0)
                self.seconds -= draft.seconds

    def fair_seconds(self) -> float:
        """The longest that it may take, for the tenant that gains least from it."""
        if len(self._speed_ups) == 1:
            return math.inf
        return MOST_SLOWDOWN * self._plain_seconds * min(self._speed_ups.values())


class Drafter:
    def __init__(
        self, pacer: Pacer, page_tokens: int, *, refeeds: bool = False, overlaps: bool = False
    ) -> None:
        """With `refeeds`, a token that is accepted takes a second row, in the next step."""
        self.wait_seconds = 0.0  # that the device idles when the host waits. The engine measures it
        self.waits = False  # whether the host should wait for the step that was last given drafts
        self._pacer = pacer
        self._searches = Searches(page_tokens, LONGEST_DRAFT_TOKENS)
        self._refeeds = refeeds
        self._overlaps = overlaps

    def choose(
        self, decoding: Collection[Sequence], most_tokens: int
    ) -> dict[Sequence, tuple[int, ...]]:
        """The likeliest tokens, as long as each raises the step's expected tokens a second."""
        has_waited, self.waits = self.waits, False
        if most_tokens <= 0:
            return {}
        context_tokens = sum([len(sequence.tokens) for sequence in decoding])
        seconds = self._pacer.decode_seconds(len(decoding), context_tokens)
        if not (guesses := self._guesses(decoding, seconds, has_waited)):
            return {}
        if not all(each.output_tokens or each.awaited_row is not None for each in decoding):
            return {}  # a first token is not kept waiting
        guesses.sort(key=itemgetter(0), reverse=True)
        decodes = Counter([sequence.namespace.tenant_id for sequence in decoding])
        step = self._filled(_Step(decodes, seconds, lost_tokens=0), guesses, most_tokens)
        self.waits = bool(step.drafts)
        if self.waits and self.wait_seconds:
            ahead = self._filled(_Step(decodes, seconds, lost_tokens=1), guesses, most_tokens)
            ahead.drop_losers()
            waited_seconds = step.seconds + self.wait_seconds
            is_faster = step.tokens * ahead.seconds > ahead.tokens * waited_seconds
            self.waits = is_faster and waited_seconds <= step.fair_seconds()
            step = step if self.waits else ahead
        return {sequence: tuple(draft.token_ids) for sequence, draft in step.drafts.items()}

    def _guesses(
        self, decoding: Collection[Sequence], seconds: float, has_waited: bool
    ) -> list[Guess]:
        # The dearer rows are, the sooner a prediction can stop.
        rows_seconds = len(decoding) * self._pacer.times.costs.drafted_token
        least_chance = max(LEAST_CHANCE, rows_seconds / seconds if seconds else 0.0)
        promising_seconds = other_seconds = max(_SEARCH_FRACTION * seconds, _SPARE_HOST_SECONDS)
        if self._overlaps:
            spare_seconds = _SPARE_HOST_SECONDS - _SEQUENCE_HOST_SECONDS * len(decoding)
            if has_waited and self.wait_seconds:
                spare_seconds = 0.0  # the device is idle meanwhile
            other_seconds = max(spare_seconds, _LEAST_SEARCH_SECONDS)
        return self._searches.guesses(decoding, least_chance, promising_seconds, other_seconds)

    def _filled(self, step: _Step, guesses: list[Guess], most_tokens: int) -> _Step:
        """`guesses` are the likeliest first."""
        pacer, most_rows = self._pacer, step.rows + most_tokens
        fair_seconds = step.fair_seconds() if self._overlaps else math.inf
        stopped: set[Sequence] = set()
        for guess in guesses:
            probability, sequence, _ = guess
            if sequence in stopped:
                continue
            row_seconds = pacer.draft_seconds(step.rows, len(sequence.tokens))
            if self._refeeds:
                row_seconds *= 1 + probability
            seconds = step.seconds + row_seconds
            if seconds > fair_seconds:
                fair_seconds = step.fair_seconds()
            pays = probability * step.seconds >= step.tokens * row_seconds
            if not pays or seconds > min(fair_seconds, pacer.target_seconds):
                stopped.add(sequence)
                continue
            step.add(guess, row_seconds)
            if step.rows == most_rows:
                break
        return step
