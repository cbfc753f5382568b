"""One sequence's reply: its text, the reason it ends, and its account."""

import dataclasses

from msgspec.structs import replace

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.reply_watcher import ReplyWatcher
from kvgrove.engine.sampling.inputs import Draw, Sampled
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.thinking_budget import ThinkingBudget
from kvgrove.protocol import Finish, FinishReason, Logprob, Output, Submit, TokenLogprobs
from kvgrove.reply_parser.stops import StopMatcher
from kvgrove_radix.tree.tokens import as_tokens


class Generation:
    def __init__(
        self, submit: Submit, detokenizer: Detokenizer, eos_token_ids: frozenset[int], now: float
    ) -> None:
        self.sequence = Sequence(
            submit.sequence_id,
            submit.caching.namespace(submit.tenant_id),
            as_tokens(submit.prompt),
            submit.sampling.max_tokens,
            submit.caching,
            counts_hits=submit.choice == 0,
            urgency=submit.urgency,
            runs_to_limit=submit.sampling.ignore_eos,
        )
        sampling = submit.sampling
        self._most_tokens = len(submit.prompt) + sampling.max_tokens
        self.has_grammar = sampling.grammar is not None
        self._draw = Draw(sampling, self.sequence.tokens, self.sequence.prompt_tokens)
        self._detokenizer = detokenizer
        self._text = detokenizer.stream(submit.continues_prompt)
        self._is_chat = not submit.continues_prompt
        self._text_chars = 0  # counted only for logprobs
        self._watcher: ReplyWatcher | None = None
        self._budget: ThinkingBudget | None = None
        self._raw_stops = sampling.stop  # matched anywhere, and not only in the content
        if (shape := sampling.reply) is not None:
            self._watcher = ReplyWatcher(shape)
            self._raw_stops = tuple(filter(detokenizer.has_marker, sampling.stop))
            if shape.thinking_token_budget is not None:
                self._budget = ThinkingBudget(
                    shape.thinking_token_budget, self._watcher.parser, detokenizer
                )
        self._stops = StopMatcher(self._raw_stops)
        self._end_token_ids = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos and sampling.grammar is None else eos_token_ids
        )
        self._submitted_at = now
        self.deadline_at = now + submit.urgency.deadline_seconds
        self._scheduled_at: float | None = None
        self._first_token_at: float | None = None

    @property
    def next_token_is_forced(self) -> bool:
        """If so, a token that was drawn ahead, behind a draft, does not hold."""
        return self._budget is not None and self._budget.forced_token_id is not None

    def draw(self, mask: bytes = b"", draft: tuple[int, ...] = ()) -> Draw:
        """The next one, or the one that would be next if the sequence went on with `draft`."""
        if draft:
            tokens = self.sequence.tokens + as_tokens(draft)
            return dataclasses.replace(self._draw, tokens=tokens, allowed=mask)
        if self._budget is not None:
            mask = self._budget.narrow(mask)
        return dataclasses.replace(self._draw, allowed=mask) if mask else self._draw

    def mark_scheduled(self, now: float) -> None:
        if self._scheduled_at is None:
            self._scheduled_at = now

    def accept(self, sampled: Sampled, now: float) -> Output:
        """Report a token that the scheduler has committed, and whether it was the last."""
        sequence, token_id, cached_tokens = self.sequence, sampled.token_id, None
        if self._first_token_at is None:
            self._first_token_at, cached_tokens = now, sequence.cached_tokens
        is_end_token = token_id in self._end_token_ids
        is_last = is_end_token or len(sequence.tokens) >= self._most_tokens
        text = "" if is_end_token else self._text.push(token_id)
        logprobs = []
        if sampled.logprob is not None:
            logprobs.append(self._logprobs(sampled, sampled.logprob, text))
        if is_last:
            text += self._text.flush()
        has_stopped = self._watcher is not None and self._watcher.push(text)
        if self._budget is not None:
            self._budget.advance(self._text.is_inside_character)
        if self._raw_stops:
            text = self._pass_raw_stops(token_id, text, is_last or has_stopped)
            has_stopped |= self._stops.stopped
        finish = None
        if has_stopped or is_last:
            finish = self._account("stop" if has_stopped or is_end_token else "length", now)
        return Output(sequence.id, [token_id], text, logprobs, finish, cached_tokens)

    def abort(self, reason: FinishReason, now: float, error: str = "") -> Output:
        return Output(self.sequence.id, finish=self._account(reason, now, error))

    def strand(self, now: float, room_tokens: int) -> Output:
        """The cache has no room for it to go on. A reply that has begun ends as at its limit."""
        if not self.sequence.output_tokens:
            finish = replace(self._account("no_room", now), room_tokens=room_tokens)
            return Output(self.sequence.id, finish=finish)
        text = self._stops.push(self._text.flush())
        text += "" if self._stops.stopped else self._stops.flush()
        return Output(self.sequence.id, text=text, finish=self._account("length", now))

    def _pass_raw_stops(self, token_id: int, text: str, is_last: bool) -> str:
        """A special token shows no text, but a stop string that spells it out matches it."""
        text = self._stops.push(text)
        if self._text.hides(token_id) and token_id not in self._end_token_ids:
            spelling = self._detokenizer.token_bytes(token_id).decode()
            if any(spelling in stop for stop in self._raw_stops):
                text += self._stops.push(spelling, is_hidden=True)
        return text + self._stops.flush() if is_last else text

    def _logprobs(self, sampled: Sampled, own: float, text: str) -> TokenLogprobs:
        """`text` is the characters that the token completed."""
        chosen, *top = (
            Logprob(token_id, logprob, self._detokenizer.token_bytes(token_id))
            for token_id, logprob in [(sampled.token_id, own), *sampled.top]
        )
        start = self._text_chars
        self._text_chars += len(text)
        # A completion scores every token that it runs past, also one that shows no text.
        is_hidden = self._is_chat and self._text.hides(chosen.token_id)
        if is_hidden or chosen.token_id in self._end_token_ids:
            return TokenLogprobs(chosen, top, start, start)
        begins_character = not text or self._text.is_inside_character
        return TokenLogprobs(chosen, top, start, self._text_chars + begins_character)

    def _account(self, reason: FinishReason, now: float, error: str = "") -> Finish:
        scheduled_at = now if self._scheduled_at is None else self._scheduled_at
        first_token_at = now if self._first_token_at is None else self._first_token_at
        return Finish(
            reason=reason,
            cached_tokens=self.sequence.cached_tokens or 0,
            computed_tokens=self.sequence.computed_prompt_tokens,
            output_tokens=self.sequence.output_tokens,
            queue_ms=(scheduled_at - self._submitted_at) * 1000,
            prefill_ms=(first_token_at - scheduled_at) * 1000,
            output_ms=(now - first_token_at) * 1000,
            error=error,
            stop_string=self._stops.match,
            blended_tokens=self.sequence.blended_tokens,
            published_tokens=self.sequence.published_tokens,
            loss=self.sequence.loss,
            stored=self.sequence.stores,
            forward_tokens=self.sequence.forward_tokens,
        )
