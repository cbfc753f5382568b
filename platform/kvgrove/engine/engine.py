"""The engine. A step is plan, run, commit."""

import time
from collections.abc import Callable
from functools import cached_property

from kvgrove.engine import background, cache_queries
from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.output_processor import OutputProcessor, RequestState
from kvgrove.engine.overlap_timing import OverlapTiming, timer_for
from kvgrove.engine.plan import Plan
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduling.scheduler import Scheduler
from kvgrove.engine.scheduling.step_times import StepFeatures
from kvgrove.engine.step_sampler import StepSampler
from kvgrove.protocol import (
    AnyAnswer,
    AnyQuery,
    ModelInfo,
    Output,
    Purge,
    SessionQuery,
    Stats,
    StatsQuery,
    Submit,
)
from kvgrove_radix.report import tenant_report

# How long a step that has nothing else to do waits for a grammar. Commands wait meanwhile.
_IDLE_SECONDS = 0.005
# A deadline that is further off than this is not worth a forecast.
_FORECAST_SECONDS = 600


class Engine:
    """Runs sequences on one model, in one thread.

    Every submitted sequence gets exactly one Output with `finish`, from `step`.
    """

    def __init__(
        self,
        info: ModelInfo,
        scheduler: Scheduler,
        runner: Runner,
        sampler: StepSampler,
        outputs: OutputProcessor,
        grammars: GrammarClient,
        clock: Callable[[], float] = time.monotonic,
        broadcast: Callable[[Plan], None] = lambda plan: None,
    ) -> None:
        """`broadcast` sends each plan to the other tensor-parallel ranks."""
        self.info = info
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.tiers = scheduler.tiers
        self.runner = runner
        self.grammars = grammars
        self.replies = outputs.replies
        self.requests = outputs.requests  # the open ones, by sequence id
        self._sampler = sampler
        self._outputs = outputs
        self._clock = clock
        self._broadcast = broadcast
        self._compiling: dict[int, RequestState] = {}  # not queued until their grammars compile
        self._background_id: int | None = None  # the last sequence, if no client waits for it
        self._steps = 0
        self._forward_tokens = 0

    def submit(self, submit: Submit) -> None:
        now = self._advance_clock()
        if problem := self._problem_with(submit):
            self._outputs.reject(submit, now, problem)
            return
        if self._background_id is not None:
            self.cancel(self._background_id)
        self._background_id = submit.sequence_id if submit.urgency.is_background else None
        request = self._outputs.add(submit, now)
        self.scheduler.open(request.sequence)
        open_choices = request.sequence.cache_request.group.open_requests
        if not submit.sampling.max_tokens and open_choices > 1:
            # An earlier choice computes the prompt, and this one has nothing to add.
            self._outputs.abort(submit.sequence_id, "length", now)
        elif (grammar := submit.sampling.grammar) is None:
            self._enqueue(request, now)
        else:
            weight = request.sequence.account.share.weight
            self.grammars.open(submit.sequence_id, submit.tenant_id, weight, grammar)
            self._compiling[submit.sequence_id] = request

    def cancel(self, sequence_id: int) -> None:
        if sequence_id in self._outputs.requests:
            self._compiling.pop(sequence_id, None)
            self._outputs.abort(sequence_id, "cancelled", self._advance_clock())

    def step(self) -> list[Output]:
        plan = self._plan()
        if plan.chunks:
            self._run(plan)
            self._commit()
        self.grammars.exchange()
        return self._outputs.take()

    def _plan(self) -> Plan:
        """Choose the tokens of this step, and end the sequences that can never get their pages."""
        self._resume_after_grammars()
        now = self._advance_clock()
        self.tiers.work()
        plan = self.scheduler.plan()
        for sequence in list(self.scheduler.stranded):
            self._outputs.abort_for_lack_of_room(sequence.id, now)
        if not (self.scheduler.in_flight or self._outputs.pending):
            self.tiers.wait()
        return plan

    def _run(self, plan: Plan) -> None:
        """Launch the forward pass and the sampling. Neither waits for the device."""
        self._sampler.prepare()
        self._forward(plan)
        self._sampler.launch()

    def _commit(self, device_seconds: float | None = None) -> None:
        """Wait for the sampled tokens, add them to their sequences and turn them into outputs."""
        result = self._sampler.result()
        self.scheduler.commit(result.new_tokens)
        now = self._advance_clock()
        self.scheduler.pacer.ended(now, device_seconds)
        self._outputs.add_tokens(result.new_tokens, result.sampled, now)
        for sequence, sampled in result.accepted_drafts:
            self.scheduler.accept_draft_token(sequence, sampled.token_id)
            self._outputs.add_token(sequence.id, sampled, now)
        for sequence_id in result.prefilled:
            if not self.requests[sequence_id].sequence.sends_kv:
                self._outputs.abort(sequence_id, "length", now)

    def _forward(self, plan: Plan) -> StepFeatures:
        """Launch the forward pass of a plan that has chunks. Returns what the step is made of."""
        now = self.cache.pool.clock.seconds
        work = self.scheduler.pacer.began(plan.chunks, now)
        self._steps += 1
        self._forward_tokens += int(work.token + work.drafted_token)
        for chunk in plan.chunks:
            if chunk.awaited_row is None:
                self._outputs.requests[chunk.sequence_id].mark_scheduled(now)
                if chunk.move is not None:
                    self._forward_tokens += chunk.move.tokens
        self._broadcast(plan)
        self.runner.forward(plan)
        return work

    def _enqueue(self, request: RequestState, now: float) -> None:
        """Queue a sequence, unless not even its first token could come before its deadline."""
        sequence = request.sequence
        self.scheduler.add(sequence)
        if (left_seconds := max(request.deadline_at - now, 0)) < _FORECAST_SECONDS:
            seconds = self.scheduler.least_wait_seconds(sequence)
            if seconds > left_seconds and not self.tiers.could_restore(sequence):
                wait = f"{seconds:.3g} seconds or more, and {left_seconds:.3g} are left"
                self._outputs.abort(sequence.id, "too_late", now, wait)

    def _resume_after_grammars(self) -> None:
        """Queue the sequences whose grammars have compiled, and sample those whose masks came."""
        if not (blocked := len(self._compiling) + self._sampler.count_deferred()):
            return
        is_idle = blocked >= len(self._outputs.requests) and not self._outputs.pending
        self.grammars.exchange(_IDLE_SECONDS if is_idle else 0.0)
        now = self._advance_clock()
        for sequence_id, request in list(self._compiling.items()):
            if self.grammars.mask(sequence_id) is not None:
                del self._compiling[sequence_id]
                if not self._outputs.abort_if_grammar_failed(sequence_id, now):
                    self._enqueue(request, now)
        for sequence, sampled in self._sampler.sample_deferred():
            sequence.tokens.append(sampled.token_id)
            self._outputs.add_token(sequence.id, sampled, now)

    def _problem_with(self, submit: Submit) -> str:
        """Why a sequence is not started, if there is a reason.

        The gateway checks for faults first. One that slipped by would hang or crash every tenant.
        """
        total_tokens = len(submit.prompt) + submit.sampling.max_tokens
        if not submit.prompt:
            return "The prompt is empty."
        if total_tokens > self.info.context_tokens:
            return f"Prompt and output need {total_tokens} tokens; {self.info.context_tokens} fit."
        if submit.sampling.grammar is not None and not self._outputs.eos_token_ids:
            return "The model has no end token, so nothing could end a reply under a grammar."
        if submit.caching.segments and self.info.state is not None:
            return "Blending cannot move the state that this model keeps."
        if (token_id := max(submit.prompt)) >= self.info.vocab_size:
            return f"Token id {token_id} is outside the vocabulary of {self.info.vocab_size}."
        if submit.urgency.is_background:
            if self._outputs.requests:
                return "The engine is not idle."
            return background.obstacle(self.cache, self.info.state, submit)
        return ""

    def _advance_clock(self) -> float:
        now = self._clock()
        self.cache.advance(now)
        self.replies.advance()
        return now

    # Between steps

    @property
    def steps(self) -> int:
        """How many forward passes it has launched."""
        return self._steps

    @property
    def has_work(self) -> bool:
        outputs = self._outputs
        is_open = bool(outputs.requests or outputs.pending or self.scheduler.in_flight)
        return is_open or self.tiers.has_work

    @property
    def rest_seconds(self) -> float:
        """How long a step would have nothing to do, unless a command comes."""
        outputs, sessions = self._outputs, self.scheduler.sessions
        is_running = len(outputs.requests) > sessions.parked_sequences or self.scheduler.in_flight
        if is_running or outputs.pending or self.tiers.has_work:
            return 0.0
        return max(sessions.wakes_at - self._clock(), 0.0)

    def prepare(self) -> bool:
        """Use idle time to prepare the KV pool. Call it again for as long as it returns true."""
        return self.runner.pool.prepare()

    def expire(self) -> None:
        """Erase what has expired and begin what is due, while there are no steps to do that."""
        self._advance_clock()
        self.tiers.advance()
        self.scheduler.advance_sessions()
        self.grammars.exchange()

    def answer(self, query: AnyQuery) -> AnyAnswer:
        self._advance_clock()
        if isinstance(query, StatsQuery):
            return self.stats(query.query_id, query.tenant_id)
        if isinstance(query, Purge):
            self.grammars.forget(query.tenant_id)
            self.replies.purge(query.tenant_id)
            self.scheduler.sessions.forget(query.tenant_id)
        elif isinstance(query, SessionQuery) and query.action == "close" and query.session_id:
            self.scheduler.sessions.forget(query.tenant_id, query.session_id)
        answer = cache_queries.answer(self.cache, query)
        if isinstance(query, SessionQuery):
            self.replies.expire(query.tenant_id)
        self.tiers.follow(query)
        return answer

    def stats(self, query_id: int, tenant_id: str | None = None) -> Stats:
        cache = self.cache
        accounts = cache.accounts.by_tenant.values()
        free_tokens = cache.pool.allocator.free_pages * cache.page_tokens
        cached_tokens = sum(account.cached_pages for account in accounts) * cache.page_tokens
        reported = accounts if tenant_id is None else [cache.accounts[tenant_id]]
        unqueued_sequences = len(self._compiling) + self.scheduler.sessions.parked_sequences
        stats = Stats(
            query_id=query_id,
            policy=cache.pool.policy.name,
            capacity_tokens=self.info.capacity_tokens,
            free_tokens=free_tokens,
            cached_tokens=cached_tokens,
            held_tokens=self.info.capacity_tokens - free_tokens - cached_tokens,
            tenants={account.tenant_id: tenant_report(cache, account) for account in reported},
            running_sequences=len(self.scheduler.running),
            waiting_sequences=len(self.scheduler.waiting) + unqueued_sequences,
            steps=self._steps,
            forward_tokens=self._forward_tokens,
            drafted_tokens=self._sampler.drafted_tokens,
            accepted_tokens=self._sampler.accepted_tokens,
            preemptions=self.scheduler.preemptions,
        )
        return self.tiers.added_to(stats)


