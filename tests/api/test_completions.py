import pytest
from tokenizers import Tokenizer

from tests.api.calls import GREEDY, complete, events, ok, token_ids

# The SDK marks legacy completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def encode(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def texts(reply):
    choices = ok(reply)["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(choices)))
    return [choice["text"] for choice in choices]


def test_every_form_of_prompt_gives_the_same_texts(http, encode):
    prompts = ["The quick brown", "Un café"]
    first, second = (texts(complete(http, prompt))[0] for prompt in prompts)

    assert first != second
    assert texts(complete(http, encode(prompts[0]))) == [first]
    assert texts(complete(http, [encode(prompt) for prompt in prompts])) == [first, second]
    batch = complete(http, prompts, n=2)
    assert texts(batch) == [first, first, second, second]
    assert ok(batch)["usage"]["prompt_tokens"] == sum(len(encode(prompt)) for prompt in prompts)


def test_echo_puts_the_prompt_first_in_both_modes(http, encode):
    prompt = "Un café à Zürich"
    expected = prompt + texts(complete(http, prompt))[0]
    chunks = events(complete(http, prompt, echo=True, stream=True).text)

    assert texts(complete(http, [prompt, encode(prompt)], echo=True)) == [expected] * 2
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_the_default_limit_is_sixteen_tokens(sdk):
    assert sdk.completions.create(model="tiny", prompt="Hi", seed=0).usage.completion_tokens == 16


@pytest.mark.parametrize("max_tokens", [32_000, 10**40])
def test_the_limit_is_clamped_to_the_context(http, max_tokens):
    reply = ok(complete(http, token_ids(4090), max_tokens=max_tokens))
    assert reply["usage"]["total_tokens"] == 4096
    assert reply["choices"][0]["finish_reason"] == "length"


def test_legacy_logprobs_are_the_same_whole_and_streamed(sdk):
    letters = {str(token): 50 for token in range(67, 93)}
    request = {**GREEDY, "prompt": "Hello", "logprobs": 2, "logit_bias": letters}
    choice = sdk.completions.create(**request).choices[0]
    streamed = [c.choices[0].logprobs for c in sdk.completions.create(**request, stream=True)]
    whole = choice.logprobs

    assert "".join(whole.tokens) == choice.text
    assert whole.text_offset == [len("".join(whole.tokens[:at])) for at in range(8)]
    for token, logprob, top in zip(
        whole.tokens, whole.token_logprobs, whole.top_logprobs, strict=True
    ):
        assert top[token] == logprob < 0
        assert len(top) in (2, 3)
    assert [token for part in streamed for token in part.tokens] == whole.tokens
    assert [offset for part in streamed for offset in part.text_offset] == whole.text_offset


def test_a_limit_inside_a_character_reads_the_same_in_both_modes(http, encode):
    lead_byte = encode("€")[0]
    fields = {"logit_bias": {str(lead_byte): 100}, "max_tokens": 1, "logprobs": 0}
    choice = ok(complete(http, **fields))["choices"][0]
    chunks = events(complete(http, stream=True, **fields).text)

    assert choice["text"] == "".join(c["choices"][0]["text"] for c in chunks) == "\ufffd"
    assert choice["logprobs"]["tokens"] == ["bytes:\\xe2"]
