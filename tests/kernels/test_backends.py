"""Every back end, in each of its types, against the reference in float32."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from kvgrove.kernels.formats import DENSE, Fp8KV
from kvgrove.kernels.interface import KVShape, Rotary
from kvgrove.kernels.kv_cache import KVCache
from tests.kernels.backends import BACKENDS, HAS_FP8, ON_GPU, TORCH_BACKENDS
from tests.kernels.stepping import (
    NORM_EPS,
    Stepper,
    Twins,
    activation,
    angles_at,
    assert_close,
    exact_backend,
    random,
    random_qkv,
)

SHAPE = KVShape(layers=2, heads=4, kv_heads=2, head_dim=32, page_tokens=16)
# (tokens already in the pool, tokens in this step): decodes and chunks on both sides of page edges.
RAGGED = [(0, 1), (15, 1), (0, 17), (16, 1), (21, 43), (130, 1), (31, 2)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param()


@pytest.fixture(params=TORCH_BACKENDS)
def torch_backend(request):
    return request.param()


def check_batch(backend, shape, spans, **options):
    """On shuffled pages, where page 0, which pads the tables, holds only NaN."""
    counts = [-(-(start + count) // shape.page_tokens) for start, count in spans]
    free = Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    tables = [[free.pop() for _ in range(count)] for count in counts]
    chunks = [(start, count, table) for (start, count), table in zip(spans, tables, strict=True)]
    twins = Twins(backend, shape, sum(counts) + 1, **options)
    twins.write([(0, start, table) for start, _, table in chunks if start])
    twins.assert_same_attention(chunks)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(2, 2, 64), (6, 2, 64), (4, 1, 128), (7, 1, 80), (20, 1, 16)],
)
def test_a_ragged_batch_on_scattered_pages(backend, heads, kv_heads, head_dim):
    check_batch(backend, KVShape(1, heads, kv_heads, head_dim, 16), RAGGED)


def test_heads_are_normed_before_they_rotate(backend):
    check_batch(backend, SHAPE, [(5, 20), (18, 1)], head_norm=True)


@pytest.mark.parametrize("window", [1, 21])
def test_a_window_hides_earlier_tokens(backend, window):
    """The last chunk has rows from which the window hides whole blocks of their tile's keys."""
    spans = [(0, 1), (20, 1), (21, 1), (130, 1), (37, 2), (5, 90)]
    check_batch(backend, replace(SHAPE, heads=1, kv_heads=1, window=window), spans)


def test_pages_before_the_window_are_not_read(backend):
    twins = Twins(backend, replace(SHAPE, window=33), 6)
    # The first pages keep their NaN, which a weight of zero would not cancel.
    twins.write([(64, 32, [0, 0, 0, 0, 1, 2])])
    twins.assert_same_attention([(96, 1, [0, 0, 0, 0, 1, 2, 3]), (96, 5, [0, 0, 0, 0, 1, 2, 4])])


@pytest.mark.parametrize("window", [None, 7])
def test_sinks_take_part_in_the_softmax(backend, window):
    check_batch(backend, replace(SHAPE, window=window), [(0, 1), (40, 1), (3, 18)], sinks=True)


@pytest.mark.parametrize("window", [None, 270])
def test_a_split_context_counts_its_sinks_once(backend, window):
    check_batch(backend, KVShape(1, 2, 1, 32, 16, window=window), [(300, 1)], sinks=True)


@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_windows_that_end_before_inside_and_after_a_shared_path(backend, fp8):
    if fp8 and not HAS_FP8:
        pytest.skip("this GPU has no e4m3")
    kv_format = Fp8KV(*torch.full((2, 1, 1), 1 / 16)) if fp8 else DENSE
    shape, trunk = KVShape(1, 2, 1, 32, 16, kv_format, window=40), [9, 2, 14, 5, 11, 7, 1, 13]
    # With no rotation, both back ends round the very same keys to fp8.
    twins = Twins(backend, shape, 15, sinks=True, rotates=not fp8)
    twins.write([(0, 180, [*trunk, 3, 4, 6, 8]), (128, 20, [*trunk, 10, 12])])
    far, near = (180, 1, [*trunk, 3, 4, 6, 8]), (148, 2, [*trunk, 10, 12])
    twins.assert_same_attention([far, near, (128, 1, [*trunk, 0])])
    twins.write([(128, 48, [*trunk, 10, 12, 0])])
    twins.assert_same_attention([far, (175, 1, [*trunk, 10, 12, 0])])


@pytest.mark.parametrize(("head_dim", "unrotated_dim"), [(64, 32), (32, 20)])
def test_partial_rope_with_norms_of_values_and_query_scales(backend, head_dim, unrotated_dim):
    shape = KVShape(1, 2, 1, head_dim, 16, unrotated_dim=unrotated_dim)
    options = {"head_norm": True, "norms_values": True, "query_scales": True}
    check_batch(backend, shape, [(5, 14), (18, 1)], **options)


