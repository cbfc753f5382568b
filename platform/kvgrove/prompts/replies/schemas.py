"""Readies a client's JSON schema for llguidance, and finds what is wrong with one."""

import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

# llguidance follows references and patterns by recursion, and a stack overflow ends the process.
REFERENCE_LEVELS = 10_000
PATTERN_CHARS = 2048

_COMBINING = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")
_LARGEST_EXACT = 2**63 - 1
_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Look-arounds, word boundaries and back references.
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


class SchemaError(Exception):
    """The message completes "The schema cannot be enforced: ..."."""

    def __init__(self, problem: str, tool_index: int | None = None) -> None:
        super().__init__(problem)
        self.tool_index = tool_index  # None is the reply's format, or all schemas together


def answer_schema(schema: Schema | None) -> Schema:
    return {"type": "object"} if schema is None else _closed(_pruned(schema, strict=True))


def arguments_schema(parameters: Schema | None, strict: bool) -> Schema:
    """Arguments are an object, and an empty one unless the schema says more."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if "object" not in (kinds if isinstance(kinds := schema["type"], list) else [kinds]):
        raise SchemaError(f"its type is {str(kinds)[:80]}, and a tool's arguments are an object")
    return _closed(_pruned(schema, strict) | {"type": "object"}, even_if_empty=True)


def _pruned(schema: Any, strict: bool) -> Any:
    """Without the keywords that llguidance would refuse and that need not be enforced."""
    if isinstance(schema, list):
        return [_pruned(each, strict) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[keyword] = {name: _pruned(each, strict) for name, each in value.items()}
        elif keyword in _SCHEMAS:
            kept[keyword] = _pruned(value, strict)
        elif not _rules_out_nothing(keyword, value) and (strict or _enforceable(keyword, value)):
            kept[keyword] = value
    return kept


def _rules_out_nothing(keyword: str, value: object) -> bool:
    """Pydantic names formats of its own, and Zod says that a record's keys are strings."""
    if keyword == "format":
        return isinstance(value, str) and value not in _FORMATS
    return keyword == "propertyNames" and value == {"type": "string"}


def _enforceable(keyword: str, value: object) -> bool:
    """llguidance's lenient mode passes over keywords that it does not know, but not over these."""
    if keyword == "pattern" and isinstance(value, str):
        return len(value) <= PATTERN_CHARS and not _BEYOND_REGULAR.search(value)
    return not (keyword in _BOUNDS and isinstance(value, int | float) and abs(value) > 2**63)


def _closed(schema: Schema, even_if_empty: bool = False) -> Schema:
    """An object that lists its properties gets no others, unless it asks for them.

    JSON Schema would allow any, and a small model then invents keys until its limit.
    """
    if any(keyword in schema for keyword in _COMBINING):
        return schema
    closed = dict(schema)
    if isinstance(items := schema.get("items"), dict):
        closed["items"] = _closed(items)
    if isinstance(properties := schema.get("properties"), dict) and (properties or even_if_empty):
        closed["properties"] = {
            name: _closed(each) if isinstance(each, dict) else each
            for name, each in properties.items()
        }
        required = schema.get("required", [])
        if isinstance(required, list) and all(str(name) in properties for name in required):
            closed.setdefault("additionalProperties", False)
    return closed


def check_bounds(schema: Schema) -> None:
    """Refuse what llguidance would crash on, or enforce wrongly."""
    deepest: dict[str, int] = {}  # by reference; a chain of them visits each at most once
    for depth, key, value in _entries(schema):
        if key == "$ref" and isinstance(value, str):
            deepest[value] = max(depth, deepest.get(value, 0))
        elif key == "pattern" and isinstance(value, str):
            _check_pattern(value)
        elif key == "patternProperties" and isinstance(value, dict):
            for pattern in value:
                _check_pattern(pattern)
        elif key in ("const", "enum"):
            for number in value if isinstance(value, list) else [value]:
                if isinstance(number, int) and abs(number) > _LARGEST_EXACT:
                    raise SchemaError(f"`{key}` holds an integer of more than 63 bits")
    if (levels := sum(deepest.values())) > REFERENCE_LEVELS:
        raise SchemaError(
            f"its references could nest {levels} levels deep; the limit is {REFERENCE_LEVELS}"
        )


def _check_pattern(pattern: str) -> None:
    if len(pattern) > PATTERN_CHARS:
        raise SchemaError(f"a pattern has {len(pattern)} characters; the limit is {PATTERN_CHARS}")


def _entries(schema: Schema) -> Iterator[tuple[int, str, object]]:
    pending: list[tuple[int, object]] = [(1, schema)]
    while pending:
        depth, node = pending.pop()
        if isinstance(node, dict):
            yield from ((depth, key, value) for key, value in node.items())
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            pending += [(depth + 1, child) for child in children]


def plain_problem(message: str) -> str:
    """llguidance's message without its place in a grammar that the client never saw."""
    if message.startswith("NoExtension"):
        return "no value satisfies it"
    line = message.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:300]
