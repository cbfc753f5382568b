"""Builds an engine from its settings."""

import os
from pathlib import Path

from kvgrove.engine import sizing
from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.engine import Engine
from kvgrove.engine.grammar_messages import Setup
from kvgrove.engine.grammars import Grammars
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduler import Scheduler
from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.selection import select_backend
from kvgrove.models.checkpoint import load_decoder
from kvgrove.models.config import read_config
from kvgrove.models.identity import CheckpointHash
from kvgrove.protocol import (
    EngineSettings,
    ModelInfo,
)
from kvgrove_radix.cache import NoPrefixCache, PrefixCache
from kvgrove_radix.rules import Rules


@sizing.refusing_what_does_not_fit()
def load_engine(settings: EngineSettings) -> Engine:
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
    overlaps = settings.async_scheduling
    if overlaps is None:
        overlaps = backend.device.type == "cuda"
    scheduler = Scheduler(cache, limits)
    return Engine(info, scheduler, runner, detokenizer, eos_token_ids, grammars, overlaps=overlaps)
