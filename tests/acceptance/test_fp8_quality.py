"""What fp8 KV costs the quickstart model. docs/performance.md has the figures."""

import time

import pytest

from kvgrove.kernels.formats import DENSE
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from kvgrove.worker.kv_scales import find_scales
from tests.acceptance.scoring import perplexity, prose, read, tokenize

pytestmark = pytest.mark.acceptance


def test_fp8_kv_raises_perplexity_by_under_two_percent(real_model, shared_data):
    texts = tokenize(real_model, prose(shared_data).values())
    config = read_config(real_model)
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), config.dtype)
    decoder = load_decoder(real_model, config, backend)

    started = time.process_time()
    scales = find_scales(real_model, decoder)
    calibration_seconds = time.process_time() - started
    plain, fp8 = (
        perplexity([read(decoder, text, each) for text in texts]) for each in (DENSE, scales)
    )
    print(
        f"\n{backend.name}, {backend.dtype}, texts of {[len(text) for text in texts]} tokens: "
        f"perplexity {plain:.3f}, and {fp8:.3f} with fp8 KV ({fp8 / plain - 1:+.2%}). "
        f"Calibration took {calibration_seconds:.1f} CPU seconds."
    )
    assert fp8 != plain
    assert fp8 < plain * 1.02
