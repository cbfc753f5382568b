import asyncio

import psutil
import pytest

from kvgrove.cluster.client import WorkerClient
from kvgrove.cluster.local import LocalLink
from kvgrove.gateway.preparation.validation import _choice_seed
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.protocol import Caching, EngineSettings, Sampling, Segment, Submit
from kvgrove.worker.process import WorkerProcess
from tests.cluster.parallel import (
    FLAGS,
    assert_answers_as,
    assert_fails_naming,
    body,
    client_of,
    paused,
    ranks_of,
    wait_until_ended,
)
from tests.engine.driving import Driver
from tests.models.running import random_tokens
from tests.scraping import scrape
from tests.serving import launch, serve

pytestmark = pytest.mark.acceptance


def test_four_ranks_share_two_kv_heads_and_only_the_dead_one_is_blamed(tiny_model, tmp_path):
    flags = (*FLAGS, "--tensor-parallel-size", 4)
    with serve(tiny_model, tmp_path, *flags) as server, client_of(server) as client:
        ranks = ranks_of(server, 4)
        assert_answers_as(Driver(tiny_model), client, [random_tokens(40), random_tokens(50)], 8)
        request = body([5, 6], 100, stream=True)
        with paused(ranks[2]), client.stream("POST", "/v1/completions", json=request) as reply:
            ranks[2].kill()
            assert "error" not in reply.read().decode()  # it had no token, so it ran again
        assert "Tensor-parallel rank 2 was killed" in server.log()
        wait_until_ended(ranks)


def test_two_ranks_verify_drafts_as_one_decodes(tiny_model, tmp_path):
    prompt = [10, 11, 12, 10] * 5
    sampling = {"temperature": 1.0, "logit_bias": dict.fromkeys((10, 11), 50.0)}
    flags = (*FLAGS, "--tensor-parallel-size", 2)
    with serve(tiny_model, tmp_path, *flags) as server, client_of(server) as client:
        reply = client.post("/v1/completions", json=body(prompt, 100, seed=1, **sampling))
        client.headers["Authorization"] = f"Bearer {server.admin_key}"
        seen = scrape(client)
    expected = Driver(tiny_model).one(prompt, max_tokens=100, seed=_choice_seed(1, 0), **sampling)
    assert reply.json()["choices"][0]["text"] == expected.text
    drafted, accepted = (seen[f"spec_decode_num_{n}_tokens_total",] for n in ("draft", "accepted"))
    assert 0 < accepted < drafted


def test_a_rank_killed_while_loading_fails_the_start(tiny_model, tmp_path):
    with launch(tiny_model, tmp_path, *FLAGS, "--tensor-parallel-size", 2) as server:
        ranks = ranks_of(server, 2)
        ranks[1].kill()
        assert_fails_naming(server, "Tensor-parallel rank 1 was killed")
        wait_until_ended(ranks)


def test_even_a_stuck_rank_does_not_survive_the_gateway(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, *FLAGS, "--tensor-parallel-size", 2) as server:
        ranks = ranks_of(server, 2)
        with paused(ranks[1]):
            server.process.kill()
            wait_until_ended(ranks)


def test_two_ranks_blend_fp8_kv_as_one_does_and_notice_a_death_while_idle(tiny_model):
    options = {"dtype": "float32", "kv_cache_dtype": "fp8", "kv_cache_tokens": 1024}
    sampling = {"max_tokens": 1, "temperature": 0.0, "top_logprobs": 0}
    caching = Caching(blends=True, segments=(Segment(3, 103),), blend_recompute_fraction=0.2)
    prompts = [[first, 4, 5, *range(100, 200), 7] for first in (10, 11)]

    async def ask_two_ranks():
        process, outputs, answers = WorkerProcess(), asyncio.Queue(), []
        settings = EngineSettings(model_folder=str(tiny_model), tensor_parallel_size=2, **options)
        link = await LocalLink.to(process)
        worker = await WorkerClient.start(link, settings, CheckpointHash(tiny_model).result)
        try:
            for index, prompt in enumerate(prompts):
                submit = Submit(index, "a", prompt, Sampling(**sampling), caching)
                worker.submit(submit, outputs.put_nowait)
                answers.append(await outputs.get())
            [follower] = psutil.Process(process.pid).children()
            follower.kill()
            assert (await worker.died()).startswith("Tensor-parallel rank 1 was killed")
        finally:
            await worker.close()
        return answers

    driver, answers = Driver(tiny_model, **options), asyncio.run(ask_two_ranks())
    assert answers[1].finish.blended_tokens == 80
    for prompt, answer in zip(prompts, answers, strict=True):
        alone = driver.one(prompt, caching=caching, **sampling)
        assert answer.token_ids == alone.token_ids
        # A sum in another order may put a key on the other side of an fp8 rounding.
        expected = pytest.approx(alone.logprobs[0].chosen.logprob, abs=0.05)
        assert answer.logprobs[0].chosen.logprob == expected
