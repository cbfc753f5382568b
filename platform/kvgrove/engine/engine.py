"""The engine: a step is plan, run, commit."""

import time
from collections.abc import Callable
from pathlib import Path

from kvgrove.engine import sizing
from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.generation import Generation
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduler import Scheduler
from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.selection import select_backend
from kvgrove.models.checkpoint import load_decoder
from kvgrove.models.config import read_config
from kvgrove.models.identity import CheckpointHash
from kvgrove.protocol import (
    CacheAnswer,
    CacheQuery,
    EngineSettings,
    ModelInfo,
    Output,
    Stats,
    Submit,
    TenantCacheStats,
)
from kvgrove_radix.cache import NoPrefixCache, PrefixCache
from kvgrove_radix.node import Namespace
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.tokens import as_tokens


class Engine:
    """Single-threaded. Every submitted sequence gets one Output with `finish`, from `step`."""

    def __init__(
        self,
        info: ModelInfo,
        scheduler: Scheduler,
        runner: Runner,
        detokenizer: Detokenizer,
        eos_token_ids: frozenset[int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.info = info
        self._scheduler = scheduler
        self._runner = runner
        self._detokenizer = detokenizer
        self._eos_token_ids = eos_token_ids
        self._clock = clock
        self._generations: dict[int, Generation] = {}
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
        cache = cache_type(pages, page_tokens, POLICIES[settings.eviction_policy]())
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
        return cls(info, Scheduler(cache, limits), runner, detokenizer, config.eos_token_ids)

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._outputs)

    def submit(self, submit: Submit) -> None:
        now = self._clock()
        generation = Generation(submit, self._detokenizer, self._eos_token_ids, now)
        if problem := self._problem_with(submit):
            self._outputs.append(generation.abort("error", now, problem))
            return
        self._generations[submit.sequence_id] = generation
        self._scheduler.add(generation.sequence)

    def cancel(self, sequence_id: int) -> None:
        if generation := self._generations.get(sequence_id):
            self._emit(generation.abort("cancelled", self._clock()))

    def step(self) -> list[Output]:
        plan = self._scheduler.plan()
        if plan.chunks:
            now = self._clock()
            sampling = []
            for chunk in plan.chunks:
                generation = self._generations[chunk.sequence_id]
                generation.mark_scheduled(now)
                self._forward_tokens += len(chunk.token_ids)
                if chunk.samples:
                    sampling.append(generation)
            self._steps += 1

            samples = self._runner.run(plan, [generation.draw() for generation in sampling])

            drawn = list(zip(sampling, samples, strict=True))
            self._scheduler.commit({each.sequence.id: [new.token_id] for each, new in drawn})
            now = self._clock()
            for generation, sampled in drawn:
                self._emit(generation.accept(sampled, now))
        outputs, self._outputs = self._outputs, []
        return outputs

    def lookup(self, query: CacheQuery) -> CacheAnswer:
        namespace = Namespace(query.tenant_id, query.cache_salt)
        cached_tokens = self._scheduler.cache.lookup(namespace, as_tokens(query.prompt))
        return CacheAnswer(query.query_id, cached_tokens)

    def stats(self, query_id: int) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        page_tokens, idle = cache.page_tokens, cache.idle_pages_by_tenant
        return Stats(
            query_id=query_id,
            policy=cache.policy.name,
            capacity_tokens=self.info.capacity_tokens,
            free_tokens=cache.allocator.free_pages * page_tokens,
            cached_tokens=cache.idle_pages * page_tokens,
            held_tokens=cache.held_pages * page_tokens,
            tenants={
                tenant: TenantCacheStats(
                    idle[tenant] * page_tokens, (pages - idle[tenant]) * page_tokens
                )
                for tenant, pages in cache.allocator.pages_by_tenant.items()
            },
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting),
            steps=self._steps,
            forward_tokens=self._forward_tokens,
            preemptions=scheduler.preemptions,
        )

    def _emit(self, output: Output) -> None:
        self._outputs.append(output)
        if output.finish is not None:
            self._scheduler.end(self._generations.pop(output.sequence_id).sequence)

    def _problem_with(self, submit: Submit) -> str:
        """The gateway checks these first. One that slipped by would hang or crash every tenant."""
        total_tokens = len(submit.prompt) + submit.sampling.max_tokens
        if not submit.prompt:
            return "The prompt is empty."
        if total_tokens > self.info.context_tokens:
            return f"Prompt and output need {total_tokens} tokens; {self.info.context_tokens} fit."
        if (token_id := max(submit.prompt)) >= self.info.vocab_size:
            return f"Token id {token_id} is outside the vocabulary of {self.info.vocab_size}."
        return ""
