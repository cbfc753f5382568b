"""The order of properties, and the schemas that Pydantic and Zod write."""

import datetime
import decimal
import enum
import itertools
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import AnyUrl, BaseModel, Field, create_model

from kvgrove.gateway.refusal import Refusal
from kvgrove.guidance import compile_grammar
from kvgrove.prompts.conversation import JsonFormat, Tool
from tests.prompts.replies.test_grammar import (
    HERMES,
    JSON_FORMS,
    REQUIRED,
    TRIE,
    language,
    source,
    written,
)

NUMBER = {"type": "integer"}


def an_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": [*required]}


def as_arguments(schema, form=HERMES, **fields):
    allows = language(form, tools=(Tool("f", parameters=schema, **fields),), tool_choice=REQUIRED)
    return lambda text: allows(written(form, ("f", text)))


def orders(keys):
    return [json.dumps(dict.fromkeys(order, 1)) for order in itertools.permutations(keys)]


@pytest.mark.parametrize("form", JSON_FORMS)
def test_arguments_come_in_any_order_and_each_once(form):
    allows = as_arguments(an_object("by", z=NUMBER, y=NUMBER, b=NUMBER, **{"🙂": NUMBER}), form)
    assert all(map(allows, orders("zyb") + orders("yb")))
    assert allows('{"🙂": 1, "b": 1, "y": 1}')
    for wrong in ("{}", '{"b": 1, "z": 1}', '{"b": 1, "y": 1, "b": 1}', '{"b": 1, "y": 1, "c": 1}'):
        assert not allows(wrong)


def test_a_json_reply_keeps_its_required_properties_in_order_and_the_others_anywhere():
    allows = language(json_format=JsonFormat(an_object("ac", a=NUMBER, b=NUMBER, c=NUMBER, d={})))
    for text in orders("abcd"):
        assert allows(text) == (text.index("a") < text.index("c"))


PAIR = an_object(a=NUMBER, b=NUMBER)


@pytest.mark.parametrize(
    ("schema", "wrapped"),
    [
        ({"$ref": "#/$defs/pair", "description": "Two"}, "%s"),
        ({"$ref": "#/properties/first"}, "%s"),
        (PAIR | {"nullable": False, "x-note": 1}, "%s"),
        ({"anyOf": [{"$ref": "#/$defs/pair"}, {"type": "null"}]}, "%s"),
        ({"allOf": [an_object(a=NUMBER), an_object(b=NUMBER)]}, "%s"),
        (PAIR | {"type": ["object", "null"], "additionalProperties": True}, "%s"),
        ({"type": "array", "items": PAIR, "minItems": 1, "maxItems": 2}, "[%s]"),
        ({"type": "array", "prefixItems": [NUMBER, PAIR], "minItems": 2}, "[1, %s]"),
        ({"type": "object", "additionalProperties": PAIR}, '{"key": %s}'),
        (an_object(a=NUMBER, b=NUMBER, **{f"p{n}": NUMBER for n in range(70)}), "%s"),
    ],
)
def test_the_order_is_free_at_any_depth(schema, wrapped):
    allows = as_arguments(an_object(first=PAIR, it=schema) | {"$defs": {"pair": PAIR}}, strict=True)
    for inner in orders("ab"):
        assert allows(f'{{"it": {wrapped % inner}}}')
    wrong = wrapped % '{"a": "text"}'
    assert not allows(f'{{"it": {wrong}}}')


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    kind = rng.randrange(7 if depth < 3 else 1)
    if kind == 0:
        scalars = [{"enum": ["a", 1]}, {"type": ["boolean", "null"]}, {"$ref": "#/$defs/tree"}]
        return rng.choice([*scalars, {"type": "integer", "minimum": 0, "maximum": 9}])
    if kind == 1:
        return {"anyOf": [inner(), inner()]}
    if kind == 2:
        counts = {"minItems": (least := rng.randint(0, 2)), "maxItems": least + rng.randint(0, 2)}
        tuple_items = {"prefixItems": [inner() for _ in range(rng.choice([0, 0, 1, 3]))]}
        return {"type": "array", "items": inner()} | counts | tuple_items
    keys = rng.sample("abcd", rng.randint(1, 3))
    schema = an_object(rng.sample(keys, rng.randint(0, len(keys))), **{k: inner() for k in keys})
    if kind == 3:
        return schema | {"anyOf": [{"required": [key]} for key in keys]}
    return schema | {"additionalProperties": kind == 4 and inner()}


def random_reply(rng, compiled):
    """Short keys and little whitespace, so that it soon ends."""
    matcher, text = compiled.deep_copy(), bytearray()
    while len(text) < 400:
        bias = matcher.compute_logit_bias()
        assert not matcher.is_error(), text
        if bias[256]:
            return text
        allowed = [byte for byte in b'{}[]",:ab' if bias[byte]]
        byte = rng.choice(allowed or [byte for byte in range(33, 127) if bias[byte]] or [32])
        assert matcher.consume_token(byte), text
        text.append(byte)
    return None


