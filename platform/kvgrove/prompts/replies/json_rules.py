"""Writes a JSON schema as Lark rules, so that an object's properties may come in any order.

llguidance's own compiler fixes the order: a model that begins with a later property can never go
back to an earlier optional one. So objects and arrays are written here, and llguidance gets the
scalars, and the parts that use a keyword which these rules do not express.

A value must satisfy a list of constraints. Each is a schema without `$ref` and `allOf`, and is
either a union or has none.
"""

import json
from collections import deque
from itertools import takewhile
from typing import Any, NamedTuple

from kvgrove.prompts.replies.schemas import UNSUPPORTED_KEYWORDS, Schema, resolve, subschemas

# llguidance's rules carry 64 bits, one for each property that has been written.
_TRACKED_PROPERTIES = 64
_WIDEST_OBJECT = 2000
_LONGEST_TUPLE = 16
_MOST_STEPS = 200_000

_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems", "minItems", "maxItems"}
_SCALAR_KEYWORDS = {"minLength", "maxLength", "pattern", "format", "multipleOf"}
_SCALAR_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_NOT_EXPRESSED = {"enum", "const", "oneOf", "patternProperties", "minProperties", "maxProperties"}
_NOT_EXPRESSED |= {"additionalItems", "$dynamicRef", "$recursiveRef", *UNSUPPORTED_KEYWORDS}
_NO_CONSTRAINT = {"$defs", "definitions", "$schema", "$id", "discriminator", "x-guidance"}
# A key has one spelling, so that a listed property cannot pass for an additional one.
KEY_TERMINAL = r'KEY: /"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'

_Constraints = tuple[Schema, ...]


class InexpressibleError(Exception):
    """The schema is malformed, or these rules cannot hold it. llguidance must take it whole."""


class Layout(NamedTuple):
    """How a value is written."""

    options: dict[str, Any]  # llguidance's `x-guidance`
    space: str  # the rest is Lark
    comma: str
    colon: str
    keeps_required_order: bool


def json_rules(
    name: str, schema: Schema, layout: Layout, strict: bool, most_chars: int
) -> list[str]:
    """The rule `name`, and those that it needs. `schema` comes from `schemas`."""
    return _Writer(name, schema, layout, strict, most_chars).write()


