"""Turns sampled tokens into Outputs: text, logprobs, stop conditions and the final usage."""

from functools import partial

from msgspec.structs import replace

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.reply_watcher import ReplyWatcher
from kvgrove.engine.sampling.inputs import Sampled, SamplingRow
from kvgrove.engine.scheduling.scheduler import Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.returns import ReplyEnd
from kvgrove.engine.speculation.history import ReplyHistory
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.engine.thinking_budget import ThinkingBudget
from kvgrove.protocol import Finish, FinishReason, Logprob, Output, Submit, TokenLogprobs
from kvgrove.reply_parser.stops import StopMatcher
from kvgrove_radix.tree.tokens import as_tokens

_NO_LOGPROBS: list[TokenLogprobs] = []  # shared, to spare the garbage collector a list a token


class RequestState:
    """One sequence's reply so far, and how its next token is to be sampled."""

    def __init__(
        self, submit: Submit, detokenizer: Detokenizer, eos_token_ids: frozenset[int], now: float
    ) -> None:
        self.sequence = Sequence(
            submit.sequence_id,
            submit.caching.namespace(submit.tenant_id),
            as_tokens(submit.prompt),
            submit.sampling.max_tokens,
            submit.caching,
            counts_hits=submit.choice == 0 and not submit.urgency.is_background,
            urgency=submit.urgency,
            runs_to_limit=submit.sampling.ignore_eos,
        )
        sampling = submit.sampling
        self._max_total_tokens = len(submit.prompt) + sampling.max_tokens
        self.has_grammar = sampling.grammar is not None
        self._row = SamplingRow(sampling, self.sequence.tokens, self.sequence.prompt_tokens)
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
        self._end_token_ids = frozenset(sampling.stop_token_ids)
        if self.has_grammar or not sampling.ignore_eos:
            self._end_token_ids |= eos_token_ids
        self._needs_only_text = not (
            self.has_grammar or self._raw_stops or self._budget or sampling.top_logprobs is not None
        )
        self._submitted_at = now
        self.deadline_at = now + submit.urgency.deadline_seconds
        self._scheduled_at: float | None = None
        self._first_token_at: float | None = None

    @property
    def next_token_is_forced(self) -> bool:
        """Whether the thinking budget dictates it. A token sampled behind a draft is then void."""
        return self._budget is not None and self._budget.forced_token_id is not None

    def sampling_row(self, mask: bytes = b"", draft: tuple[int, ...] = ()) -> SamplingRow:
        """The row for the next token, or for the one that would follow `draft`."""
        if self._budget is not None and not draft:
            mask = self._budget.narrow(mask)
        return self._row.following(draft, mask) if draft or mask else self._row

    def mark_scheduled(self, now: float) -> None:
        if self._scheduled_at is None:
            self._scheduled_at = now

    def add_plain_token(self, token_id: int) -> str | None:
        """A short way for most tokens: take one that only adds text, and return that text.

        None means that nothing was done, and the token must go to `add_token`.
        """
        if not self._needs_only_text or self._first_token_at is None:
            return None
        if token_id in self._end_token_ids or len(self.sequence.tokens) >= self._max_total_tokens:
            return None
        if (text := self._text.known_text(token_id)) is None:
            return None
        return text if self._watcher is None or self._watcher.defer(text) else None

    def add_token(self, sampled: Sampled, now: float) -> Output:
        """Report a token that the scheduler has committed, and whether it was the last."""
        sequence, token_id = self.sequence, sampled.token_id
        cached_tokens = None
        if self._first_token_at is None:
            self._first_token_at = now
            cached_tokens = sequence.cached_tokens
        is_end_token = token_id in self._end_token_ids
        is_last = is_end_token or len(sequence.tokens) >= self._max_total_tokens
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
            finish = self._finish("stop" if has_stopped or is_end_token else "length", now)
        return Output(sequence.id, [token_id], text, logprobs, finish, cached_tokens)

    def how_it_ended(self, reason: FinishReason) -> ReplyEnd:
        return ReplyEnd(reason, "" if self._watcher is None else self._watcher.first_tool())

    def abort(self, reason: FinishReason, now: float, error: str = "") -> Output:
        return Output(self.sequence.id, finish=self._finish(reason, now, error))

    def abort_for_lack_of_room(self, now: float, room_tokens: int) -> Output:
        """The cache has no room for it to go on. A reply that has begun ends as at its limit."""
        if not self.sequence.output_tokens:
            finish = replace(self._finish("no_room", now), room_tokens=room_tokens)
            return Output(self.sequence.id, finish=finish)
        text = self._stops.push(self._text.flush())
        if not self._stops.stopped:
            text += self._stops.flush()
        return Output(self.sequence.id, text=text, finish=self._finish("length", now))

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

    def _finish(self, reason: FinishReason, now: float, error: str = "") -> Finish:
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
            snapshot_miss=self.sequence.snapshot_miss,
            stored=self.sequence.stores,
            forward_tokens=self.sequence.forward_tokens,
            recomputed_tokens=self.sequence.all_recomputed_tokens,
        )