def test_whatever_a_grammar_allows_is_valid_and_it_has_no_dead_ends():
    rng, replies = random.Random(0), 0
    tree = an_object(leaf={"type": "null"}, tree={"$ref": "#/$defs/tree"})
    for _ in range(60):
        schema = random_schema(rng) | {"$defs": {"tree": tree}}
        compiled = compile_grammar(TRIE, source(json_format=JsonFormat(schema, strict=True)))
        for text in filter(None, (random_reply(rng, compiled) for _ in range(4))):
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            replies += 1
    assert replies > 150


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Tree(BaseModel):
    children: list["Tree"] = []


Colour = enum.Enum("Colour", {"RED": "red"})
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def pydantic_schema(annotation):
    return create_model("Reply", it=(annotation, ...)).model_json_schema()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("keeps_discriminator", [False, True])
def test_a_discriminated_union_whose_tags_have_defaults_must_write_its_tag(
    strict, keeps_discriminator
):
    schema = pydantic_schema(Pet)
    if not keeps_discriminator:
        del schema["properties"]["it"]["discriminator"]
    as_reply = language(json_format=JsonFormat(schema, strict))
    for allows in (as_reply, as_arguments(schema, strict=strict)):
        assert allows('{"it": {"kind": "cat"}}')
        assert allows('{"it": {"barks": false, "kind": "dog"}}')
        assert not allows('{"it": {}}')
        assert not allows('{"it": {"kind": "cat", "barks": false}}')


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)


def text_like(pattern, **more):
    return an_object(["it"], it={"type": "string", "pattern": pattern, **more})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (pydantic_schema(decimal.Decimal), "1.5", []),
        (pydantic_schema(Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)]), 1, ()),
        (pydantic_schema(set[int]), [1, 2], ["a"]),
        (pydantic_schema(tuple[int, Cat]), [1, {}], [1]),
        (pydantic_schema(dict[Colour, int]), {"red": 1}, {"red": "a"}),
        (pydantic_schema(dict[Annotated[str, Field(pattern="^a")], Cat]), {"a": {}}, {"a": 1}),
        (pydantic_schema(Annotated[dict[str, Any], Field(min_length=1)]), {"a": []}, {}),
        (pydantic_schema(list[Pet | None]), [None, {"kind": "dog"}], [{}]),
        (pydantic_schema(Tree), {"children": [{}]}, {"children": [1]}),
        (pydantic_schema(datetime.datetime | uuid.UUID), "2020-01-31T10:00:00Z", "soon"),
        (pydantic_schema(datetime.timedelta), "PT1H", "soon"),
        (pydantic_schema(AnyUrl), "https://example.com/a", 1),
        (pydantic_schema(Path | bytes), "a", 1),
        (pydantic_schema(Annotated[float, Field(gt=0, multiple_of=0.25)]), 0.75, 0),
        (text_like(ZOD_EMAIL, format="email"), "ada@example.com", "ada"),
        (text_like(r"^(?=.*[(A-Z])(?=.*(\d|_)).{8,}$"), "Secret123", "Short1"),
        (text_like(r"^(a)\1$"), "aa", 1),
        (text_like(r"^[^\s]+\/[\w-.[]+[^]$"), "a/b-c", 1),
        (text_like(r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"), "🙂", 1),
        (an_object(it={"anyOf": [{"not": {}}, NUMBER]}), 1, "a"),
        (an_object(it={"oneOf": [NUMBER, {"type": "number"}]}), 1.5, "a"),
        (an_object(it={"type": "array", "items": [NUMBER], "additionalItems": False}), [1], ["a"]),
        (an_object(it={"type": "number", "minimum": -3.4028234663852886e38}), -1, "a"),
    ],
)
def test_ordinary_pydantic_and_zod_schemas_are_enforced_as_far_as_they_can_be(schema, good, bad):
    for allows in (language(json_format=JsonFormat(schema)), as_arguments(schema)):
        assert allows(json.dumps({"it": good}, ensure_ascii=False))
        assert not allows(json.dumps({"it": bad}))


@pytest.mark.parametrize(
    ("field", "problem"),
    [
        (
            {"type": "string", "pattern": ZOD_EMAIL},
            "the pattern looks ahead, looks behind or refers back. Remove it, or set `strict` to "
            "false so that it is not enforced",
        ),
        (
            {"oneOf": [NUMBER, {"type": "number"}]},
            "the alternatives of `oneOf` may overlap. Use `anyOf`, or give each alternative a "
            "property with a `const` of its own",
        ),
        ({"type": "text"}, "`text` is not a JSON type"),
        ({"$ref": "#/$defs/absent"}, "the reference `#/$defs/absent` leads nowhere"),
        ({"required": 5}, "the value of `required` must be of the type array"),
        (
            {"type": "string", "pattern": "a" * 3000},
            "a pattern has 3000 characters; the limit is 2048",
        ),
    ],
)
def test_a_refusal_names_the_field_in_whole_sentences(field, problem):
    schema = an_object(name={"type": "string"}, user=an_object(mail=field))
    with pytest.raises(Refusal) as refused:
        source(json_format=JsonFormat(schema, strict=True))
    assert refused.value.message == (
        "`json_format` has a schema that cannot be enforced. "
        f"At `properties.user.properties.mail`, {problem}."
    )
