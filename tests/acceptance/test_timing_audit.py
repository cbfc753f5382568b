"""Can a tenant tell, by any time that it is shown or can measure, what another has sent?

The two kinds of prompt are drawn alike and sent in a random order, so load and drift cannot favour
either. Without a leak, each comparison therefore fails with a chance of at most `SIGNIFICANCE`.
"""

import math
import random
import string
import time
from bisect import bisect_right
from collections import defaultdict

import httpx
import pytest

from tests.api.calls import bearer, cached_tokens, chat, ok
from tests.serving import serve

pytestmark = pytest.mark.acceptance

PROMPTS = 250
SIGNIFICANCE = 1e-4
# The two-sample Kolmogorov-Smirnov bound for samples of equal size: 0.199.
CRITICAL_DISTANCE = math.sqrt(-math.log(SIGNIFICANCE / 2) / PROMPTS)


def distance(first, second):
    """The greatest gap between the two empirical distributions."""
    first, second = sorted(first), sorted(second)
    gaps = (abs(bisect_right(first, at) - bisect_right(second, at)) for at in first + second)
    return max(gaps) / PROMPTS


def draw(rng, with_schema):
    """Few and long words, so that a tokeniser's cache of words would hold them all."""
    words = ["".join(rng.choices(string.ascii_lowercase, k=100)) for _ in range(5)]
    fields = {"messages": [{"role": "user", "content": " ".join(words)}], "max_tokens": 1}
    if with_schema:
        schema = {"name": "word", "schema": {"enum": words}}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def probe(http, rng, known, unknown):
    """Returns each time's distance between the kinds, and each kind's cached tokens."""
    order = [(True, each) for each in known] + [(False, each) for each in unknown]
    rng.shuffle(order)
    times, cached = defaultdict(lambda: {True: [], False: []}), {True: [], False: []}
    for kind, fields in order:
        began = time.perf_counter()
        reply = chat(http, **fields)
        times["first token"][kind].append(time.perf_counter() - began)
        cached[kind].append(cached_tokens(reply))
        timings = ok(http.get(f"/v1/requests/{reply.headers['x-request-id']}"))["timings"]
        for name in ("prepare_ms", "queue_ms", "prefill_ms"):
            times[name][kind].append(timings[name])
    return {name: distance(*each.values()) for name, each in times.items()}, cached


@pytest.mark.parametrize("with_schema", [False, True], ids=["text", "schema"])
def test_times_reveal_a_tenants_own_prompts_and_not_anothers(tiny_model, tmp_path, with_schema):
    rng = random.Random(0)
    sent, fresh, fresh_too = ([draw(rng, with_schema) for _ in range(PROMPTS)] for _ in range(3))
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", "600000"]
    with (
        serve(tiny_model, tmp_path, *flags) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=99) as owner,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=99) as other,
    ):
        for fields in sent:
            ok(chat(owner, **fields))
        across, found_by_other = probe(other, rng, sent, fresh)
        within, found_by_owner = probe(owner, rng, sent, fresh_too)

    print(f"\nbound {CRITICAL_DISTANCE:.3f}\nacross tenants {across}\nwithin one {within}")
    # Only the template's opening, and a few letters by chance.
    assert max(found_by_other[True]) < 20 < 300 < min(found_by_owner[True])
    assert max(across.values()) < CRITICAL_DISTANCE
    assert within["first token"] > CRITICAL_DISTANCE