class OutputProcessor:
    """The engine's open requests and their pending Outputs. Every sequence ends through it."""

    def __init__(
        self,
        scheduler: Scheduler,
        grammars: GrammarClient,
        detokenizer: Detokenizer,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.requests: dict[int, RequestState] = {}  # by sequence id
        self.pending: list[Output] = []
        self.eos_token_ids = eos_token_ids
        self.replies = ReplyHistory(scheduler.cache)
        self._scheduler = scheduler
        self._grammars = grammars
        self._detokenizer = detokenizer

    def add(self, submit: Submit, now: float) -> RequestState:
        request = RequestState(submit, self._detokenizer, self.eos_token_ids, now)
        sequence = request.sequence
        sequence.ngrams = NgramMatch(partial(self.replies.text_of, sequence.namespace))
        self.requests[submit.sequence_id] = request
        return request

    def reject(self, submit: Submit, now: float, error: str) -> None:
        """Answer a sequence that the scheduler never gets."""
        request = RequestState(submit, self._detokenizer, self.eos_token_ids, now)
        self.pending.append(request.abort("error", now, error))

    def add_tokens(
        self, new_tokens: dict[int, list[int]], samples: list[Sampled], now: float
    ) -> None:
        """`add_token` for one token of each sequence. `samples` are in the same order."""
        requests, pending = self.requests, self.pending
        for (sequence_id, token_ids), sampled in zip(new_tokens.items(), samples, strict=True):
            if (text := requests[sequence_id].add_plain_token(sampled.token_id)) is None:
                self.add_token(sequence_id, sampled, now)
            else:
                pending.append(Output(sequence_id, token_ids, text, _NO_LOGPROBS))

    def add_token(self, sequence_id: int, sampled: Sampled, now: float) -> None:
        """Report a token that the scheduler has committed, and end the sequence if it was last."""
        request = self.requests[sequence_id]
        if request.has_grammar and self.abort_if_grammar_failed(sequence_id, now):
            return
        output = request.add_token(sampled, now)
        if output.finish is not None:
            self._end(output)
            return
        self.pending.append(output)
        if request.has_grammar:
            sequence = request.sequence
            sequence.ngrams.forced = self._grammars.advance(sequence_id, sampled.token_id)
            sequence.is_promising |= bool(sequence.ngrams.forced)

    def abort(self, sequence_id: int, reason: FinishReason, now: float, error: str = "") -> None:
        self._end(self.requests[sequence_id].abort(reason, now, error))

    def abort_for_lack_of_room(self, sequence_id: int, now: float) -> None:
        request = self.requests[sequence_id]
        sequence = request.sequence
        room_tokens = self._scheduler.cache.room_tokens(sequence.namespace, sequence.tokens)
        self._end(request.abort_for_lack_of_room(now, room_tokens))

    def abort_if_grammar_failed(self, sequence_id: int, now: float) -> bool:
        mask = self._grammars.mask(sequence_id)
        if mask is None or not mask.error:
            return False
        self.abort(sequence_id, "error" if mask.is_lost else "too_complex", now, mask.error)
        return True

    def take(self) -> list[Output]:
        outputs, self.pending = self.pending, []
        return outputs

    def _end(self, output: Output) -> None:
        """Release all that the sequence holds, and report its last Output."""
        assert output.finish is not None
        request = self.requests.pop(output.sequence_id)
        sequence = request.sequence
        self._grammars.close(sequence.id)
        if self._scheduler.limits.speculates:
            self.replies.add(sequence.cache_request, sequence.tokens, sequence.prompt_tokens)
        self._scheduler.end(sequence, request.how_it_ended(output.finish.reason))
        self._scheduler.tiers.ended(sequence)
        finish = replace(
            output.finish,
            pin_refusal=sequence.pin_refusal,
            session_wait_ms=sequence.parked_seconds * 1000,
        )
        self.pending.append(replace(output, finish=finish))
