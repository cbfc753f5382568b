"""The fixed factors of 8-bit KV: a checkpoint's own, and the rest measured on a short text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kvgrove.engine.packing import pack
from kvgrove.engine.plan import Chunk, ChunkState, page_table
from kvgrove.errors import StartError
from kvgrove.kernels.formats import FP8_MAX, Fp8KV, Int8KV, KVFormat
from kvgrove.kernels.interface import Attention, HeadNorm, KVShape, Rotary
from kvgrove.kernels.kv_cache import KVCache, layout_on
from kvgrove.kernels.reference import ReferenceBackend, ReferencePool
from kvgrove.models.config import ModelConfig
from kvgrove.models.decoder import Decoder
from kvgrove.models.folder.tokenizer import load_tokenizer
from kvgrove.models.weights.checkpoint import Checkpoint
from kvgrove.models.weights.files import StoredTensor
from kvgrove.protocol import KVType

# e4m3 keeps its precision over a range of 28,000 to 1, so room at the top costs next to nothing.
HEADROOM = 4.0
# A bound on the harm of an element that other texts use more than the calibration text does.
MOST_SMOOTHING = 16
MAX_CALIBRATION_TOKENS = 256
CALIBRATION_TEXT = """\
You are a careful assistant. Answer briefly, and call a tool when one fits.

User: Our ferry leaves Oslo at 07:45 on 3 May 2031. Is $1,280.50 enough for two cabins?
Assistant: {"name": "find_fares", "arguments": {"cabins": 2, "refundable": true}}

def mean(xs: list[float]) -> float:
    return sum(xs) / len(xs)  # fails if xs == []

The river rose all night, and by morning nobody remembered where the old road had been.
Où est la gare ? Der Zug fährt gleich ab. Спасибо! 明天会下雨吗。 ありがとう 🙂
| x | 2^x |
|---|-----|
| 9 | 512 |
"""
# Exporters differ in what stands before the last part: nothing, `attn.`, or `k_proj.`.
_STORED_SCALE = re.compile(r"(.*\.self_attn)\.(?:\w+\.)?([kv])_scale")


class _Sample(NamedTuple):
    """What a KV cache group saw of the calibration text, in float32."""

    shape: KVShape
    keys: Tensor  # [layers, tokens, KH, D]
    values: Tensor
    query_squares: Tensor  # [layers, KH, D]: their sum over the queries that read each KV head


class _QueryMeter(Attention):
    def __init__(self, attention: Attention, squares: Tensor) -> None:
        self._attention = attention
        self._squares = squares

    def rotate_and_write(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        return self._attention.rotate_and_write(layer, qkv, rotary, norm)

    def attend(
        self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        by_kv_head = torch.unflatten(queries.float(), 1, (self._squares.shape[1], -1))
        self._squares[layer] += by_kv_head.square().sum((0, 2))
        return self._attention.attend(layer, queries, scale, sinks)


def find_formats(kv_type: KVType, folder: Path, decoder: Decoder) -> Sequence[KVFormat]:
    """For `Decoder.kv_shapes`. Every rank calls it: calibration runs the model."""
    if kv_type == "int8":
        return [_smoothing_for(sample) for sample in _calibrate(folder, decoder)]
    return find_scales(folder, decoder) if kv_type == "fp8" else []


@torch.inference_mode()
def find_scales(folder: Path, decoder: Decoder) -> list[Fp8KV]:
    """fp8's scales, for this rank's KV heads in each group."""
    groups, stored = decoder.shard.kv_groups, _stored_scales(folder, decoder.config)
    wanted = {(kind, layer.name) for kind in "kv" for group in groups for layer in group.layers}
    if wanted <= stored.keys():
        sizes = [(2, len(group.layers), len(group.kv_heads)) for group in groups]
        found = [Fp8KV(*torch.empty(size)) for size in sizes]
    else:
        found = [_scales_for(sample) for sample in _calibrate(folder, decoder)]
    for group, scales in zip(groups, found, strict=True):
        for kind, by_layer in (("k", scales.key_scales), ("v", scales.value_scales)):
            for layer, row in zip(group.layers, by_layer, strict=True):
                if tensor := stored.get((kind, layer.name)):
                    of_all_heads = _read(tensor, group.group.kv_heads.units)
                    row.copy_(of_all_heads[group.kv_heads.start : group.kv_heads.stop])
    return found


def _stored_scales(folder: Path, config: ModelConfig) -> dict[tuple[str, str], StoredTensor]:
    """By "k" or "v", and the attention layer's name."""
    if not config.quantization.has_fp8_kv_scales:
        return {}
    return {
        (match[2], match[1]): tensor
        for name, tensor in Checkpoint(folder, config).tensors.items()
        if (match := _STORED_SCALE.fullmatch(name))
    }


