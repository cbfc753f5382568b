"""The engine: a step is plan, run, commit.

With overlap, the device runs a step's forward pass while the host commits the step before:

    host:    plan 2, launch 2 | wait for 1, commit 1 | launch sampling 2 | plan 3, launch 3 | ...
    device:  ... forward 1, sampling 1 | forward 2 ................ sampling 2 | forward 3 ...

So penalties and grammars always know the last token. A sequence that turns out to have ended has
one row too many in the next step, which is overhead. One whose grammar is late with a mask has its
logits set aside, and sits out until the mask has come.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from kvgrove.engine import cache_queries
from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.generation import Generation
from kvgrove.engine.grammar.client import Grammars
from kvgrove.engine.grammar.messages import Mask
from kvgrove.engine.plan import Plan
from kvgrove.engine.runner import Runner
from kvgrove.engine.sampling.inputs import IGNORED, Sampled
from kvgrove.engine.sampling.sampler import Samples
from kvgrove.engine.scheduling.scheduler import Flight, Scheduler
from kvgrove.engine.speculation.verifier import Verifier
from kvgrove.protocol import (
    AnyAnswer,
    AnyQuery,
    ModelInfo,
    Output,
    Purge,
    Stats,
    StatsQuery,
    Submit,
)
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.report import tenant_report

# How long a step that has nothing else to do waits for a grammar. Commands wait meanwhile.
_IDLE_SECONDS = 0.005
# How long all the sequences of a step wait for the masks of some.
_MASK_SECONDS = 0.02
# How much of that no other tenant notices, without overlap and with it, when the device is busy.
_FREE_MASK_SECONDS = 0.001
_FREE_OVERLAPPED_MASK_SECONDS = 0.005
# A deadline that is further off than this is not worth a forecast.
_FORESEEN_SECONDS = 600


class _Late(NamedTuple):
    flight: Flight
    logits: Tensor


class Engine:
    """Single-threaded. Every submitted sequence gets one Output with `finish`, from `step`."""

    def __init__(
        self,
        info: ModelInfo,
        scheduler: Scheduler,
        runner: Runner,
        detokenizer: Detokenizer,
        eos_token_ids: frozenset[int],
        grammars: Grammars,
        clock: Callable[[], float] = time.monotonic,
        *,
        overlaps: bool = False,
        announce: Callable[[Plan], None] = lambda plan: None,
    ) -> None:
        """With `overlaps`, a step is planned and begun before the one before it is committed.

        `announce` gives each plan to the other ranks.
        """
        self.info = info
        self._scheduler = scheduler
        self.tiers = scheduler.tiers
        self._runner = runner
        self._detokenizer = detokenizer
        self._eos_token_ids = eos_token_ids
        self._grammars = grammars
        self._verifier = Verifier(grammars)
        self._clock = clock
        self._generations: dict[int, Generation] = {}
        self._compiling: dict[int, Generation] = {}  # not yet in the scheduler's queue
        self._late: dict[int, _Late] = {}
        self._outputs: list[Output] = []
        self._overlaps = overlaps
        self._announce = announce
        self._samples: Samples | None = None  # of the step that is yet to be committed
        self._steps = 0
        self._forward_tokens = 0

    @property
    def cache(self) -> PrefixCache:
        return self._scheduler.cache

    @property
    def has_work(self) -> bool:
        is_open = bool(self._generations or self._outputs or self._scheduler.in_flight)
        return is_open or self.tiers.has_work

    def prepare(self) -> bool:
        """For when there is no work. Call it again for as long as it returns True."""
        return self._runner.pool.prepare()

    def expire(self) -> None:
        """For when there is no work. Nothing else would erase what has expired on disk."""
        self._advance()
        self.tiers.advance()

    def submit(self, submit: Submit) -> None:
        now = self._advance()
        generation = Generation(submit, self._detokenizer, self._eos_token_ids, now)
        if problem := self._problem_with(submit):
            self._outputs.append(generation.abort("error", now, problem))
            return
        self._generations[submit.sequence_id] = generation
        self._scheduler.open(generation.sequence)
        if not submit.sampling.max_tokens and generation.sequence.claim.group.claims > 1:
            # An earlier choice computes the prompt, and this one has nothing to add.
            self._emit(generation.abort("length", now))
        elif (grammar := submit.sampling.grammar) is None:
            self._queue(generation, now)
        else:
            weight = self.cache.accounts[submit.tenant_id].share.weight
            self._grammars.open(submit.sequence_id, submit.tenant_id, weight, grammar)
            self._compiling[submit.sequence_id] = generation

    def cancel(self, sequence_id: int) -> None:
        if generation := self._generations.get(sequence_id):
            self._emit(generation.abort("cancelled", self._advance()))

    def step(self) -> list[Output]:
        self._queue_compiled()
        self._sample_late()
        now = self._advance()
        self.tiers.work()
        plan = self._scheduler.plan()
        for sequence in list(self._scheduler.stranded):
            room_tokens = self.cache.room_tokens(sequence.namespace, sequence.tokens)
            self._emit(self._generations[sequence.id].strand(now, room_tokens))
        if plan.chunks:
            self._launch(plan, now)
        elif not (self._scheduler.in_flight or self._outputs):
            self.tiers.wait()
        self._commit()
        if plan.chunks:
            self._sample()
            if not self._overlaps:
                self._commit()
        self._grammars.exchange()
        outputs, self._outputs = self._outputs, []
        return outputs

    def answer(self, query: AnyQuery) -> AnyAnswer:
        self._advance()
        if isinstance(query, StatsQuery):
            return self.stats(query.query_id, query.tenant_id)
        if isinstance(query, Purge):
            self._grammars.forget(query.tenant_id)
        answer = cache_queries.answer(self.cache, query)
        self.tiers.follow(query)
        return answer

    def stats(self, query_id: int, tenant_id: str | None = None) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        accounts = cache.accounts.by_tenant.values()
        free_tokens = cache.pool.allocator.free_pages * cache.page_tokens
        cached_tokens = sum(account.cached_pages for account in accounts) * cache.page_tokens
        stats = Stats(
            query_id=query_id,
            policy=cache.pool.policy.name,
            capacity_tokens=self.info.capacity_tokens,
            free_tokens=free_tokens,
            cached_tokens=cached_tokens,
            held_tokens=self.info.capacity_tokens - free_tokens - cached_tokens,
            tenants={
                account.tenant_id: tenant_report(cache, account)
                for account in (accounts if tenant_id is None else [cache.accounts[tenant_id]])
            },
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting) + len(self._compiling),
            steps=self._steps,
            forward_tokens=self._forward_tokens,
            drafted_tokens=self._verifier.drafted_tokens,
            accepted_tokens=self._verifier.accepted_tokens,
            preemptions=scheduler.preemptions,
        )
        return self.tiers.added_to(stats)

    def _advance(self) -> float:
        now = self._clock()
        self._scheduler.cache.advance(now)
        return now

    def _queue(self, generation: Generation, now: float) -> None:
        self._scheduler.add(generation.sequence)
        if (left_seconds := max(generation.deadline_at - now, 0)) < _FORESEEN_SECONDS:
            seconds = self._scheduler.least_wait_seconds(generation.sequence)
            if seconds > left_seconds and not self.tiers.could_restore(generation.sequence):
                wait = f"{seconds:.3g} seconds or more, and {left_seconds:.3g} are left"
                self._emit(generation.abort("too_late", now, wait))

    def _queue_compiled(self) -> None:
        if not self._compiling:
            return
        self._hear_grammars()
        for sequence_id, generation in list(self._compiling.items()):
            if (mask := self._grammars.peek(sequence_id)) is None:
                continue
            if mask.error:
                self._fail(generation, mask, self._advance())
            else:
                del self._compiling[sequence_id]
                self._queue(generation, self._advance())

    def _hear_grammars(self) -> None:
        is_idle = len(self._compiling) + len(self._late) >= len(self._generations)
        self._grammars.exchange(_IDLE_SECONDS if is_idle and not self._outputs else 0.0)

    def _launch(self, plan: Plan, now: float) -> None:
        self._steps += 1
        for chunk in plan.chunks:
            if chunk.awaited_row is not None:
                self._forward_tokens += 1
            else:
                self._generations[chunk.sequence_id].mark_scheduled(now)
                self._forward_tokens += chunk.new_tokens
                if chunk.draft:
                    self._verifier.add(self._generations[chunk.sequence_id], chunk.draft)
        self._scheduler.pacer.began(plan.chunks, now)
        self._announce(plan)
        self._runner.forward(plan)

    def _sample(self) -> None:
        """Launch the draws of the step in flight."""
        (flights,) = self._scheduler.in_flight
        flights = [flight for flight in flights if flight.chunk.samples]
        draws = [self._generations[f.sequence.id].draw() if f.counts else IGNORED for f in flights]
        guided = {row: flights[row] for row, draw in enumerate(draws) if draw.sampling.grammar}
        if guided:
            self._wait_for_masks([flight.sequence.id for flight in guided.values()])
        for row, flight in guided.items():
            if (mask := self._grammars.peek(flight.sequence.id)) is not None:
                draws[row] = self._generations[flight.sequence.id].draw(mask.bits)
            else:
                draws[row], logits = IGNORED, self._runner.set_aside(row)
                self._late[flight.sequence.id] = _Late(flight, logits)
                self._scheduler.postpone(flight.sequence)
        self._samples = self._runner.sample(draws + self._verifier.draws())

    def _wait_for_masks(self, sequence_ids: list[int]) -> None:
        tenant_ids = {each.sequence.namespace.tenant_id for each in self._generations.values()}
        if len(tenant_ids) == 1:
            free_seconds = _MASK_SECONDS
        else:
            free_seconds = _FREE_OVERLAPPED_MASK_SECONDS if self._overlaps else _FREE_MASK_SECONDS
        self._grammars.wait_for(sequence_ids, _MASK_SECONDS, free_seconds)

    def _sample_late(self) -> None:
        if not self._late:
            return
        self._late = {key: late for key, late in self._late.items() if late.flight.counts}
        self._hear_grammars()
        now, ready = self._advance(), {}
        for key, late in self._late.items():
            sequence = late.flight.sequence
            is_committed = sequence.computed_tokens == len(sequence.tokens)
            if (mask := self._grammars.peek(key)) is not None and is_committed:
                ready[key] = self._generations[key].draw(mask.bits)
        if ready:
            logits = [self._late.pop(key).logits for key in ready]
            samples = self._runner.sample_set_aside(logits, list(ready.values()))
            for key, sampled in zip(ready, samples.result(), strict=True):
                self._generations[key].sequence.tokens.append(sampled.token_id)
                self._accept(self._generations[key], sampled, now)

    def _commit(self) -> None:
        """Wait for the step whose sampling has been launched, if there is one."""
        if self._samples is None:
            return
        rows, self._samples = iter(self._samples.result()), None
        drawn, new_tokens, warmed, late = [], {}, [], self._late
        for flight in self._scheduler.in_flight[0]:
            key, sampled = flight.sequence.id, next(rows) if flight.chunk.samples else None
            if not flight.counts or (key in late and late[key].flight is flight):
                continue
            if sampled is not None:
                drawn.append(sampled)
                new_tokens[key] = [sampled.token_id]
            elif flight.chunk.stop == len(flight.sequence.tokens):
                warmed.append(key)
        self._scheduler.commit(new_tokens)
        self._scheduler.pacer.ended(now := self._advance())
        for key, sampled in zip(new_tokens, drawn, strict=True):
            self._accept(self._generations[key], sampled, now)
        for generation, sampled in self._verifier.accepted(rows):
            self._scheduler.confirm(generation.sequence, sampled.token_id)
            self._accept(generation, sampled, now)
        for key in warmed:
            self._emit(self._generations[key].abort("length", now))

    def _accept(self, generation: Generation, sampled: Sampled, now: float) -> None:
        is_guided = generation.has_grammar
        if is_guided and (mask := self._grammars.peek(generation.sequence.id)) and mask.error:
            self._fail(generation, mask, now)
            return
        self._emit(output := generation.accept(sampled, now))
        if is_guided and output.finish is None:
            self._grammars.advance(generation.sequence.id, sampled.token_id)

    def _fail(self, generation: Generation, mask: Mask, now: float) -> None:
        self._emit(generation.abort("error" if mask.is_lost else "too_complex", now, mask.error))

    def _emit(self, output: Output) -> None:
        if output.finish is not None:
            sequence = self._generations.pop(output.sequence_id).sequence
            self._grammars.close(sequence.id)
            self._compiling.pop(sequence.id, None)
            self._scheduler.end(sequence)
            self.tiers.ended(sequence)
            if sequence.pin_refusal is not None:
                finish = replace(output.finish, pin_refusal=sequence.pin_refusal)
                output = replace(output, finish=finish)
        self._outputs.append(output)

    def _problem_with(self, submit: Submit) -> str:
        """The gateway checks these first. One that slipped by would hang or crash every tenant."""
        total_tokens = len(submit.prompt) + submit.sampling.max_tokens
        if not submit.prompt:
            return "The prompt is empty."
        if total_tokens > self.info.context_tokens:
            return f"Prompt and output need {total_tokens} tokens; {self.info.context_tokens} fit."
        if submit.sampling.grammar is not None and not self._eos_token_ids:
            return "The model has no end token, so nothing could end a reply under a grammar."
        if (token_id := max(submit.prompt)) >= self.info.vocab_size:
            return f"Token id {token_id} is outside the vocabulary of {self.info.vocab_size}."
        return ""
