import pytest

from tests.api.anthropic.asking import MARKER, create, events, text, user
from tests.api.calls import HELLO, ok

SYSTEM = "Answer in one word. " * 8
COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


@pytest.fixture(params=["whole", "streamed"])
def counts(request, http):
    def ask(**fields):
        if request.param == "whole":
            usages = [ok(create(http, **fields))["usage"]]
        else:
            first, *_, last, _ = events(create(http, stream=True, **fields).text)
            usages = [first["message"]["usage"], last["usage"]]
        (found,) = {tuple(usage[name] for name in COUNTS) for usage in usages}
        assert sum(found) == ok(create(http, "/v1/messages/count_tokens", **fields))["input_tokens"]
        return found

    return ask


def test_computed_tokens_without_a_marker_are_input_tokens(counts):
    tokens, created, read = counts(system=SYSTEM)
    assert (created, read) == (0, 0)
    assert counts(system=SYSTEM) == (1, 0, tokens - 1)


def test_only_computed_tokens_under_a_marker_are_cache_creation(counts):
    system = [text(SYSTEM, **MARKER)]
    after_marker, created, read = counts(system=system, messages=HELLO)
    assert (read, 0 < after_marker < created) == (0, True)

    computed, created_again, read = counts(system=system, messages=[user(text("Another one"))])
    assert (computed > 0, created_again, read >= created) == (True, 0, True)

    assert counts(system="Other.", cache_store=False, **MARKER)[1] == 0
    assert counts(system="Other.", **MARKER)[0] == 0
