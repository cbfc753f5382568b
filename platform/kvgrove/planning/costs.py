"""What one GPU of a replica holds, and how long it needs for a step."""

from collections import Counter

from kvgrove.kernels import ops
from kvgrove.kernels.page_layout import FLOAT_BYTES, GroupSize, int8_head_bytes, lay_out
from kvgrove.models.config import ModelConfig
from kvgrove.models.graph import Graph
from kvgrove.models.sharding import Shard
from kvgrove.planning.gpus import GPU
from kvgrove.planning.rates import BANDWIDTH_SHARE, Rates, assumed_rates
from kvgrove.planning.weight_sizes import WeightSizes, experts_per_token
from kvgrove.protocol import KVType
from kvgrove.settings import Settings

GIB = 2**30
MAX_GRAPH_TOKENS = 512  # the engine's own limit. A test holds the two together

# Assumptions, not measurements. docs/reference/commands.md lists them.
_FLOAT32_FLOPS_SHARE = 1 / 16  # it uses no tensor cores
_SUM_SECONDS = 10e-6  # for the ranks to add up a few rows
_RUNTIME_BYTES = GIB  # the CUDA context and graphs, and as much again for NCCL
_NO_WINDOW = 2**63
_LOGIT_COPIES = 8  # in float32: the graphs' logits with drafts, and the sampler's scores and counts


