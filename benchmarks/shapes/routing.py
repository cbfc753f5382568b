"""How evenly a model's routers spread a text's tokens over the experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.engine.packing import pack
from kvgrove.engine.plan import Chunk, ChunkState, page_table
from kvgrove.kernels.interface import ExpertLayer
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.decoder import Decoder
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings

_PAGE_TOKENS = 16


@dataclass(frozen=True)
class Spread:
    choices: Tensor  # how many tokens chose each expert

    @property
    def effective_share(self) -> float:
        """The share of the experts that, if chosen equally, would give the same entropy."""
        entropy = torch.special.entr(self.choices / self.choices.sum()).sum()
        return float(entropy.exp()) / len(self.choices)

    @property
    def is_wide(self) -> bool:
        """Routers are trained to balance their load. A collapsed one would flatter any server."""
        return self.effective_share >= 0.5 and float((self.choices > 0).float().mean()) >= 0.9

    def __str__(self) -> str:
        busiest = self.choices.max() / self.choices.float().mean()
        return (
            f"{int(self.choices.count_nonzero())} of {len(self.choices)} experts used, in effect "
            f"{self.effective_share:.0%}; the busiest has {busiest:.1f} times the mean load"
        )


@torch.inference_mode()
def measure_spread(folder: Path, token_ids: Sequence[int]) -> dict[str, Spread]:
    """By the name of each layer's experts, over one prompt. Empty for a dense model."""
    config = read_config(folder)
    if not (declared := Shard(config).graph.experts):
        return {}
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), config.dtype)
    loaded = load_decoder(folder, config, backend)
    spreads: dict[str, Spread] = {}

    def counting(name: str, experts: ExpertLayer, x: Tensor, routes: Tensor) -> Tensor:
        chosen = routes.chunk(2, dim=1)[0].flatten().long()
        spreads[name] = Spread(chosen.bincount(minlength=declared[name][0].count))
        return experts(x, routes)

    experts = {name: partial(counting, name, each) for name, each in loaded.weights.experts.items()}
    weights = replace(loaded.weights, experts=experts)
    _run_prompt(Decoder(loaded.shard, loaded.group, backend, weights), token_ids)
    return spreads


def _run_prompt(decoder: Decoder, token_ids: Sequence[int]) -> None:
    """Every token is sampled, so that the last layer routes them all."""
    shapes = decoder.kv_shapes(_PAGE_TOKENS)
    layout = decoder.page_layout(shapes, 0)
    kv_pages = -(-len(token_ids) // _PAGE_TOKENS)
    cache = KVCache(decoder.backend, shapes, kv_pages + layout.recurrent_pages, layout)
    state = ChunkState(page_table(range(kv_pages, kv_pages + layout.recurrent_pages)), b"", 0)
    chunk = Chunk(0, 0, list(token_ids), page_table(range(kv_pages)), True, state=state)
    batch, tokens, *_ = pack([chunk], _PAGE_TOKENS, layout.state_size())
    decoder.forward(torch.from_numpy(tokens), batch, cache, torch.arange(len(tokens)))