def test_heads_of_512(backend):
    check_batch(backend, KVShape(1, 2, 1, 512, 16), [(33, 1), (5, 20)], head_norm=True)


def test_a_layer_of_only_queries_stores_nothing(backend):
    twins, chunks = Twins(backend, SHAPE, 2, head_norm=True), [(17, 3, [1, 0])]
    twins.write([(0, 20, [1, 0])])
    stored, outputs = twins.subject.cache.memory.pages.clone(), []
    for each in (twins.subject, twins.reference):
        attention, queries = each.write(chunks, random(3, SHAPE.heads * SHAPE.head_dim), None)
        outputs.append(attention.attend(0, queries, 0.2))
    assert_close(*outputs, backend.dtype)
    assert torch.equal(twins.subject.cache.memory.pages, stored)


@pytest.mark.parametrize("head_dim", [32, 80])
def test_moved_slots_read_as_if_written_at_their_new_positions(backend, head_dim):
    shape = KVShape(2, 2, 2, head_dim, 16)
    moved, written = Stepper(backend, shape, 6), Stepper(backend, shape, 6)
    front, run, last = (random_qkv(shape, tokens, seed=tokens) for tokens in (3, 20, 1))
    moved.write([(26, 20, [0, 4, 5])], run, layer=1)
    # Each layer has angles of its own. Those of layer 0 would give a wrong result.
    angles = angles_at(torch.tensor([5, 3 - 26]), head_dim).to(backend.device)
    moved.pool.move(np.arange(74, 94), np.arange(19, 39), Rotary(angles.cos(), angles.sin()))
    written.write([(3, 20, [1, 2])], run, layer=1)

    outputs = []
    for each in (moved, written):
        each.write([(0, 3, [1])], front, layer=1)
        outputs.append(each.attend([(23, 1, [1, 2])], last, layer=1))
    assert_close(*outputs, backend.dtype)


@pytest.mark.parametrize("scale", [None, 0.5], ids=["plain", "fp8"])
def test_exported_pages_read_the_same_in_another_pool(backend, scale):
    scales = Fp8KV(*torch.full((2, 2, 1), scale)) if scale else DENSE
    shape = KVShape(2, 2, 1, 32, 16, scales)
    source, target = (Stepper(backend, shape, 4, dirty_pages=[0]) for _ in range(2))
    source.write([(0, 32, [3, 1])], random_qkv(shape, 32), layer=1)
    exported, last = source.cache.memory.gather([3, 1]), random_qkv(shape, 1, seed=1)
    expected = source.attend([(32, 1, [3, 1, 2])], last, layer=1)
    source.write([(0, 2, [3])], random_qkv(shape, 2, seed=2), layer=1)

    assert exported.shape == (2, source.cache.page_bytes)
    target.cache.memory.scatter([0, 2], exported)
    assert torch.equal(target.attend([(32, 1, [0, 2, 3])], last, layer=1), expected)
    rescaled = KVShape(2, 2, 1, 32, 16, Fp8KV(*torch.ones(2, 2, 1)))
    assert source.cache.page_format == target.cache.page_format
    assert source.cache.page_format != KVCache(backend, [rescaled], 1).page_format


def test_pages_of_32_tokens(backend):
    check_batch(backend, KVShape(1, 2, 1, 32, 32), [(31, 1), (32, 1), (20, 45)])


@pytest.mark.parametrize(("page_tokens", "head_dim"), [(1, 8), (5, 24), (100, 256)])
def test_odd_pages_and_heads(torch_backend, page_tokens, head_dim):
    check_batch(torch_backend, KVShape(1, 2, 1, head_dim, page_tokens), [(4, 1), (70, 33)])


def test_kv_wider_than_one_write_block(torch_backend):
    check_batch(torch_backend, KVShape(1, 9, 9, 128, 4), [(3, 2)])


@pytest.mark.skipif(not ON_GPU, reason="too slow in Triton's interpreter")
def test_a_batch_of_realistic_size(backend):
    spans = [(4000, 1), (3000, 700), (0, 1025), *((17 * n, 1) for n in range(1, 40))]
    check_batch(backend, KVShape(1, 32, 8, 128, 16), spans)


def test_sequences_that_share_leading_pages(backend):
    twins = Twins(backend, SHAPE, 12)
    twins.write([(0, 64, [7, 2, 9, 4])])
    twins.write([(32, 5, [7, 2, 3])])
    chunks = [
        (64, 1, [7, 2, 9, 4, 1]),
        (0, 3, [11]),
        (64, 1, [7, 2, 9, 4, 5]),
        (37, 1, [7, 2, 3]),
        (48, 20, [7, 2, 9, 6, 8]),
        (16, 1, [7, 10]),
    ]
    twins.assert_same_attention(chunks)


