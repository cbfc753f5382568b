"""What 4 bits cost the quickstart model. docs/reference/quantization.md has the figures."""

import os
from pathlib import Path

import pytest

from benchmarks.divergence import Scorer, load, read_texts
from tests.models.layouts import change_config, quantize

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]


def test_int4_is_as_near_the_16_bit_model_as_q4_k_m_in_no_more_bytes(real_model, shared_data):
    pytest.importorskip("gguf", reason="NOT CHECKED: llama.cpp's gguf package is missing")
    if not (file := os.environ.get("KVGROVE_TEST_Q4_K_M")):
        pytest.skip("NOT CHECKED: set KVGROVE_TEST_Q4_K_M to the model's GGUF file in that format")
    scorer = Scorer(real_model, read_texts(shared_data), tokens=1024)
    own, peer = scorer.score("int4"), scorer.score_gguf(Path(file))
    print(f"\nint4: {own}\nQ4_K_M: {peer}")
    assert own.matrix_bytes <= peer.matrix_bytes
    assert own.divergence <= peer.divergence


@pytest.mark.parametrize("layout", ["awq", "compressed-mxfp4"])
def test_integer_products_add_little_to_a_checkpoint_s_divergence(
    real_model, shared_data, tmp_path, layout
):
    packed, plain = quantize(real_model, tmp_path, layout)
    change_config(packed, dtype="float16", torch_dtype="float16")  # integers for any batch
    scorer = Scorer(real_model, read_texts(shared_data), tokens=256)
    actual, dequantized = (
        sum(scorer.divergences(load(each)).values()) / 4 for each in (packed, plain)
    )
    print(f"\n{layout}: {actual:.4f}, and {dequantized:.4f} dequantised")
    assert actual < 1.03 * dequantized
