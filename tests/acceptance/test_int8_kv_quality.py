"""What int8 KV costs the quickstart model. docs/reference/quantization.md has the figures."""

import pytest

from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.folder.tokenizer import load_tokenizer
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from kvgrove.worker.kv_scales import find_formats
from tests.acceptance.scoring import perplexity, prose, read, tokenize

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]

DISTANCE_TOKENS = 7000
CODES = {
    "Oslo": "48213",
    "Lima": "90571",
    "Cairo": "36948",
    "Hanoi": "17265",
    "Perth": "82094",
    "Quebec": "65430",
    "Naples": "29786",
    "Dakar": "53107",
}


@pytest.fixture(scope="module")
def decoder(real_model):
    config = read_config(real_model)
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), config.dtype)
    return load_decoder(real_model, config, backend)


@pytest.fixture(scope="module")
def formats(real_model, decoder):
    """Of 16 bits, and of int8."""
    return [find_formats(kv_type, real_model, decoder) for kv_type in ("auto", "int8")]


def test_int8_kv_raises_perplexity_by_under_half_a_percent(
    real_model, shared_data, decoder, formats
):
    texts = tokenize(real_model, prose(shared_data).values())
    plain, int8 = (perplexity([read(decoder, text, each) for text in texts]) for each in formats)
    print(
        f"\n{decoder.backend.name}, texts of {[len(text) for text in texts]} tokens: "
        f"perplexity {plain:.3f}, and {int8:.3f} with int8 KV ({int8 / plain - 1:+.2%})."
    )
    assert int8 != plain
    assert int8 < plain * 1.005


def test_int8_kv_finds_distant_facts_as_often(real_model, shared_data, decoder, formats):
    """One text has all the facts, then other prose, then the facts again in another order."""
    tokenizer = load_tokenizer(real_model)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    def lead_in(city):
        return encode(f"\nThe secret code of the vault in {city} is ")

    text = encode("Remember these codes.")
    for city, code in CODES.items():
        text += lead_in(city) + encode(code) + encode(".")
    questions = (shared_data / "mt-bench/question.jsonl").read_text()
    filler = encode("\n\n".join([*prose(shared_data).values(), questions]))[:DISTANCE_TOKENS]
    assert len(filler) == DISTANCE_TOKENS
    text += filler + encode("\n\nHere are the codes from the start again.")
    answers = []
    for city, code in sorted(CODES.items()):
        text += lead_in(city)
        answers.append(slice(len(text) - 1, len(text) - 1 + len(encode(code))))
        text += encode(code) + encode(".")

    def found(kv_formats):
        likeliest = read(decoder, text, kv_formats).likeliest.tolist()
        return sum(likeliest[each] == text[1:][each] for each in answers)

    plain, int8 = map(found, formats)
    print(f"\nOf {len(CODES)} facts, 16 bits find {plain} and int8 KV finds {int8}.")
    assert int8 >= plain > 0
