"""The whole engine on the triton kernels, for each head shape and type, as it is by default."""

import pytest

from kvgrove.protocol import Caching
from tests.gpu.trial import (
    DENSE_MODEL,
    LONG,
    MODELS,
    OUTPUT_TOKENS,
    PAGE_TOKENS,
    PROMPT_TOKENS,
    Trial,
    random_prompt,
)
from tests.kernels.backends import TRITON_DTYPES, dtype_name, needs_triton

pytestmark = needs_triton


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, dtype), marks=[] if (name, dtype) == (DENSE_MODEL, "float32") else LONG)
        for name in MODELS
        for dtype in map(dtype_name, TRITON_DTYPES)
    ],
    ids="-".join,
)
def trial(request, folder_of):
    name, dtype = request.param
    return Trial(folder_of(name, dtype), dtype)


def test_prompt_chunks_mixed_with_decodes(trial):
    engine = trial.start()
    lengths = (1, PAGE_TOKENS, PROMPT_TOKENS)
    trial.run(engine, [random_prompt(10 + index, n) for index, n in enumerate(lengths)])
    assert engine.stats(0).steps > OUTPUT_TOKENS  # unchunked, all three would end together


def test_cache_hits_that_end_inside_a_page(trial):
    engine = trial.start()
    prompt, shared_tokens = random_prompt(10, PROMPT_TOKENS), PROMPT_TOKENS // 2 + 1
    fork = prompt[:shared_tokens] + random_prompt(0, 9)
    caching = Caching(snapshots=(shared_tokens, PROMPT_TOKENS - 1))  # for a model with state
    replies = [*trial.run(engine, [prompt], caching=caching), *trial.run(engine, [prompt, fork])]
    cached = [reply.finish.cached_tokens for reply in replies]
    assert cached == [0, PROMPT_TOKENS - 1, shared_tokens]


def test_preemption_in_a_full_pool(trial):
    # Both prompts fit with a page to spare, and each reply needs another page.
    pages_each, block_pages = PROMPT_TOKENS // PAGE_TOKENS, 0
    if state := trial.start().info.state:  # a long prompt would free window pages for its reply
        pages_each, block_pages = 2, state.block_pages
    engine = trial.start(kv_cache_tokens=(2 * pages_each * (1 + block_pages) + 1) * PAGE_TOKENS)
    trial.run(engine, [random_prompt(first, pages_each * PAGE_TOKENS - 3) for first in (10, 11)])
    assert engine.stats(0).preemptions > 0
