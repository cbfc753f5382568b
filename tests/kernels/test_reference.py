"""The reference against textbook formulas in float64."""

from random import Random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from kvgrove.kernels import reference
from kvgrove.kernels.interface import KVShape
from tests.kernels.stepping import (
    NORM_EPS,
    Stepper,
    angles_at,
    assert_close,
    exact_backend,
    norm_weights,
    random,
    random_qkv,
)

SHAPE = KVShape(layers=1, heads=6, kv_heads=2, head_dim=8, page_tokens=4)


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + NORM_EPS).sqrt() * weight


def dense_attention(qkv, shape, head_norm=False):
    """softmax(Q K^T / sqrt(D)) V over one whole sequence, rotating by complex multiplication."""
    tokens, half = len(qkv), shape.head_dim // 2
    heads = qkv.double().view(tokens, -1, shape.head_dim).transpose(0, 1)
    queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
    if head_norm:
        queries, keys = map(rms_norm, (queries, keys), norm_weights(shape.head_dim))
    turn = torch.exp(1j * angles_at(torch.arange(tokens), shape.head_dim).double())
    queries, keys = (torch.complex(x[..., :half], x[..., half:]) * turn for x in (queries, keys))
    kv_head = torch.arange(shape.heads) // (shape.heads // shape.kv_heads)
    scores = (queries @ keys[kv_head].mH).real / shape.head_dim**0.5
    scores += torch.full((tokens, tokens), -torch.inf).triu(1)
    return (scores.softmax(2) @ values[kv_head]).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("block_tokens", [1, 3, 8, 512])
@pytest.mark.parametrize("head_norm", [False, True])
def test_any_chunking_of_a_ragged_batch_gives_dense_attention(monkeypatch, block_tokens, head_norm):
    monkeypatch.setattr(reference, "BLOCK_TOKENS", block_tokens)
    rng = Random(block_tokens)
    inputs = [random_qkv(SHAPE, tokens, seed=tokens) for tokens in (1, 3, 4, 5, 40, 23)]
    expected = [dense_attention(qkv, SHAPE, head_norm) for qkv in inputs]
    pages = rng.sample(range(60), 60)
    stepper = Stepper(exact_backend(), SHAPE, 60, head_norm=head_norm)
    done = [0] * len(inputs)
    while spans := [
        (s, done[s], min(len(qkv), done[s] + rng.choice([1, 1, 4, 13])))
        for s, qkv in enumerate(inputs)
        if done[s] < len(qkv)
    ]:
        output = stepper.attend(
            [(start, end - start, pages[s::6]) for s, start, end in spans],
            torch.cat([inputs[s][start:end] for s, start, end in spans]),
        )
        wanted = torch.cat([expected[s][start:end] for s, start, end in spans])
        assert_close(output, wanted, torch.float32)
        for s, _, end in spans:
            done[s] = end


def test_shared_and_copied_pages_give_dense_attention():
    first = random_qkv(SHAPE, 13)
    second = torch.cat([first[:10], random_qkv(SHAPE, 5, seed=1)])
    stepper = Stepper(exact_backend(), SHAPE, 6)
    stepper.write([(0, 12, [4, 1, 3])], first[:12])
    stepper.cache.copy_pages([3], [5])
    chunks = [(12, 1, [4, 1, 3, 0]), (10, 5, [4, 1, 5, 2])]
    output = stepper.attend(chunks, torch.cat([first[12:], second[10:]]))
    expected = torch.cat([dense_attention(first, SHAPE)[12:], dense_attention(second, SHAPE)[10:]])
    assert_close(output, expected, torch.float32)


def test_products_and_norm_follow_their_formulas():
    backend = exact_backend()
    x, update, weight, bias = random(5, 8), random(5, 8, seed=1), random(12, 8, seed=2), random(12)
    product = x.double() @ weight.double().T + bias
    gate, up = product[:, :6], product[:, 6:]
    assert_close(backend.linear(weight, bias)(x), product, torch.float32)
    assert_close(backend.gated_linear(weight, bias)(x), gate / (1 + (-gate).exp()) * up, x.dtype)
    residual = x.clone()
    normed = backend.add_norm(residual, update, weight[0], NORM_EPS)
    assert torch.equal(residual, x + update)
    assert_close(normed, rms_norm(residual.double(), weight[0]), torch.float32)


def peak_attention_bytes(context_tokens, chunk_tokens):
    shape = KVShape(layers=1, heads=4, kv_heads=2, head_dim=64, page_tokens=16)
    pages = range(-(-context_tokens // 16))
    stepper = Stepper(exact_backend(), shape, len(pages))
    chunk = (context_tokens - chunk_tokens, chunk_tokens, pages)
    attention, queries = stepper.write([chunk], random_qkv(shape, chunk_tokens))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        attention.attend(0, queries, 0.25)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def test_attention_memory_follows_the_chunk_and_not_the_context():
    short = peak_attention_bytes(1000, 512)
    assert short > 4 * 512 * 512 * 4  # the scores of one block were seen
    assert peak_attention_bytes(10_000, 512) < 1.05 * short
    assert peak_attention_bytes(10_000, 1) < 1.05 * short
