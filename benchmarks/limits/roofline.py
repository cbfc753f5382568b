"""The least time that a model's prompts and decodes can take on a machine with given peaks."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.limits.machine import Peaks
from kvgrove.bench.driver import Run
from kvgrove.kernels import ops
from kvgrove.kernels.formats import Int4
from kvgrove.kernels.ops import Op
from kvgrove.kernels.selection import WEIGHT_FORMATS
from kvgrove.models.config import ModelConfig
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.declarations import Part, Projection
from kvgrove.models.weights.precision import Precision
from kvgrove.planning.weight_sizes import WeightSizes, experts_per_token

_FLOAT32_BYTES = 4
_INT4_BYTES = 17 / 32  # with its group's grid
_NO_WINDOW = 2**63


class _QuantizedSizes(WeightSizes):
    """With `--quantization`, which applies to whatever the checkpoint has not quantised."""

    def __init__(self, shard: Shard, value_bytes: int, quantization: str) -> None:
        self._precision = Precision(WEIGHT_FORMATS[quantization], shard.graph)
        super().__init__(shard, value_bytes if quantization == "none" else 1)

    def _bytes_of(self, part: Part, stored_with: Projection | None = None) -> int:
        is_packed = self._quantization.scheme_of(part.projection.name) is not None
        if not is_packed and isinstance(self._precision.of_projection(part.projection), Int4):
            return round(part.values * _INT4_BYTES)
        return super()._bytes_of(part)


class Roofline:
    """Counts only what no kernel can avoid: products, and bytes of weights, KV and state."""

    def __init__(self, config: ModelConfig, quantization: str, kv_cache_dtype: str) -> None:
        self._shard = shard = Shard(config)
        value_bytes = _FLOAT32_BYTES if config.dtype == "float32" else 2
        self._weights = _QuantizedSizes(shard, value_bytes, quantization)
        self._kv_value_bytes = value_bytes if kv_cache_dtype == "auto" else 1
        dense = "bfloat16_products" if config.dtype == "bfloat16" else "float32_products"
        self._matrix_peak = dense if quantization == "none" else "int8_products"
        self._attention_peak = "int8_products" if kv_cache_dtype == "int8" else dense

    def prefill_seconds(self, peaks: Peaks, start: int, stop: int) -> float:
        """For a prompt's tokens[start:stop], which skip all that follows the last layer's KV."""
        return self._arithmetic_seconds(peaks, self._shard.graph.ops_for_kv(), range(start, stop))

    def decode_seconds(self, peaks: Peaks, context_tokens: int, sequences: int = 1) -> float:
        """For one step, whose sequences are taken to share all their KV."""
        graph = self._shard.graph
        read_bytes = self._weights.step_bytes(sequences)
        for op in graph.ops:
            if isinstance(op, ops.Attend):
                group, _, _, kv_heads = self._shard.kv_groups[op.group]
                tokens = min(context_tokens, group.window or _NO_WINDOW)
                read_bytes += tokens * 2 * len(kv_heads) * group.head_dim * self._kv_value_bytes
            elif isinstance(op, ops.Recurrence):
                read_bytes += sequences * op.units.count * op.units.values * _FLOAT32_BYTES
        positions = [context_tokens - 1] * sequences
        arithmetic_seconds = self._arithmetic_seconds(peaks, graph.ops, positions)
        return max(read_bytes / peaks.read_bytes, arithmetic_seconds)

    def _arithmetic_seconds(
        self, peaks: Peaks, run: Sequence[Op], positions: Sequence[int]
    ) -> float:
        graph = self._shard.graph
        top_k = experts_per_token(graph)
        in_matrices = in_attention = in_scans = 0
        for op in run:
            if isinstance(op, ops.Matmul):
                in_matrices += sum(part.values for part in graph.matrices[op.matrix].parts)
            elif isinstance(op, ops.Logits):
                in_matrices += self._weights.output_values
            elif isinstance(op, ops.Experts):
                in_matrices += top_k[op.experts] * graph.experts[op.experts][0].values_of_one
            elif isinstance(op, ops.Attend):
                window = self._shard.kv_groups[op.group].group.window or _NO_WINDOW
                scores = sum(min(position + 1, window) for position in positions)
                in_attention += 2 * scores * op.output.width
            elif isinstance(op, ops.Scan):
                passes = 3 if isinstance(op, ops.DeltaRule) else 2  # over the state, for a token
                in_scans += passes * op.units.count * op.units.values
        rates: dict[str, float] = peaks._asdict()
        return (
            len(positions) * in_matrices / rates[self._matrix_peak]
            + in_attention / rates[self._attention_peak]
            + len(positions) * in_scans / peaks.float32_products
        )


class Speed(NamedTuple):
    """In tokens a second."""

    measured: float
    limit: float


def speeds_of(run: Run, roofline: Roofline, peaks: Peaks) -> dict[str, Speed]:
    """By name: a lone request's prefill and decode, or else the whole run's output."""
    streams = run.scenario.concurrency
    prefill_seconds = decode_seconds = 0.0
    for reply in run.replies:
        prompt, output = reply.prompt_tokens, reply.output_tokens
        prefill_seconds += roofline.prefill_seconds(peaks, reply.cached_tokens or 0, prompt)
        step_seconds = roofline.decode_seconds(peaks, prompt + output // 2, streams)
        decode_seconds += (output - 1) * step_seconds / streams
    name = run.scenario.name
    if len(run.replies) > 1:
        tokens = sum(reply.output_tokens for reply in run.replies)
        limit = tokens / (prefill_seconds + decode_seconds)
        return {f"{name}, output": Speed(tokens / run.seconds, limit)}
    (reply,) = run.replies
    computed, decoded = reply.prompt_tokens - (reply.cached_tokens or 0), reply.output_tokens - 1
    first_seconds = reply.token_seconds[0]
    decode_rate = decoded / (reply.finish_seconds - first_seconds)
    return {
        f"{name}, prefill": Speed(computed / first_seconds, computed / prefill_seconds),
        f"{name}, decode": Speed(decode_rate, decoded / decode_seconds),
    }