def _read(stored: StoredTensor, kv_heads: int) -> Tensor:
    scales = stored.read().float().flatten()
    if len(scales) not in (1, kv_heads) or not (scales.isfinite() & (scales > 0)).all():
        raise StartError(
            f"{stored.name} in {stored.path} must be one positive number, or one for each of the "
            f"{kv_heads} KV heads. It has {len(scales)}, starting with {scales[:4].tolist()}."
        )
    return scales.expand(kv_heads)


@torch.inference_mode()
def _calibrate(folder: Path, decoder: Decoder) -> list[_Sample]:
    token_ids = _calibration_tokens(folder, decoder)
    tokens = len(token_ids)
    # The reference's pools work beside any back end, compile nothing, and have a known layout.
    reference = ReferenceBackend(decoder.backend.device, decoder.backend.activation_dtype)
    shapes = decoder.kv_shapes(tokens)
    layout = layout_on(reference, shapes, decoder.shard.graph.recurrent_layers)
    cache = KVCache(reference, shapes, 1 + layout.recurrent_pages, layout)
    state = ChunkState(page_table(range(1, 1 + layout.recurrent_pages)), b"", 0)
    chunk = Chunk(0, 0, token_ids, page_table([0]), samples=False, state=state)
    batch = pack([chunk], tokens, layout.state_size()).batch
    device = reference.device
    squares = [torch.zeros(s.layers, s.kv_heads, s.head_dim, device=device) for s in shapes]
    decoder.unfused().run(
        torch.tensor(token_ids, device=device),
        torch.from_numpy(batch.positions).to(device),
        list(map(_QueryMeter, cache.attention(batch), squares)),
        torch.zeros(1, dtype=torch.int64, device=device),  # or the last layer would not attend
        cache.recurrent_state(batch),
    )
    samples = []
    for pool, query_squares in zip(cache.pools, squares, strict=True):
        kv = cast(ReferencePool, pool).storage[:, :, 0].float().cpu()
        if not (kv.isfinite().all() and query_squares.isfinite().all()):
            raise StartError(
                f"The model's keys or values are not finite in {decoder.backend.dtype}, so 8-bit "
                "KV has no scales. Try --dtype bfloat16 or float32."
            )
        samples.append(_Sample(pool.shape, kv[0], kv[1], query_squares.cpu()))
    return samples


def _smoothing_for(sample: _Sample) -> Int8KV:
    """Makes each element as large in keys as in queries, where rounding both costs least."""
    pairs = sample.shape.rotary_pairs

    def log_sizes(squares: Tensor) -> Tensor:
        low, high, rest = squares.tensor_split((pairs, 2 * pairs), dim=2)
        pooled = torch.cat((low + high, low + high, 2 * rest), dim=2)
        floor = pooled.median(2, keepdim=True).values / 8 + torch.finfo(torch.float32).tiny
        return (pooled + floor).log2() / 2

    logs = (log_sizes(sample.keys.square().sum(1)) - log_sizes(sample.query_squares)) / 2
    # Powers of two change no bit of a mantissa.
    factors = (logs - logs.mean(2, keepdim=True)).round().exp2()
    return Int8KV(factors.clamp(1 / MOST_SMOOTHING, MOST_SMOOTHING))


def _scales_for(sample: _Sample) -> Fp8KV:
    shape, keys, values, _ = sample
    # At some position, either element of a pair that rotates has the pair's whole length.
    pairs = shape.rotary_pairs
    low, high, rest = keys.tensor_split((pairs, 2 * pairs), dim=3)
    key_sizes = torch.cat((torch.hypot(low, high), rest.abs()), dim=3)
    peaks = torch.stack((key_sizes.amax((1, 3)), values.abs().amax((1, 3))))
    # Powers of two hide the rounding differences between back ends, devices and numbers of ranks.
    wanted = torch.where(peaks > 0, peaks * HEADROOM / FP8_MAX, 1.0)
    return Fp8KV(*wanted.log2().ceil().exp2())


def _calibration_tokens(folder: Path, decoder: Decoder) -> list[int]:
    """With the tokens that open and end a text, whose KV is unlike any other's."""
    config = decoder.config
    text = load_tokenizer(folder).encode(CALIBRATION_TEXT).ids
    ends = sorted(config.eos_token_ids)
    token_ids = text[: MAX_CALIBRATION_TOKENS - len(ends)] + ends
    return [token for token in token_ids if token < config.vocab_size]