def test_layers_keep_their_own_kv(backend):
    twins = Twins(backend, SHAPE, 2)
    for layer in (0, 1):
        twins.write([(0, 20, [1, 0])], layer)
    for layer in (0, 1):
        twins.assert_same_attention([(20, 2, [1, 0])], layer)


@pytest.mark.parametrize("tokens", [1, 7, 15])
def test_a_copied_page_continues_apart_from_its_source(backend, tokens):
    twins = Twins(backend, SHAPE, 4)
    for layer in (0, 1):
        twins.write([(0, 32, [2, 0])], layer)
    twins.copy_page(0, 3)
    for layer in (0, 1):
        twins.assert_same_attention([(16 + tokens, 1, [2, 3]), (32, 1, [2, 0, 1])], layer)


def test_a_page_copied_onto_itself_keeps_its_first_tokens(backend):
    twins = Twins(backend, SHAPE, 1)
    twins.write([(0, 5, [0])])
    twins.subject.write([(5, 11, [0])], random_qkv(SHAPE, 11).fill_(torch.nan))
    twins.copy_page(0, 0)
    twins.assert_same_attention([(5, 2, [0])])


def test_scores_far_from_zero_do_not_overflow(backend):
    shape = KVShape(1, 1, 1, 32, 16)
    qkv = random_qkv(shape, 80)
    qkv[:, :64] *= 32
    output = Stepper(backend, shape, 5).attend([(0, 80, range(5))], qkv).float().cpu()
    values = qkv[:, 64:]
    assert (output >= values.cummin(0).values - 0.05).all()
    assert (output <= values.cummax(0).values + 0.05).all()


def test_offsets_past_two_to_the_31_elements(torch_backend):
    if torch_backend.dtype != torch.float16:
        pytest.skip("one type shows it, in the least memory")
    shape = KVShape(1, 2, 1, 128, 16)
    far = 2**31 // (128 * 16) + 1
    try:
        subject = Stepper(torch_backend, shape, far + 2, dirty_pages=[far, far + 1, 1])
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        pytest.skip(f"no room for a pool of 8 GiB: {error}")
    qkv = random_qkv(shape, 40)
    expected = Stepper(exact_backend(), shape, 3).attend([(0, 40, [0, 1, 2])], qkv)
    assert_close(subject.attend([(0, 40, [far + 1, 1, far])], qkv), expected, torch.float16)


@pytest.mark.parametrize("operation", ["linear", "gated_linear"])
@pytest.mark.parametrize(("biased", "inputs"), [(False, 72), (True, 72), (True, 64)])
def test_matmuls(backend, operation, biased, inputs):
    weight, bias = random(140, inputs) / 8, random(140, seed=1) if biased else None
    given = weight.to(backend.dtype, copy=True)
    actual = getattr(backend, operation)(given, bias)
    expected = getattr(exact_backend(), operation)(weight, bias)
    given.zero_()  # the back end has its own copy
    for rows in (0, 1, 5, 70):
        x = random(rows, inputs, seed=rows)
        output = actual(activation(backend, x))
        assert output.dtype == backend.activation_dtype
        assert output.is_contiguous()
        assert_close(output, expected(x), backend.dtype)


def test_a_vocabulary_embeds_and_gives_float32_logits(backend):
    weight, x = random(101, 72), random(3, 72, seed=1) / 8
    vocabulary = backend.vocabulary(weight)
    token_ids = torch.tensor([100, 0, 7, 7])
    vocabulary.embed(token_ids.to(backend.device)).zero_()
    assert torch.equal(
        vocabulary.embed(token_ids.to(backend.device)).float().cpu(), weight[token_ids]
    )
    logits = vocabulary.logits(activation(backend, x))
    assert logits.dtype == torch.float32
    assert_close(logits, x @ weight.T, backend.dtype)


@pytest.mark.parametrize("scale", [0.125, 1024.0])  # squares of the second overflow float16
@pytest.mark.parametrize("updated", [False, True])
def test_add_norm(backend, updated, scale):
    start, update, weight = random(5, 72) * scale, random(5, 72, seed=1) / 8, random(72, seed=2)
    residual = activation(backend, start)
    normed = backend.add_norm(
        residual, activation(backend, update) if updated else None, backend.vector(weight), NORM_EPS
    )
    expected = exact_backend().add_norm(start, update if updated else None, weight, NORM_EPS)
    assert_close(residual, start, backend.dtype)
    assert_close(normed, expected, backend.dtype)
