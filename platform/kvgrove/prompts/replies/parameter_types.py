"""Finds the JSON types of a tool's parameters, for a format that writes values as raw text."""

from collections.abc import Iterator
from typing import Any

from kvgrove.prompts.replies.schemas import Schema, resolve
from kvgrove.reply_parser.shape import ParameterTypes

_JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {dict: "object", list: "array", type(None): "null"}
# Bounds the work for one parameter, whatever its references lead to.
_MOST_SUBSCHEMAS = 64


def parameter_types(schema: Schema | None) -> ParameterTypes:
    """A parameter whose schema names no type has an empty set. Any schema is accepted."""
    root = schema or {}
    types: ParameterTypes = {}
    for node in _alternatives(root, root):
        properties = node.get("properties")
        listed = dict(properties) if isinstance(properties, dict) else {}
        if isinstance(others := node.get("additionalProperties"), dict):
            listed[""] = others
        for name, each in listed.items():
            found = {kind for part in _alternatives(each, root) for kind in _own_types(part)}
            types[name] = types.get(name, frozenset()) | found
    return types


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and those that it refers to or is combined from."""
    pending = [schema]
    for _ in range(_MOST_SUBSCHEMAS):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            if "$ref" in node:
                pending.append(resolve(root, node["$ref"]))
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(node.get(keyword), list):
                    pending += node[keyword][:_MOST_SUBSCHEMAS]


def _own_types(node: Schema) -> set[str]:
    stated = node.get("type")
    kinds = {str(each) for each in (stated if isinstance(stated, list) else [stated])} & _JSON_TYPES
    values = [node["const"]] if "const" in node else node.get("enum")
    if not kinds and isinstance(values, list):
        kinds = set(map(type_of, values))
    if kinds and node.get("nullable") is True:
        kinds.add("null")
    return kinds
