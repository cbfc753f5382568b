"""The quickstart model against transformers, and through the server."""

from random import Random

import httpx
import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from kvgrove.prompts.conversation import Conversation, Message
from kvgrove.prompts.renderer import Renderer
from tests.engine.driving import Driver
from tests.serving import serve

pytestmark = pytest.mark.acceptance

REPLY_TOKENS = 32
TIE = 1e-4  # two logits this close may come out in either order
POLICY = (
    "You answer for a bicycle shop. Be brief and polite. Repairs take three working days, and "
    "we give a quote before any work starts. Rentals cost 12 euros a day, helmet included. We "
    "open from 9 to 18 on weekdays and from 10 to 14 on Saturdays. Never promise a discount."
)
QUESTIONS = [
    "How long does a repair take?",
    "What does a rental cost for 5 days?",
    "Are you open on Sunday?",
    "Write a Python function that reverses a list.",
    "Name three rivers in Europe.",
    "Traduis en anglais : « où est la gare ? »",
    "Why is the sky blue?",
    "Continue the list:\n\n1. red\n2. orange",
    "Write a haiku about rain. 🌧",
    'Return this as JSON: {"bike": "touring", "gears": 21}',
]
CHATS = [
    [*system, {"role": "user", "content": question}]
    for system in ([], [{"role": "system", "content": POLICY}])
    for question in QUESTIONS
]


@pytest.fixture(scope="module")
def oracle(real_model):
    """For each chat: the prompt, the greedy reply, and each token's lead over the runner-up."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(real_model)
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    cases = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        result = model.generate(
            **inputs,
            max_new_tokens=REPLY_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        leads = [-logits[0].topk(2).values.diff().item() for logits in result.logits]
        cases.append((prompt, result.sequences[0, len(prompt) :].tolist(), leads))
    return cases


def assert_same_replies(replies, oracle, label):
    ties = 0
    for reply, (_, expected, leads) in zip(replies, oracle, strict=True):
        if reply.token_ids != expected:
            pairs = zip(reply.token_ids, expected, strict=False)
            fork = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
            assert leads[fork] < TIE, f"{label}: forks at token {fork}"
            ties += 1
    print(f"{label}: {len(replies) - ties} of {len(replies)} replies equal, {ties} fork at a tie")


def test_prompts_equal_those_of_transformers(real_model, oracle):
    renderer = Renderer(real_model)
    conversations = [Conversation([Message(**each) for each in chat]) for chat in CHATS]
    prompts = [renderer.render(each, b"", False).token_ids for each in conversations]
    assert prompts == [prompt for prompt, _, _ in oracle]


def test_greedy_replies_equal_transformers_cold_warm_chunked_and_batched(real_model, oracle):
    prompts = [prompt for prompt, _, _ in oracle]

    def each_alone(driver):
        return [
            driver.one(prompt, tenant=str(index), max_tokens=REPLY_TOKENS)
            for index, prompt in enumerate(prompts)
        ]

    driver = Driver(real_model, dtype="float32")
    cold, warm = each_alone(driver), each_alone(driver)
    assert not any(reply.finish.cached_tokens for reply in cold)
    assert all(reply.finish.computed_tokens == 1 for reply in warm)
    assert_same_replies(cold, oracle, "cold")
    assert_same_replies(warm, oracle, "warm")
    assert_same_replies(driver.batch(prompts, max_tokens=REPLY_TOKENS), oracle, "batched")

    driver = Driver(real_model, dtype="float32", max_num_batched_tokens=13)
    assert_same_replies(each_alone(driver), oracle, "chunked")

    driver = Driver(real_model, dtype="float32", kv_cache_tokens=400)
    assert_same_replies(driver.batch(prompts, max_tokens=REPLY_TOKENS), oracle, "preempted")
    assert driver.engine.stats(0).preemptions > 0


def test_two_tenants_chat_and_repeat_prompts_through_the_server(real_model, tmp_path):
    prompt = Random(0).choices(range(100, 40_000), k=2003)
    diverging = [*prompt[:1001], 99, *prompt[1002:]]
    with serve(real_model, tmp_path, "--served-model-name", "m") as server:
        first, second = (
            OpenAI(base_url=f"{server.url}/v1", api_key=server.new_tenant()) for _ in range(2)
        )

        def complete(client, token_ids):
            reply = client.completions.create(model="m", prompt=token_ids, max_tokens=1)
            record = httpx.get(
                f"{server.url}/v1/requests/{reply._request_id}",
                headers={"Authorization": f"Bearer {client.api_key}"},
            ).json()
            cached_tokens = reply.usage.prompt_tokens_details.cached_tokens
            print(f"{cached_tokens} cached: {record['timings']}")
            return cached_tokens

        for client in (first, second):
            question = [{"role": "user", "content": "What is the capital of France?"}]
            reply = client.chat.completions.create(model="m", messages=question, temperature=0)
            assert "Paris" in reply.choices[0].message.content
            assert reply.usage.prompt_tokens_details.cached_tokens == 0
        calls = [(first, prompt), (first, prompt), (first, diverging), (second, prompt)]
        assert [complete(*call) for call in calls] == [0, 2002, 1001, 0]
