"""With one layer, KV depends on a token and its position alone, so a right move changes nothing."""

import pytest

from kvgrove.protocol import Caching, Purge, Segment
from tests.engine.driving import Driver
from tests.tiny import make_model

RESPONSE = list(range(100, 200))


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "one-layer", num_hidden_layers=1)


def ask(driver, *fronts, blends=True, fraction=0.2, tenant="a", **caching):
    """Each front is followed by the response."""
    prompt, segments = [], []
    for front in fronts:
        prompt += [*front, *RESPONSE]
        segments.append(Segment(len(prompt) - len(RESPONSE), len(prompt)))
    if blends:
        caching |= {"blends": True, "segments": tuple(segments)}
    caching = Caching(blend_recompute_fraction=fraction, **caching)
    options = {"caching": caching, "tenant": tenant, "top_logprobs": 0, "ignore_eos": True}
    return driver.one([*prompt, 7, 8], **options)


def logprobs(reply):
    return [entry.chosen.logprob for entry in reply.logprobs]


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("fronts", [[range(3, 8)], [range(3, 80)], [range(3, 20), range(30, 33)]])
def test_a_response_behind_another_prefix_is_moved_and_turned(one_layer, kernels, fronts):
    driver = Driver(one_layer, dtype="float32", kernels=kernels, max_num_batched_tokens=48)
    assert ask(driver, range(40, 61)).finish.blended_tokens == 0
    blended, exact = ask(driver, *fronts), ask(driver, *fronts, blends=False)

    assert (blended.finish.cached_tokens, blended.finish.blended_tokens) == (0, 80 * len(fronts))
    assert (exact.finish.cached_tokens, exact.finish.blended_tokens) == (0, 0)
    assert blended.token_ids == exact.token_ids
    assert logprobs(blended) == pytest.approx(logprobs(exact), abs=1e-4)
    replies = driver.replies.values()
    assert driver.engine.stats(0).forward_tokens == sum(r.finish.forward_tokens for r in replies)


def test_with_more_layers_a_move_is_approximate_and_recomputing_all_is_exact(tiny_model):
    driver = Driver(tiny_model, dtype="float32")
    ask(driver, range(40, 61))
    exact = logprobs(ask(driver, range(3, 8), blends=False))
    assert logprobs(ask(driver, range(3, 8), store=False)) != pytest.approx(exact, abs=1e-4)
    assert logprobs(ask(driver, range(3, 8), fraction=1.0)) == pytest.approx(exact, abs=1e-4)


def test_only_what_the_namespace_still_has_is_moved(one_layer):
    driver = Driver(one_layer, dtype="float32", kv_cache_tokens=256)
    for source in ({"tenant": "b"}, {"salt": "s"}, {"blends": False}, {"store": False}):
        ask(driver, [5], **source)
        assert ask(driver, [6], store=False).finish.blended_tokens == 0
    ask(driver, [5])
    driver.engine.answer(Purge(0, "a"))
    assert ask(driver, [6], store=False).finish.blended_tokens == 0


def test_a_source_that_has_lost_its_tail_still_gives_its_head(one_layer):
    driver = Driver(one_layer, dtype="float32", kv_cache_tokens=176)
    ask(driver, [5])
    blended = ask(driver, [6])  # its 7 pages leave the source 4

    assert blended.finish.blended_tokens == 4 * 16 - 1 - 20
    assert logprobs(blended) == pytest.approx(logprobs(ask(driver, [6], blends=False)), abs=1e-4)