class OverlappedEngine(Engine):
    """The engine under --async-scheduling: the host commits a step while the device runs the next.

        host:    rest | plan 2, launch 2 | wait for 1, commit 1 | launch sampling 2 | rest | plan 3
        device:  ... forward 1 ....... sampling 1 | forward 2 .......................... sampling 2

    Sampling is launched after that commit, so penalties and grammars always know the last token.
    A sequence that turns out to have ended has its rows in the next step wasted.

    The host rests so that a request which arrives during a step is still in time for the next.
    """

    _prompt_goes_on = False  # the step in flight leaves part of a prompt

    @cached_property
    def timing(self) -> OverlapTiming:
        return OverlapTiming(timer_for(self.info.device))

    def step(self) -> list[Output]:
        """Commit the step in flight, and launch the next before that unless drafts forbid it."""
        scheduler, timing = self.scheduler, self.timing
        has_previous = bool(scheduler.in_flight)
        if not (has_previous and scheduler.must_commit):
            self._launch_next()
        if has_previous:
            device_seconds = timing.wait(self._clock)
            self._commit(device_seconds)
            timing.committed(self._clock())
            scheduler.drafter.wait_seconds = timing.idle_seconds
        self.grammars.exchange()
        if scheduler.in_flight:
            self._sampler.prepare()
            self._sampler.launch()
            timing.timer.end()
        return self._outputs.take()

    def _launch_next(self) -> None:
        began_at = self._clock()
        plan = self._plan()
        if plan.chunks:
            planned_at = self._clock()
            self.timing.timer.begin()
            work = self._forward(plan)
            has_prompt = bool(work.pair)
            self._prompt_goes_on = has_prompt and not all(each.samples for each in plan.chunks)
            seconds = self.scheduler.pacer.times.seconds(work)
            self.timing.launched(began_at, planned_at, self._clock(), seconds, has_prompt)

    @property
    def rest_seconds(self) -> float:
        if not self.scheduler.in_flight or self._outputs.pending or self.tiers.has_work:
            return super().rest_seconds
        expects_prompt = self._prompt_goes_on or bool(self.scheduler.waiting)
        return self.timing.rest_seconds(self._clock(), expects_prompt)
