from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct

from kvgrove.system.validation import FieldError, convert, field_errors


class Limit(Struct):
    tokens: Annotated[int, Meta(ge=0)] | Literal["unlimited"]


class Plan(Struct):
    own: Limit | None = None
    by_tenant: dict[str, Limit] = {}
    steps: Annotated[list[Limit], Meta(max_length=2)] = []


@pytest.mark.parametrize(
    ("value", "path", "problem"),
    [
        ([], "", "is not valid: Expected `object`, got `array`"),
        ({"own": {}}, "own.tokens", "is required"),
        ({"own": {"Token": 1}}, "own.Token", "is not a field. The nearest is `tokens`"),
        ({"\x1b": 1}, r"'\x1b'", "is not a field. Use own, by_tenant, steps"),
        ({"by_tenant": {"a": {"tokens": -1}}}, "by_tenant.a.tokens", ">= 0"),
        ({"steps": [{"tokens": "60"}]}, "steps[0].tokens", "one of `int`, 'unlimited'"),
        ({"steps": [{"tokens": 1}] * 3}, "steps", "length <= 2"),
    ],
)
def test_a_mistake_is_named_by_its_path(value, path, problem):
    with pytest.raises(FieldError) as caught:
        convert(value, Plan)
    assert caught.value.path == path
    assert problem in caught.value.problem


def test_each_mistake_is_reported_once():
    value = {"own": {"tokens": None}, "steps": [{"tokens": 1}, 5], "other": 1}
    assert [error.path for error in field_errors(value, Plan)] == [
        "own.tokens",
        "steps[1]",
        "other",
    ]
