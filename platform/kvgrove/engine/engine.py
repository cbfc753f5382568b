"""The engine: a step is plan, run, commit."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from kvgrove.engine import cache_queries, sizing
from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.generation import Generation
from kvgrove.engine.grammar_messages import Mask, Setup
from kvgrove.engine.grammars import Grammars
from kvgrove.engine.runner import Runner
from kvgrove.engine.sampler import Draw, Sampled
from kvgrove.engine.scheduler import Scheduler
from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.selection import select_backend
from kvgrove.models.checkpoint import load_decoder
from kvgrove.models.config import read_config
from kvgrove.models.identity import CheckpointHash
from kvgrove.protocol import (
    AnyAnswer,
    AnyQuery,
    EngineSettings,
    ModelInfo,
    Output,
    Purge,
    Stats,
    StatsQuery,
    Submit,
)
from kvgrove_radix.cache import NoPrefixCache, PrefixCache
from kvgrove_radix.report import tenant_report
from kvgrove_radix.rules import Rules

# How long a step that has nothing else to do waits for a grammar. Commands wait meanwhile.
_IDLE_SECONDS = 0.005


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
    ) -> None:
        self.info = info
        self._scheduler = scheduler
        self._runner = runner
        self._detokenizer = detokenizer
        self._eos_token_ids = eos_token_ids
        self._grammars = grammars
        self._clock = clock
        self._generations: dict[int, Generation] = {}
        self._compiling: dict[int, Generation] = {}  # the scheduler does not have these yet
        self._outputs: list[Output] = []
        self._steps = 0
        self._forward_tokens = 0

    @classmethod
    @sizing.refusing_what_does_not_fit()
    def load(cls, settings: EngineSettings) -> "Engine":
        """Raises StartError for whatever the operator can fix."""
        folder = Path(settings.model_folder)
        checkpoint = CheckpointHash(folder)
        config = read_config(folder)
        max_model_len = sizing.max_model_len(settings, config)
        backend, notes = select_backend(settings, config.dtype)
        detokenizer = Detokenizer(folder)
        decoder = load_decoder(folder, config, backend)

        page_tokens = settings.block_size
        shape = KVShape(config.layers, config.heads, config.kv_heads, config.head_dim, page_tokens)
        pages = sizing.pool_pages(settings, config, backend, decoder, shape)
        runner = Runner(decoder, backend.kv_pool(shape, pages), page_tokens)
        cache_type = PrefixCache if settings.enable_prefix_caching else NoPrefixCache
        cache = cache_type(pages, page_tokens, Rules(settings.eviction_policy), os.urandom(32))
        limits = sizing.step_limits(settings, backend.device)

        if config.context_note:
            notes.append(config.context_note)
        if pages * page_tokens < max_model_len:
            notes.append(
                f"The KV pool limits a request to {pages * page_tokens:,} of the model's "
                f"{max_model_len:,} tokens."
            )
        info = ModelInfo(
            architecture=config.architecture,
            checkpoint=checkpoint.result(),
            device=str(backend.device),
            dtype=str(backend.dtype).removeprefix("torch."),
            kernels=backend.name,
            vocab_size=config.vocab_size,
            max_model_len=max_model_len,
            capacity_tokens=pages * page_tokens,
            max_num_batched_tokens=limits.step_tokens,
            max_num_seqs=limits.running_sequences,
            notes=tuple(notes),
        )
        eos_token_ids = config.eos_token_ids
        grammars = Grammars(Setup(str(folder), config.vocab_size, tuple(sorted(eos_token_ids))))
        return cls(info, Scheduler(cache, limits), runner, detokenizer, eos_token_ids, grammars)

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._outputs)

    def submit(self, submit: Submit) -> None:
        now = self._advance()
        generation = Generation(submit, self._detokenizer, self._eos_token_ids, now)
        if problem := self._problem_with(submit):
            self._outputs.append(generation.abort("error", now, problem))
            return
        self._generations[submit.sequence_id] = generation
        if (grammar := submit.sampling.grammar) is None:
            self._scheduler.add(generation.sequence)
        else:
            self._grammars.open(submit.sequence_id, submit.tenant_id, grammar)
            self._compiling[submit.sequence_id] = generation

    def cancel(self, sequence_id: int) -> None:
        if generation := self._generations.get(sequence_id):
            self._emit(generation.abort("cancelled", self._advance()))

    def step(self) -> list[Output]:
        self._queue_compiled()
        now = self._advance()
        plan = self._scheduler.plan()
        for sequence in list(self._scheduler.stranded):
            room_tokens = self._scheduler.cache.room_tokens(sequence.namespace, sequence.tokens)
            self._emit(self._generations[sequence.id].strand(now, room_tokens))
        if plan.chunks:
            sampling, warming = [], []
            for chunk in plan.chunks:
                generation = self._generations[chunk.sequence_id]
                generation.mark_scheduled(now)
                self._forward_tokens += chunk.new_tokens
                if chunk.samples:
                    sampling.append(generation)
                elif not generation.sequence.pending_tokens:
                    warming.append(generation)
            self._steps += 1

            samples = self._runner.run(plan, [self._draw(generation) for generation in sampling])

            drawn = list(zip(sampling, samples, strict=True))
            self._scheduler.commit({each.sequence.id: [new.token_id] for each, new in drawn})
            now = self._advance()
            for generation, sampled in drawn:
                self._accept(generation, sampled, now)
            for generation in warming:
                self._emit(generation.abort("length", now))
        self._grammars.exchange()
        outputs, self._outputs = self._outputs, []
        return outputs

    def answer(self, query: AnyQuery) -> AnyAnswer:
        self._advance()
        if isinstance(query, StatsQuery):
            return self.stats(query.query_id, query.tenant_id)
        if isinstance(query, Purge):
            self._grammars.forget(query.tenant_id)
        return cache_queries.answer(self._scheduler.cache, query)

    def stats(self, query_id: int, tenant_id: str | None = None) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        accounts = cache.accounts.by_tenant.values()
        free_tokens = cache.pool.allocator.free_pages * cache.page_tokens
        cached_tokens = sum(account.cached_pages for account in accounts) * cache.page_tokens
        return Stats(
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
            preemptions=scheduler.preemptions,
        )

    def _advance(self) -> float:
        """Nothing can see the cache but through a command or a step, so expiry needs no timer."""
        now = self._clock()
        self._scheduler.cache.advance(now)
        return now

    def _queue_compiled(self) -> None:
        if not self._compiling:
            return
        is_idle = len(self._compiling) == len(self._generations) and not self._outputs
        self._grammars.exchange(_IDLE_SECONDS if is_idle else 0.0)
        for sequence_id, generation in list(self._compiling.items()):
            if (mask := self._grammars.peek(sequence_id)) is None:
                continue
            if mask.error:
                self._fail(generation, mask, self._advance())
            else:
                del self._compiling[sequence_id]
                self._scheduler.add(generation.sequence)

    def _draw(self, generation: Generation) -> Draw:
        draw, sequence_id = generation.draw(), generation.sequence.id
        if not generation.has_grammar:
            return draw
        return draw._replace(allowed=lambda: self._grammars.mask(sequence_id).bits)

    def _accept(self, generation: Generation, sampled: Sampled, now: float) -> None:
        sequence_id = generation.sequence.id
        if generation.has_grammar and (mask := self._grammars.mask(sequence_id)).error:
            self._fail(generation, mask, now)
            return
        self._emit(output := generation.accept(sampled, now))
        if generation.has_grammar and output.finish is None:
            self._grammars.advance(sequence_id, sampled.token_id)

    def _fail(self, generation: Generation, mask: Mask, now: float) -> None:
        self._emit(generation.abort("error" if mask.is_lost else "too_complex", now, mask.error))

    def _emit(self, output: Output) -> None:
        if output.finish is not None:
            sequence = self._generations.pop(output.sequence_id).sequence
            self._grammars.close(sequence.id)
            if self._compiling.pop(sequence.id, None) is None:
                self._scheduler.end(sequence)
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
