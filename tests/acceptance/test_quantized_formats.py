"""Each reader against the library of its format's makers."""

import shutil

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from kvgrove.models.config import read_config
from kvgrove.models.weights.checkpoint import Checkpoint
from kvgrove.models.weights.readers.find import find_matrix
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix
from tests.acceptance.quantizers import QUANTIZERS, need
from tests.acceptance.scoring import perplexity, prose, read, tokenize
from tests.models.layouts import quantize
from tests.models.running import all_logits, load_on, random_tokens
from tests.models.test_quantized import EXPERTS
from tests.models.twins import make_twin, save_twin, twin_logits
from tests.tiny import make_model

pytestmark = pytest.mark.acceptance

TEXT_TOKENS = 257
REAL_CASES = (
    *("transformers-fp8-block", "compressed-W4A16_ASYM", "compressed-MXFP4"),
    *("modelopt-NVFP4_DEFAULT", "autoawq", "gptqmodel-4-ordered", "compressed-W8A8"),
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_same_weights(folder, weights):
    """Within the rounding of the makers' code, which mostly multiplies in 16 bits."""
    checkpoint = Checkpoint(folder, read_config(folder))
    for name, expected in weights.items():
        ours = find_matrix(StoredMatrix(checkpoint, name, tuple(expected.shape)))().dequantize()
        torch.testing.assert_close(ours, expected.float(), rtol=2**-7, atol=1e-7)


def with_weights(source, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in weights.items():
        model.get_submodule(name).weight.copy_(weight)
    return model


@pytest.mark.parametrize("name", QUANTIZERS)
def test_weights_and_logits_are_those_that_the_makers_read(tmp_path, name):
    source = make_model(tmp_path / "source", hidden_size=256, intermediate_size=384)
    weights = QUANTIZERS[name](source, tmp_path / "packed")
    assert len(weights) == 14
    assert_same_weights(tmp_path / "packed", weights)
    prompt = random_tokens(20)
    (ours,) = all_logits(load_on(tmp_path / "packed", "auto"), [prompt])
    theirs = twin_logits(with_weights(source, weights), prompt)
    assert (ours - theirs).norm() / theirs.norm() < 0.02


@pytest.mark.parametrize(("twin", "layout"), [("gpt-oss", "mxfp4"), ("qwen3-moe", "fp8-block")])
def test_transformers_reads_quantised_experts_as_we_do(tmp_path, twin, layout):
    """It takes FP8 only in whole blocks, which are 40 by 48 here."""
    need("accelerate")
    is_gpt_oss = twin == "gpt-oss"
    if is_gpt_oss:
        options = transformers.Mxfp4Config(dequantize=True)
        model = make_twin(twin, hidden_size=96, intermediate_size=96)
    else:
        options = transformers.FineGrainedFP8Config(dequantize=True)
        model = make_twin(twin, hidden_size=240, moe_intermediate_size=240)
    source = save_twin(model, tmp_path / "twin", fused_experts=is_gpt_oss)
    folder, _ = quantize(source, tmp_path, layout, EXPERTS, is_transposed=is_gpt_oss)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=options, attn_implementation="eager"
    )
    prompt = random_tokens(20)
    (ours,) = all_logits(load_on(folder, "auto"), [prompt])
    torch.testing.assert_close(ours, twin_logits(theirs, prompt), atol=1e-4, rtol=0)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [*REAL_CASES, "unquantised"])
def test_the_quickstart_model_keeps_the_makers_perplexity(real_model, shared_data, tmp_path, name):
    (text,) = tokenize(real_model, [prose(shared_data)["policy"]])
    text, folder, weights = text[:TEXT_TOKENS], real_model, {}
    if name != "unquantised":
        folder = tmp_path / "packed"
        weights = QUANTIZERS[name](real_model, folder)
    logits = twin_logits(with_weights(real_model, weights), text[:-1])
    theirs = cross_entropy(logits, torch.tensor(text[1:])).exp().item()
    ours = perplexity([read(load_on(folder, "auto"), text)])
    print(f"\nPerplexity, {name}: ours {ours:.3f}, theirs {theirs:.3f}")
    shutil.rmtree(tmp_path)
    assert ours == pytest.approx(theirs, rel=0.005)
