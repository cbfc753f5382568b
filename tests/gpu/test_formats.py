"""The whole engine on each format of weights, against the reference on the same checkpoint."""

import pytest
import torch

from tests.gpu.trial import (
    DENSE_MODEL,
    LONG,
    PROMPT_TOKENS,
    SERVING_DTYPE,
    TOLERANCES,
    Trial,
    generate,
    random_prompt,
)
from tests.kernels.backends import HAS_FP8
from tests.models import layouts

pytestmark = LONG

WIDENED = ["awq", "gptq-int4-zeros-ordered", "compressed-int8-channel", "modelopt-nvfp4"]
WIDENED += ["compressed-mxfp4", "compressed-fp8-channel"]
PROMPTS = [random_prompt(10, 3), random_prompt(11, PROMPT_TOKENS)]


def quantized_trial(folder_of, tmp_path, layout):
    packed, _ = layouts.quantize(folder_of(DENSE_MODEL, SERVING_DTYPE), tmp_path, layout)
    return Trial(packed, SERVING_DTYPE)


def mean_error(trial, **settings):
    return float(trial.reference.errors(generate(trial.start(**settings), PROMPTS)).mean())


@pytest.mark.parametrize("layout", WIDENED)
def test_a_checkpoint_whose_weights_are_widened(folder_of, tmp_path, layout):
    trial = quantized_trial(folder_of, tmp_path, layout)
    trial.run(trial.start(), PROMPTS)


@pytest.mark.skipif(not HAS_FP8, reason="NOT CHECKED: this GPU has no fp8")
@pytest.mark.parametrize("layout", ["fbgemm-fp8", "fp8-block-128"])
def test_fp8_activations_lose_about_what_fp8_weights_do(folder_of, tmp_path, layout):
    trial = quantized_trial(folder_of, tmp_path, layout)
    replies = generate(trial.start(), PROMPTS)
    of_activations = trial.reference.errors(replies).mean()
    unquantized = Trial(folder_of(DENSE_MODEL, SERVING_DTYPE), SERVING_DTYPE).reference
    differences = [trial.reference.logprobs(each) - unquantized.logprobs(each) for each in replies]
    of_weights = torch.cat(differences).square().mean(1).sqrt().mean()
    assert 0.5 * of_weights < of_activations < 1.5 * of_weights


def test_weights_that_are_rounded_as_they_load(folder_of):
    trial = Trial(folder_of(DENSE_MODEL, SERVING_DTYPE), SERVING_DTYPE)
    int8, int4 = (mean_error(trial, quantization=each) for each in ("int8", "int4"))
    assert int8 < TOLERANCES["bfloat16"]
    assert int8 < int4 < 1  # unrelated log-probabilities differ by about 2.8