class _Writer:
    def __init__(
        self, name: str, root: Schema, layout: Layout, strict: bool, most_chars: int
    ) -> None:
        self._prefix = name
        self._root = root
        self._layout = layout
        self._strict = strict
        self._chars_left = most_chars
        self._steps_left = _MOST_STEPS
        self._rules: list[str] = []
        self._split_nodes: dict[int, list[Schema]] = {}  # by the id of a node
        self._names: dict[tuple[int, ...], str] = {}  # by the ids of the constraints
        self._leaves: dict[str, str] = {}  # by their JSON
        self._unwritten: deque[tuple[str, _Constraints]] = deque()

    def write(self) -> list[str]:
        if any("$id" in node for path, node in subschemas(self._root) if path):
            raise InexpressibleError
        self._add(self._prefix, _either([self._value([self._root])]))
        while self._unwritten:
            name, constraints = self._unwritten.popleft()
            self._add(name, self._body(name, constraints))
        return self._rules

    def _add(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._chars_left -= len(self._rules[-1]) + 1
        if self._chars_left < 0:
            raise InexpressibleError

    def _value(self, nodes: list[Any], given: _Constraints = ()) -> str | None:
        """The rule for a value that satisfies all of them, or None if one is `false`."""
        constraints = self._constraints(nodes, given)
        if constraints is None:
            return None
        if not any(map(_has_structure, constraints)):
            return self._leaf(constraints)
        key = tuple(map(id, constraints))
        if key not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._unwritten.append((self._names[key], constraints))
        return self._names[key]

    def _constraints(self, nodes: list[Any], given: _Constraints) -> _Constraints | None:
        found = {id(each): each for each in given}
        pending = nodes[::-1]
        while pending:
            node = pending.pop()
            self._steps_left -= 1 + len(given)
            if node is False:
                return None
            if node is True:
                continue
            if not isinstance(node, dict) or self._steps_left < 0:  # also a cycle of references
                raise InexpressibleError
            found |= {id(each): each for each in self._split(node)}
            pending += reversed(_typed(node.get("allOf", []), list))
            if "$ref" in node:
                pending.append(resolve(self._root, node["$ref"]))
        return tuple(found.values())

    def _split(self, node: Schema) -> list[Schema]:
        """A node's own constraints. They are kept, so that their ids can name them."""
        if id(node) not in self._split_nodes:
            unions = ["anyOf"]
            # Alternatives with a discriminator cannot overlap.
            if "discriminator" in node or not self._strict:
                unions.append("oneOf")
            left_out = {"$ref", "allOf", *unions, *_NO_CONSTRAINT}
            own = {key: value for key, value in node.items() if key not in left_out}
            parts = [own, *({"anyOf": node[key]} for key in unions if key in node)]
            self._split_nodes[id(node)] = [part for part in parts if part]
        return self._split_nodes[id(node)]

    def _body(self, name: str, constraints: _Constraints) -> str:
        if union := next((each for each in constraints if "anyOf" in each), None):
            others = tuple(each for each in constraints if each is not union)
            return _either([self._value([each], others) for each in _typed(union["anyOf"], list)])
        if not all(map(_is_expressed, constraints)):
            return self._leaf(constraints)
        typed = [set(_types(each)) for each in constraints if "type" in each]
        if typed:
            kinds = set.intersection(*typed)
        else:
            is_object = any(_OBJECT_KEYWORDS & each.keys() for each in constraints)
            kinds = {"object" if is_object else "array"}
        return _either(
            [
                self._object(name, constraints) if "object" in kinds else None,
                self._array(constraints) if "array" in kinds else None,
                self._scalar(constraints) if typed else None,
            ]
        )

    def _scalar(self, constraints: _Constraints) -> str | None:
        parts = []
        for each in constraints:
            parts.append({key: value for key, value in each.items() if key in _SCALAR_KEYWORDS})
            if "type" in each:
                parts[-1]["type"] = [t for t in _types(each) if t not in ("object", "array")]
                if not parts[-1]["type"]:
                    return None
        return self._leaf(tuple(parts))

    def _leaf(self, constraints: _Constraints) -> str:
        schema: Schema = {"allOf": list(constraints)} if constraints else {}
        references = [node["$ref"] for _, node in subschemas(schema) if "$ref" in node]
        if references:
            if not all(str(each).startswith(("#/$defs/", "#/definitions/")) for each in references):
                raise InexpressibleError
            schema |= {
                key: self._root[key] for key in ("$defs", "definitions") if key in self._root
            }
        text = native_rule(schema, self._layout, self._strict)
        if text not in self._leaves:
            self._leaves[text] = f"{self._prefix}_leaf_{len(self._leaves)}"
            self._add(self._leaves[text], text)
        return self._leaves[text]

    def _array(self, constraints: _Constraints) -> str:
        space, comma = self._layout.space, self._layout.comma
        prefixes = [_typed(each.get("prefixItems", []), list) for each in constraints]
        length = max(map(len, prefixes))

        def item_at(index: int) -> str | None:
            pairs = zip(prefixes, constraints, strict=True)
            return self._value(
                [p[index] if index < len(p) else c.get("items", True) for p, c in pairs]
            )

        least = max(_count(each.get("minItems", 0)) for each in constraints)
        most = min((_count(e["maxItems"]) for e in constraints if "maxItems" in e), default=None)
        if length > _LONGEST_TUPLE:
            return self._leaf(constraints)
        # The items of the prefix, then the first of those that are alike.
        items = list(takewhile(bool, map(item_at, range(length + 1))))[:most]
        if len(items) <= length:
            most = len(items)
        if most is not None and most < least:
            raise InexpressibleError
        inside = ""
        if most != len(items):
            most_more = "" if most is None else most - len(items)
            inside = f"({comma} {items[-1]}){{{max(least - len(items), 0)},{most_more}}}"
        for index, item in reversed(list(enumerate(items))):
            inside = f"{comma if index else ''} {item} {inside}"
            if index and index >= least:
                inside = f"({inside})?"
        empty = None if least else f'"[" {space} "]"'
        return _either([empty, inside and f'"[" {space} {inside} {space} "]"'])

    def _object(self, name: str, constraints: _Constraints) -> str:
        listed = {key: None for e in constraints for key in _typed(e.get("properties", {}), dict)}
        required = {
            _typed(key, str): None
            for each in constraints
            for key in _typed(each.get("required", []), list)
        }
        keys = listed | required
        if len(keys) > _WIDEST_OBJECT:
            return self._leaf(constraints)
        members = {key: self._member(key, constraints) for key in keys}
        must = [_either([members[key]]) for key in keys if key in required]
        may = [member for key, member in members.items() if member and key not in required]
        # JSON Schema allows any other key by default, and a small model then invents keys for ever.
        others = [e["additionalProperties"] for e in constraints if "additionalProperties" in e]
        other = self._other_member(name, list(keys), others) if others or not listed else None

        space = self._layout.space
        empty = None if must else f'"{{" {space} "}}"'
        count = len(must) + len(may)
        has_fixed_order = not may and (self._layout.keeps_required_order or count < 2)
        if has_fixed_order or count > _TRACKED_PROPERTIES:
            inside = self._untracked(name, must, may, other)
        else:
            inside = self._tracked(name, must, may, other)
        return _either([empty, inside and f'"{{" {space} {inside} {space} "}}"'])

    def _member(self, key: str, constraints: _Constraints) -> str | None:
        nodes = [
            each.get("properties", {}).get(key, each.get("additionalProperties", True))
            for each in constraints
        ]
        value = self._value(nodes)
        return value and f"{_key_literal(key)} {self._layout.colon} {value}"

    def _other_member(self, name: str, keys: list[str], nodes: list[Any]) -> str | None:
        if (value := self._value(nodes)) is None:
            return None
        key_rule = self._leaf(({"type": "string"},))
        if keys:
            key_rule = f"{name}_key".upper()
            self._add(key_rule, f"KEY & ~({' | '.join(map(_key_literal, keys))})")
        return f"{key_rule} {self._layout.colon} {value}"

    def _tracked(self, name: str, must: list[str], may: list[str], other: str | None) -> str:
        """Each property comes at most once. The required ones have the lowest bits."""
        member, rest = f"{name}_member", f"{name}_rest"
        has_required = f" %if is_ones([0:{len(must)}])" if must else ""
        choices = []
        for bit, each in enumerate(must + may):
            condition = f"bit_clear({bit})"
            if self._layout.keeps_required_order and 0 < bit < len(must):
                condition = f"and({condition}, bit_set({bit - 1}))"
            choices.append(f"{each} {rest}::set_bit({bit}) %if {condition}")
        has_more = f" %if not(is_ones([0:{len(choices)}]))"
        if other is not None:
            choices.append(f"{other} {rest}::_{has_required}")
            has_more = ""
        self._add(f"{member}::_", " | ".join(choices))
        self._add(f"{name}_comma", self._layout.comma)
        self._add(f"{rest}::_", f'""{has_required} | {name}_comma {member}::_{has_more}')
        return f"{member}::0x0"

    def _untracked(
        self, name: str, must: list[str], may: list[str], other: str | None
    ) -> str | None:
        """The required properties come in order, and the optional ones anywhere among them."""
        comma, optional = self._layout.comma, f"{name}_optional"
        if may:
            self._add(optional, " | ".join(may))
        last = " | ".join(filter(None, [optional if may else None, other]))
        tail = f"({comma} ({last}))*" if last else ""
        if not must:
            return f"({last}) {tail}" if last else None
        before = f"({optional} {comma})* " if may else ""
        return f" {comma} ".join(before + each for each in must) + f" {tail}"


def native_rule(schema: Schema, layout: Layout, strict: bool) -> str:
    """The schema for llguidance's own compiler."""
    return f"%json {json.dumps(schema | {'x-guidance': layout.options | {'lenient': not strict}})}"


def _has_structure(constraint: Schema) -> bool:
    keywords = constraint.keys()
    return "anyOf" in keywords or not keywords.isdisjoint(_OBJECT_KEYWORDS | _ARRAY_KEYWORDS)


def _is_expressed(constraint: Schema) -> bool:
    return _NOT_EXPRESSED.isdisjoint(constraint) and not isinstance(constraint.get("items"), list)


def _types(constraint: Schema) -> list[str]:
    kinds = constraint["type"]
    return [_typed(kind, str) for kind in (kinds if isinstance(kinds, list) else [kinds])]


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise InexpressibleError
    return value


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InexpressibleError
    return value


def _either(alternatives: list[str | None]) -> str:
    if not any(alternatives):
        raise InexpressibleError
    return " | ".join(filter(None, alternatives))


def _key_literal(key: str) -> str:
    return json.dumps(json.dumps(key, ensure_ascii=False))
