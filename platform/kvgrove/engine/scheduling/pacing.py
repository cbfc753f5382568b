"""Sizes prompt chunks so that a step keeps to the target for inter-token latency."""

import math
from collections import deque
from collections.abc import Collection

from kvgrove.engine.plan import Chunk
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes

# Steps vary, and their tokens have yet to reach the client.
_AIMED_FRACTION = 0.9
# Where decodes alone take up the target, prompts still get this much of their time on top.
_LEAST_PROMPT_FRACTION = 1 / 3
# For this long after two tenants have both sent something, the next arrival is not kept waiting.
# Nor is it ever again while prompts queue.
_CONTENDED_SECONDS = 30.0
# How fast the best speed that was seen is forgotten, at each large step with a short context.
_SPEED_DECAY = 1.02
_SHORT_CONTEXT_TOKENS = 1024
# Refusals run no step, so a speed that was seen in a bad moment must lapse by itself.
_SPEED_SECONDS = 60.0
# A light prompt may lose this much of the target to the decodes in all its steps.
_LIGHT_DELAY_FRACTION = 0.6
# Streams that take less than this much of the target never sit out, unless they are long.
_HEAVY_FRACTION = 1 / 8
# Streams are long if their contexts add up to so many full steps. While they run in every step,
# the fit cannot tell their cost from that of the prompts.
_LONG_STREAMS_STEPS = 32
_MOST_OVERRUN = 2.0  # more is a stall, which says nothing of the next step


class Pacer:
    """Forecasts step times. The engine tells it when each step began and ended, in order."""

    def __init__(self, target_seconds: float, step_tokens: int, expert_share: float = 0.0) -> None:
        """`expert_share` is the part of a layer's routed experts that one token chooses."""
        self._expert_share = expert_share
        self.target_seconds = target_seconds
        self.times = StepTimes()
        self._large_tokens = step_tokens / 4
        self._long_context_tokens = _LONG_STREAMS_STEPS * step_tokens
        self._large_steps = 0
        # Of recent steps over the fit, which is slow to follow a machine that slows down.
        self._overrun = 1.0
        self._best_token_seconds = math.inf
        self._begun: deque[tuple[StepFeatures, float]] = deque()
        self._ended_at = self._contended_until = self._arrived_at = -math.inf
        self._last_tenant_id = ""

    def least_token_seconds(self, now: float) -> float:
        """What a prompt token costs at best; 0 until known. The first large step may compile."""
        is_known = self._large_steps > 1 and now - self._ended_at < _SPEED_SECONDS
        return self._best_token_seconds if is_known else 0.0

    def arrived(self, tenant_id: str, now: float) -> None:
        if tenant_id != self._last_tenant_id:
            self._contended_until = self._arrived_at + _CONTENDED_SECONDS
        self._last_tenant_id, self._arrived_at = tenant_id, now

    def began(self, chunks: list[Chunk], now: float) -> StepFeatures:
        """Returns what the step is made of."""
        tokens = len(chunks)
        pairs = 0.0
        context_tokens = 0
        drafted_tokens = 0
        for chunk in chunks:
            if chunk.draft:
                drafted_tokens += len(chunk.draft)
            if (count := len(chunk.token_ids)) == 1:
                context_tokens += chunk.start
            else:
                tokens += count - 1
                pairs += _pairs(chunk.start, count)
        experts = self._experts_read(tokens + drafted_tokens)
        work = StepFeatures(tokens, 1, pairs, context_tokens, experts, drafted_tokens)
        self._begun.append((work, now))
        return work

    def ended(self, now: float, seconds: float | None = None) -> None:
        """`seconds` is the step's own time, where steps overlap and `now` does not show it."""
        work, began_at = self._begun.popleft()
        if seconds is None:
            seconds = now - max(began_at, self._ended_at)
        self._ended_at = now
        if work.pair and (expected_seconds := self.times.seconds(work)):
            ratio = min(seconds / expected_seconds, _MOST_OVERRUN)
            self._overrun += (ratio - self._overrun) * (0.7 if ratio > self._overrun else 0.25)
        self.times.observe(work, seconds)
        if work.token >= self._large_tokens:
            self._large_steps += 1
            if work.pair < work.token * _SHORT_CONTEXT_TOKENS:
                self._best_token_seconds *= _SPEED_DECAY
        self._best_token_seconds = min(self._best_token_seconds, seconds / max(work.token, 1))

    def prompt_seconds(self, decoding: Collection[Sequence], waiting: int, now: float) -> float:
        """The time that prompts may add to a step of these decodes."""
        is_flooded = waiting > 1 and self._contended_until > -math.inf
        if not (decoding or is_flooded or now < self._contended_until):
            return math.inf
        return self.seconds_beside(decoding)

    def seconds_beside(self, decoding: Collection[Sequence]) -> float:
        """The time that prompts may add to a step of these decodes, if it keeps to the target."""
        context_tokens = sum([sequence.scheduled_tokens for sequence in decoding])
        # A chunk of any useful length reads every expert, so that is a fixed cost of its step.
        experts = 1.0 if self._expert_share else 0.0
        seconds = self.times.seconds(StepFeatures(len(decoding), 1, 0, context_tokens, experts))
        aimed_seconds = _AIMED_FRACTION * self.target_seconds / max(self._overrun, 1)
        return max(aimed_seconds - seconds, _LEAST_PROMPT_FRACTION * seconds)

    def delays_much(self, prompt: Sequence, decoding: Collection[Sequence], seconds: float) -> bool:
        """Whether a prompt that gets `seconds` of each step loses much time to these decodes."""
        context_tokens = sum(sequence.scheduled_tokens for sequence in decoding)
        work = StepFeatures(token=len(decoding), context_token=context_tokens)
        decode_seconds = self.times.seconds(work)
        heavy_seconds = _HEAVY_FRACTION * self.target_seconds
        if context_tokens >= self._long_context_tokens:
            decode_seconds = max(decode_seconds, heavy_seconds)
        elif decode_seconds < heavy_seconds:
            return False
        start = prompt.cached_tokens or 0
        steps = self.chunk_seconds(start, len(prompt.tokens) - start) / seconds
        return steps > 1 and steps * decode_seconds > _LIGHT_DELAY_FRACTION * self.target_seconds

    def decode_seconds(self, rows: int, context_tokens: int) -> float:
        work = StepFeatures(rows, 1, 0, context_tokens, self._experts_read(rows))
        return self.times.seconds(work)

    def draft_seconds(self, rows: int, position: int) -> float:
        """What a drafted token adds to a step that has so many rows already."""
        costs = self.times.costs
        seconds = costs.drafted_token + costs.pair * position
        if costs.experts:
            seconds += costs.experts * (self._experts_read(rows + 1) - self._experts_read(rows))
        return seconds

    def chunk_seconds(self, start: int, tokens: int) -> float:
        return self.times.seconds(StepFeatures(token=tokens, pair=_pairs(start, tokens)))

    def tokens_within(self, seconds: float, start: int, most_tokens: int) -> int:
        """The longest chunk from position `start` that takes no more than `seconds`."""
        if self.chunk_seconds(start, most_tokens) <= max(seconds, 0):
            return most_tokens
        if seconds <= 0:
            return 0
        costs = self.times.costs
        first = costs.token + costs.pair * start
        return int(2 * seconds / (first + math.sqrt(first**2 + 2 * costs.pair * seconds)))

    def _experts_read(self, tokens: int) -> float:
        """The expected share of the experts, if tokens choose theirs independently."""
        return 1 - (1 - self._expert_share) ** tokens


def _pairs(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)
