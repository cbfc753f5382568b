"""Readies a client's JSON schema for llguidance, and refuses one that would harm it."""

import re
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import unquote

Schema = dict[str, Any]

# llguidance follows references and patterns by recursion, and a stack overflow ends the process.
REFERENCE_LEVELS = 10_000
PATTERN_CHARS = 2048

_COMBINING = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")
_PATH_CHARS = 200
_TAG_CANDIDATES = 64
_LARGEST_EXACT = 2**63 - 1
_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "deprecated"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"}
UNSUPPORTED_KEYWORDS = {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"}
UNSUPPORTED_KEYWORDS |= {"not", "if", "then", "else", "propertyNames", "unevaluatedProperties"}
UNSUPPORTED_KEYWORDS |= {"dependencies", "dependentRequired", "dependentSchemas"}
_PROPERTY_COUNTS = ("minProperties", "maxProperties")
# An escape, a class of characters, the start of a look-around, or any other character.
PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|\[:\w+:\]|[^\\\]\[]|\[(?!:))*+\]|\(\?<?[=!]|.", re.DOTALL)
# In a class: a range that begins with a class, any other escape, and a bracket.
_CLASS_PIECE = re.compile(r"(\\[dDsSwW])-|\\.|(\[)(?!:)")
_BACK_REFERENCE = re.compile(r"\\[k1-9]")


class SchemaError(Exception):
    """Why a schema cannot be enforced, in sentences without the first capital and last stop."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem)
        self.path = path  # of the subschema at fault, such as `properties.email`
        self.tool_index: int | None = None  # None is the reply's format, or all schemas together


def answer_schema(schema: Schema | None, strict: bool) -> Schema:
    return {"type": "object"} if schema is None else _closed(_prepared(schema, strict))


def arguments_schema(parameters: Schema | None, strict: bool) -> Schema:
    """Arguments are an object, and an empty one unless the schema says more."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if "object" not in (kinds if isinstance(kinds := schema["type"], list) else [kinds]):
        raise SchemaError(f"its type is {str(kinds)[:80]}, and a tool's arguments are an object")
    return _closed(_prepared(schema, strict) | {"type": "object"}, even_if_empty=True)


def is_nested_keyword(keyword: str) -> bool:
    return keyword in _SCHEMAS or keyword in _SCHEMAS_BY_NAME


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """The schema and all those within it, in order, each with its path."""
    pending: list[tuple[str, Any]] = [("", root)]
    while pending:
        path, node = pending.pop()
        if isinstance(node, list):
            pending += [(f"{path}[{at}]", each) for at, each in enumerate(node)][::-1]
        if not isinstance(node, dict):
            continue
        path = path[-_PATH_CHARS:]
        yield path.removeprefix("."), node
        for keyword, value in reversed(node.items()):
            if keyword in _SCHEMAS:
                pending.append((f"{path}.{keyword}", value))
            elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                pending += [(f"{path}.{keyword}.{name}", value[name]) for name in reversed(value)]


def resolve(root: Schema, reference: object) -> Any:
    """What a JSON pointer leads to. None for any other reference, or one that leads nowhere."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(node):
            node = node[int(step)]
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node


def _prepared(schema: Schema, strict: bool) -> Schema:
    root: Schema | Literal[False] = _pruned(schema, strict)
    if root is False:
        raise SchemaError("no value satisfies it")
    for _, node in subschemas(root):
        tag = _tag_of(node, root)
        required = node.get("required", [])
        if tag is not None and isinstance(required, list):
            # A tag with a default is not required, but no reader can tell the variant without it.
            node["required"] = required if tag in required else [*required, tag]
            node["discriminator"] = {"propertyName": tag}
    return root


def _tag_of(union: Schema, root: Schema) -> str | None:
    """The property that tells a union's alternatives apart."""
    match union:
        case {"discriminator": {"propertyName": str(tag)}} if "oneOf" in union or "anyOf" in union:
            return tag
        case {"oneOf": [first, *others]} if others:
            variants = [_properties(each, root) for each in (first, *others)]
            for name in list(variants[0])[:_TAG_CANDIDATES]:
                values = [_constant(each.get(name)) for each in variants]
                if None not in values and len(set(values)) == len(values):
                    return name
    return None


def _properties(variant: Any, root: Schema) -> dict[str, Any]:
    if isinstance(variant, dict) and "$ref" in variant:
        variant = resolve(root, variant["$ref"])
    match variant:
        case {"type": "object", "properties": dict(properties)}:
            return properties
    return {}


def _constant(schema: Any) -> str | int | None:
    match schema:
        case {"const": str() | int() as value} | {"enum": [str() | int() as value]}:
            return value
    return None


def _pruned(schema: Any, strict: bool) -> Any:
    """A copy without the keywords that constrain nothing, or that need not be enforced."""
    if isinstance(schema, list):
        return [_pruned(each, strict) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") == {}:  # Zod's `never` and `undefined`
        return False
    kept: Schema = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[keyword] = {name: _pruned(each, strict) for name, each in value.items()}
        elif keyword in _SCHEMAS:
            kept[keyword] = _pruned(value, strict)
        elif keyword == "pattern" and isinstance(value, str):
            if (pattern := _translated_pattern(value, strict)) is not None:
                kept[keyword] = pattern
        elif not _rules_out_nothing(keyword, value) and (strict or _is_supported(keyword, schema)):
            kept[keyword] = value
    return kept


def _rules_out_nothing(keyword: str, value: object) -> bool:
    """Pydantic names formats of its own, and Zod says that a record's keys are strings."""
    if keyword == "format":
        return isinstance(value, str) and value not in _FORMATS
    if keyword == "propertyNames":
        return value == {"type": "string"}
    if keyword == "uniqueItems":
        return value is False
    return keyword in _ANNOTATIONS or keyword.startswith("x-")


def _is_supported(keyword: str, schema: Schema) -> bool:
    value = schema[keyword]
    if keyword in _BOUNDS:
        return not (isinstance(value, int | float) and abs(value) > 2**63)
    if keyword in _PROPERTY_COUNTS:
        return not schema.get("properties")
    return keyword not in UNSUPPORTED_KEYWORDS


def _translated_pattern(pattern: str, strict: bool) -> str | None:
    """A JavaScript or Python pattern in llguidance's syntax, or None if it is not enforced.

    Unless it is strict, it loses its look-arounds and word boundaries, which only narrow it.
    """
    if len(pattern) > PATTERN_CHARS:
        return pattern if strict else None
    pieces = [_translated_class(p) if p[0] == "[" else p for p in PATTERN_PIECE.findall(pattern)]
    if strict:
        return "".join(pieces)
    kept = []
    skipped_depth = 0
    for piece in pieces:
        if skipped_depth or piece.startswith("(?"):
            skipped_depth += piece.startswith("(") - (piece == ")")
        elif _BACK_REFERENCE.fullmatch(piece):
            return None
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def _translated_class(piece: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        if found[1]:
            return rf"{found[1]}\-"
        return r"\[" if found[2] else found[0]

    return r"[\s\S]" if piece == "[^]" else "[" + _CLASS_PIECE.sub(escaped, piece[1:])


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
    for depth, path, key, value in _entries(schema):
        if key == "$ref" and isinstance(value, str):
            deepest[value] = max(depth, deepest.get(value, 0))
        elif key == "pattern" and isinstance(value, str):
            _check_pattern(value, path)
        elif key == "patternProperties" and isinstance(value, dict):
            for pattern in value:
                _check_pattern(pattern, path)
        elif key in ("const", "enum"):
            for number in value if isinstance(value, list) else [value]:
                if isinstance(number, int) and abs(number) > _LARGEST_EXACT:
                    raise SchemaError(f"`{key}` holds an integer of more than 63 bits", path)
    if (levels := sum(deepest.values())) > REFERENCE_LEVELS:
        raise SchemaError(
            f"its references could nest {levels} levels deep; the limit is {REFERENCE_LEVELS}"
        )


def _check_pattern(pattern: str, path: str) -> None:
    if len(pattern) > PATTERN_CHARS:
        problem = f"a pattern has {len(pattern)} characters; the limit is {PATTERN_CHARS}"
        raise SchemaError(problem, path)


def _entries(schema: Schema) -> Iterator[tuple[int, str, str, object]]:
    """Every key of every object, with the object's depth and path. A reference can lead to any."""
    pending: list[tuple[int, str, object]] = [(1, "", schema)]
    while pending:
        depth, path, node = pending.pop()
        path = path[-_PATH_CHARS:]
        if isinstance(node, dict):
            yield from ((depth, path.removeprefix("."), key, each) for key, each in node.items())
            pending += [(depth + 1, f"{path}.{key}", each) for key, each in node.items()]
        elif isinstance(node, list):
            pending += [(depth + 1, f"{path}[{at}]", each) for at, each in enumerate(node)]
