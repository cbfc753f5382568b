import pytest

from kvgrove.gateway.preparation.validation import ServedNames
from kvgrove.gateway.refusal import Refusal


def test_only_star_and_question_mark_are_wildcards():
    names = ServedNames(["big[1m]", "v?", "org/*"], max_chars=20)
    for model in ("big[1m]", "v2", "org/a/b"):
        names.check(model)
    for model in ("big1", "v22", "ORG/a", "", "org/" + "x" * 17):
        with pytest.raises(Refusal, match="does not exist"):
            names.check(model)


def test_wildcards_are_listed_only_when_there_is_nothing_else():
    assert ServedNames(["*", "a", "a"], max_chars=20).listed == ["a"]
    assert ServedNames(["*"], max_chars=20).listed == ["*"]
