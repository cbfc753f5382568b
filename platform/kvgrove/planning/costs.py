"""What one GPU of a replica holds, and how long it needs for a step."""

from kvgrove.kernels import ops
from kvgrove.models.config import ModelConfig
from kvgrove.models.graph import Graph
from kvgrove.models.sharding import Shard
from kvgrove.planning.gpus import GPU
from kvgrove.settings import Settings

GIB = 2**30

# Assumptions, not measurements. docs/reference/commands.md lists them.
BANDWIDTH_SHARE = 0.75
FLOPS_SHARE = 0.5
_FLOAT32_FLOPS_SHARE = 1 / 16  # it uses no tensor cores
_SUM_SECONDS = 10e-6  # for the ranks to add up a few rows
_RUNTIME_BYTES = GIB  # the CUDA context and graphs, and as much again for NCCL
_LOGIT_COPIES = 8  # in float32, while the sampler sorts


class Costs:
    """Raises StartError for a tensor parallel size that does not divide the model."""

    def __init__(self, config: ModelConfig, settings: Settings, gpu: GPU) -> None:
        auto_dtype = "bfloat16" if config.dtype == "float32" else config.dtype
        self.dtype = auto_dtype if settings.dtype == "auto" else settings.dtype
        self._config = config
        self._ranks = settings.tensor_parallel_size
        self._shard = shard = Shard(config, 0, self._ranks)
        self._value_bytes = 4 if self.dtype == "float32" else 2

        self.weight_bytes = shard.parameters * self._value_bytes
        kv_value_bytes = 1 if settings.kv_cache_dtype == "fp8" else self._value_bytes
        self.kv_token_bytes = shard.kv_values_per_token * kv_value_bytes

        # A step looks up a few rows of the embedding, and multiplies by all of the output matrix.
        self._vocabulary_values = config.vocab_size * config.model.hidden_size // self._ranks
        matrices = 1 if config.model.tied_embeddings else 2
        self._layer_values = shard.parameters - matrices * self._vocabulary_values
        self._all_reduces = [op for op in shard.graph.ops if isinstance(op, ops.AllReduce)]
        self._reduced_values = sum(op.output.width for op in self._all_reduces)
        self._bytes_per_second = gpu.gb_per_second * 1e9 * BANDWIDTH_SHARE
        self._link_bytes_per_second = gpu.link_gb_per_second * 1e9 * BANDWIDTH_SHARE
        self._flops = gpu.tflops * 1e12 * FLOPS_SHARE
        if self.dtype == "float32":
            self._flops *= _FLOAT32_FLOPS_SHARE

    def working_bytes(self, step_tokens: int, sequences: int) -> int:
        """All that is neither weights nor KV."""
        config, shard = self._config, self._shard
        token_bytes = _activation_values(shard.graph) // shard.num_layers * self._value_bytes
        logit_bytes = min(sequences, step_tokens) * config.vocab_size * 4 * _LOGIT_COPIES
        return min(self._ranks, 2) * _RUNTIME_BYTES + step_tokens * token_bytes + logit_bytes

    def step_seconds(
        self, decodes: int, context_tokens: float, prompt_tokens: float = 0, position: float = 0
    ) -> float:
        """For decodes that share no KV, and prompt tokens at this mean position."""
        tokens = decodes + prompt_tokens
        weight_values = self._layer_values + self._vocabulary_values
        reading = weight_values * self._value_bytes / self._bytes_per_second
        products = 2 * (tokens * self._layer_values + decodes * self._vocabulary_values)
        return (
            max(reading, products / self._flops)
            + decodes * context_tokens * self.kv_token_bytes / self._bytes_per_second
            + self._attention_seconds(prompt_tokens, position)
            + self._link_seconds(tokens)
            + len(self._all_reduces) * _SUM_SECONDS
        )

    def prompt_seconds(self, tokens: float, position: float) -> float:
        """What prompt tokens add to steps that run anyway."""
        products = 2 * tokens * self._layer_values / self._flops
        return products + self._attention_seconds(tokens, position) + self._link_seconds(tokens)

    def _attention_seconds(self, tokens: float, position: float) -> float:
        width = self._shard.num_layers * self._shard.num_heads * self._shard.head_dim
        return 4 * tokens * position * width / self._flops

    def _link_seconds(self, tokens: float) -> float:
        """An all-reduce sends its rows around a ring."""
        row_bytes = self._reduced_values * self._value_bytes
        sent_share = 2 * (self._ranks - 1) / self._ranks
        return tokens * row_bytes * sent_share / self._link_bytes_per_second


def _activation_values(graph: Graph) -> int:
    """How many values the layers write for one token."""
    values = 0
    for op in graph.ops:
        if isinstance(op, ops.Matmul) and graph.matrices[op.matrix].is_gated:
            values += 3 * op.output.width  # the gate, the up and their product
        elif isinstance(op, ops.Matmul | ops.AddNorm | ops.WriteKV | ops.Attend):
            values += op.output.width
    return values