class Costs:
    """Raises StartError for a tensor parallel size that does not divide the model."""

    def __init__(
        self, config: ModelConfig, settings: Settings, gpu: GPU, rates: Rates | None = None
    ) -> None:
        self.rates = rates = rates or assumed_rates(gpu)
        auto_dtype = "bfloat16" if config.dtype == "float32" else config.dtype
        self.dtype = auto_dtype if settings.dtype == "auto" else settings.dtype
        self._config = config
        self._graph_tokens = 0 if settings.enforce_eager else MAX_GRAPH_TOKENS
        self._overlaps = settings.async_scheduling is not False
        self._ranks = settings.tensor_parallel_size
        self._shard = shard = Shard(config, 0, self._ranks)
        self._value_bytes = 4 if self.dtype == "float32" else 2

        self._weights = WeightSizes(shard, self._value_bytes, settings.quantization)
        self.weight_bytes = self._weights.resident_bytes
        page_tokens, states = settings.block_size, shard.graph.recurrent_layers
        token_bytes = [  # of one layer in each group
            len(each.kv_heads) * self._head_bytes(each.group.head_dim, settings.kv_cache_dtype)
            for each in shard.kv_groups
        ]
        groups = [
            GroupSize(len(each.layers), size * page_tokens, each.group.window)
            for each, size in zip(shard.kv_groups, token_bytes, strict=True)
        ]
        context_tokens = settings.max_model_len or config.max_context_tokens
        self.layout = lay_out(page_tokens, groups, states, context_tokens)
        self._recurrent_bytes = sum(each.count * each.values * FLOAT_BYTES for each in states)

        # A layer reads only its window. Both are summed by window.
        self._query_widths: Counter[int] = Counter()
        self._kv_read_bytes: Counter[int] = Counter()
        for op in _attentions(shard.graph):
            window = shard.kv_groups[op.group].group.window or _NO_WINDOW
            self._query_widths[window] += op.output.width
            self._kv_read_bytes[window] += token_bytes[op.group]

        self._all_reduces = [op for op in shard.graph.ops if isinstance(op, ops.AllReduce)]
        self._reduced_values = sum(op.output.width for op in self._all_reduces)
        self._bytes_per_second = rates.gb_per_second * 1e9
        self._link_bytes_per_second = gpu.link_gb_per_second * 1e9 * BANDWIDTH_SHARE
        self._flops = rates.tflops * 1e12
        if self.dtype == "float32":
            self._flops *= _FLOAT32_FLOPS_SHARE

    def working_bytes(self, step_tokens: int, sequences: int) -> int:
        """All that is neither weights nor KV."""
        config, shard = self._config, self._shard
        mixers = [op for op in shard.graph.ops if isinstance(op, ops.Attend | ops.Convolve)]
        token_bytes = _activation_values(shard.graph) // len(mixers) * self._value_bytes
        logit_bytes = min(sequences, step_tokens) * config.vocab_size * 4 * _LOGIT_COPIES
        return min(self._ranks, 2) * _RUNTIME_BYTES + step_tokens * token_bytes + logit_bytes

    def step_seconds(
        self, decodes: int, context_tokens: float, prompt_tokens: float = 0, position: float = 0
    ) -> float:
        """For decodes that share no KV, and prompt tokens at this mean position.

        The device runs a step while the host launches it and, with overlap, plans the next.
        """
        device = self._device_seconds(decodes, context_tokens, prompt_tokens, position)
        scheduling, launching = self._host_seconds(decodes, prompt_tokens)
        if self._overlaps:
            return max(device, scheduling + launching)
        return max(device, launching) + scheduling

    def host_seconds(self, decodes: int, prompt_tokens: float = 0) -> float:
        """The host's part of a step."""
        return sum(self._host_seconds(decodes, prompt_tokens))

    def _host_seconds(self, decodes: int, prompt_tokens: float) -> tuple[float, float]:
        """To schedule, and to launch the operations one by one if no CUDA graph holds the step."""
        rates, sequences = self.rates, decodes + (prompt_tokens > 0)
        scheduling_us = rates.host_step_us + sequences * rates.host_sequence_us
        is_graph = decodes + prompt_tokens <= self._graph_tokens
        launching_us = 0 if is_graph else len(self._shard.graph.ops) * rates.host_operation_us
        return scheduling_us / 1e6, launching_us / 1e6

    def _device_seconds(
        self, decodes: int, context_tokens: float, prompt_tokens: float, position: float
    ) -> float:
        tokens = decodes + prompt_tokens
        weights = self._weights
        reading = weights.step_bytes(tokens) / self._bytes_per_second
        products = 2 * (tokens * weights.token_values + decodes * weights.output_values)
        kv_bytes = decodes * _within_windows(self._kv_read_bytes, context_tokens)
        kv_bytes += decodes * 2 * self._recurrent_bytes  # read and written
        return (
            max(reading, products / self._flops)
            + kv_bytes / self._bytes_per_second
            + self._attention_seconds(prompt_tokens, position)
            + self._link_seconds(tokens)
            + len(self._all_reduces) * _SUM_SECONDS
        )

    def prompt_seconds(self, tokens: float, position: float) -> float:
        """What prompt tokens add to steps that run anyway."""
        products = 2 * tokens * self._weights.token_values / self._flops
        return products + self._attention_seconds(tokens, position) + self._link_seconds(tokens)

    def _head_bytes(self, head_dim: int, kv_type: KVType) -> int:
        """Of one token's key and value."""
        if kv_type == "int8":
            return int8_head_bytes(head_dim)
        return 2 * head_dim * (1 if kv_type == "fp8" else self._value_bytes)

    def _attention_seconds(self, tokens: float, position: float) -> float:
        return 4 * tokens * _within_windows(self._query_widths, position) / self._flops

    def _link_seconds(self, tokens: float) -> float:
        """An all-reduce sends its rows around a ring."""
        row_bytes = self._reduced_values * self._value_bytes
        sent_share = 2 * (self._ranks - 1) / self._ranks
        return tokens * row_bytes * sent_share / self._link_bytes_per_second


def _within_windows(by_window: Counter[int], context_tokens: float) -> float:
    """The sum of amounts for one token of context, over the tokens that each window shows."""
    return sum(amount * min(context_tokens, window) for window, amount in by_window.items())


def _attentions(graph: Graph) -> list[ops.Attend]:
    return [op for op in graph.ops if isinstance(op, ops.Attend)]


def _activation_values(graph: Graph) -> int:
    """How many values the layers write for one token."""
    values = 0
    for op in graph.ops:
        if isinstance(op, ops.Matmul) and graph.matrices[op.matrix].glu:
            values += 3 * op.output.width  # the gate, the up and their product
        elif isinstance(op, ops.Matmul | ops.AddNorm | ops.WriteKV | ops.Attend):
            values += op.output.width
    for name, top_k in experts_per_token(graph).items():
        declared, _ = graph.experts[name]
        values += top_k * (declared.intermediate_size + declared.hidden_size)
    return values
