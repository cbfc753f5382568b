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

OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems", "minItems", "maxItems"}
_SCALAR_KEYWORDS = {"minLength", "maxLength", "pattern", "format", "multipleOf"}
_SCALAR_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_NOT_EXPRESSED = {"enum", "const", "oneOf", "patternProperties", "minProperties", "maxProperties"}
_NOT_EXPRESSED |= {"additionalItems", "$dynamicRef", "$recursiveRef", *UNSUPPORTED_KEYWORDS}
_NO_CONSTRAINT = {"$defs", "definitions", "$schema", "$id", "discriminator", "x-guidance"}
# A key has one spelling, so that a listed property cannot pass for an additional one.
KEY_TERMINAL = r'KEY: /"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'

Constraints = tuple[Schema, ...]


class InexpressibleError(Exception):
    """The schema is malformed, or these rules cannot hold it. llguidance must take it whole."""


class Layout(NamedTuple):
    """How a value is written."""

    options: dict[str, Any]  # llguidance's `x-guidance`
    space: str  # the rest is Lark
    comma: str
    colon: str
    keeps_required_order: bool
    braces: tuple[str, str] = ('"{"', '"}"')


class RuleWriter:
    """Writes the rule `name` for a schema from `schemas`, and the rules that it needs."""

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
        self._shared: dict[str, str] = {}  # names of rules and terminals, by their bodies
        self._nodes: list[Schema] = []  # kept, so that no other takes one of their ids
        self._unwritten: deque[tuple[str, Constraints]] = deque()

    def write(self) -> list[str]:
        if any("$id" in node for path, node in subschemas(self._root) if path):
            raise InexpressibleError
        self._add(self._prefix, either([self.value([self._root])]))
        return self.finish()

    def finish(self) -> list[str]:
        """All the rules, with those that `value` has only named so far."""
        while self._unwritten:
            name, constraints = self._unwritten.popleft()
            self._add(name, self._body(name, constraints))
        return self._rules

    def shared_rule(self, body: str) -> str:
        """The name of a rule with this body."""
        return self._share(f"{self._prefix}_leaf_{len(self._shared)}", body)

    def terminal(self, body: str) -> str:
        """The name of a terminal with this body."""
        return self._share(f"{self._prefix}_text_{len(self._shared)}".upper(), body)

    def _share(self, name: str, body: str) -> str:
        if body not in self._shared:
            self._shared[body] = name
            self._add(name, body)
        return self._shared[body]

    def _add(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._chars_left -= len(self._rules[-1]) + 1
        if self._chars_left < 0:
            raise InexpressibleError

    def value(self, nodes: list[Any], given: Constraints = ()) -> str | None:
        """The rule for a value that satisfies all of them, or None if one is `false`."""
        constraints = self.constraints(nodes, given)
        if constraints is None:
            return None
        if not any(map(has_structure, constraints)):
            return self._leaf(constraints)
        key = tuple(map(id, constraints))
        if key not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._unwritten.append((self._names[key], constraints))
        return self._names[key]

    def constraints(self, nodes: list[Any], given: Constraints) -> Constraints | None:
        """`given` and those of the nodes, or None if a node is `false`."""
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
            pending += reversed(typed(node.get("allOf", []), list))
            if "$ref" in node:
                pending.append(resolve(self._root, node["$ref"]))
        return tuple(found.values())

    def _split(self, node: Schema) -> list[Schema]:
        """A node's own constraints. They are kept, so that their ids can name them."""
        if id(node) not in self._split_nodes:
            self._nodes.append(node)
            unions = ["anyOf"]
            # Alternatives with a discriminator cannot overlap.
            if "discriminator" in node or not self._strict:
                unions.append("oneOf")
            left_out = {"$ref", "allOf", *unions, *_NO_CONSTRAINT}
            own = {key: value for key, value in node.items() if key not in left_out}
            parts = [own, *({"anyOf": node[key]} for key in unions if key in node)]
            self._split_nodes[id(node)] = [part for part in parts if part]
        return self._split_nodes[id(node)]

    def _body(self, name: str, constraints: Constraints) -> str:
        if union := next((each for each in constraints if "anyOf" in each), None):
            others = tuple(each for each in constraints if each is not union)
            return either([self.value([each], others) for each in typed(union["anyOf"], list)])
        if not all(map(is_expressed, constraints)):
            return self._leaf(constraints)
        stated = [set(types_of(each)) for each in constraints if "type" in each]
        if stated:
            kinds = set.intersection(*stated)
        else:
            is_object = any(OBJECT_KEYWORDS & each.keys() for each in constraints)
            kinds = {"object" if is_object else "array"}
        return either(
            [
                self._object(name, constraints) if "object" in kinds else None,
                self._array(constraints) if "array" in kinds else None,
                self._scalar(constraints) if stated else None,
            ]
        )

    def _scalar(self, constraints: Constraints) -> str | None:
        parts = []
        for each in constraints:
            parts.append({key: value for key, value in each.items() if key in _SCALAR_KEYWORDS})
            if "type" in each:
                parts[-1]["type"] = [t for t in types_of(each) if t not in ("object", "array")]
                if not parts[-1]["type"]:
                    return None
        return self._leaf(tuple(parts))

    def _leaf(self, constraints: Constraints) -> str:
        schema: Schema = {"allOf": list(constraints)} if constraints else {}
        references = [node["$ref"] for _, node in subschemas(schema) if "$ref" in node]
        if references:
            if not all(str(each).startswith(("#/$defs/", "#/definitions/")) for each in references):
                raise InexpressibleError
            schema |= {
                key: self._root[key] for key in ("$defs", "definitions") if key in self._root
            }
        return self.shared_rule(native_rule(schema, self._layout, self._strict))

    def _array(self, constraints: Constraints) -> str:
        space, comma = self._layout.space, self._layout.comma
        prefixes = [typed(each.get("prefixItems", []), list) for each in constraints]
        length = max(map(len, prefixes))

        def item_at(index: int) -> str | None:
            pairs = zip(prefixes, constraints, strict=True)
            return self.value(
                [p[index] if index < len(p) else c.get("items", True) for p, c in pairs]
            )

        least = max(count_of(each.get("minItems", 0)) for each in constraints)
        most = min((count_of(e["maxItems"]) for e in constraints if "maxItems" in e), default=None)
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
        return either([empty, inside and f'"[" {space} {inside} {space} "]"'])

    def _object(self, name: str, constraints: Constraints) -> str:
        listed = {key: None for e in constraints for key in typed(e.get("properties", {}), dict)}
        required = {
            typed(key, str): None
            for each in constraints
            for key in typed(each.get("required", []), list)
        }
        keys = listed | required
        if len(keys) > _WIDEST_OBJECT:
            return self._leaf(constraints)
        members = {key: self._member(key, _schemas_of(key, constraints)) for key in keys}
        must = [either([members[key]]) for key in keys if key in required]
        may = [member for key, member in members.items() if member and key not in required]
        # JSON Schema allows any other key by default, and a small model then invents keys for ever.
        others = [e["additionalProperties"] for e in constraints if "additionalProperties" in e]
        other = self._other_member(list(keys), others) if others or not listed else None

        space = self._layout.space
        opener, closer = self._layout.braces
        empty = None if must else f"{opener} {space} {closer}".strip() or '""'
        count = len(must) + len(may)
        has_fixed_order = not may and (self._layout.keeps_required_order or count < 2)
        if has_fixed_order or count > _TRACKED_PROPERTIES:
            inside = self._untracked(name, must, may, other)
        else:
            inside = self._tracked(name, must, may, other)
        return either([empty, inside and f"{opener} {space} {inside} {space} {closer}"])

    def _member(self, key: str, nodes: list[Any]) -> str | None:
        value = self.value(nodes)
        return value and f"{self._key(key)} {self._layout.colon} {value}"

    def _other_member(self, keys: list[str], nodes: list[Any]) -> str | None:
        value = self.value(nodes)
        return value and f"{self._other_key(keys)} {self._layout.colon} {value}"

    def _key(self, key: str) -> str:
        return json.dumps(json.dumps(key, ensure_ascii=False))

    def _other_key(self, keys: list[str]) -> str:
        if not keys:
            return self._leaf(({"type": "string"},))
        return self.terminal(f"KEY & ~({' | '.join(map(self._key, keys))})")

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


def has_structure(constraint: Schema) -> bool:
    keywords = constraint.keys()
    return "anyOf" in keywords or not keywords.isdisjoint(OBJECT_KEYWORDS | _ARRAY_KEYWORDS)


def is_expressed(constraint: Schema) -> bool:
    return _NOT_EXPRESSED.isdisjoint(constraint) and not isinstance(constraint.get("items"), list)


def types_of(constraint: Schema) -> list[str]:
    kinds = constraint["type"]
    return [typed(kind, str) for kind in (kinds if isinstance(kinds, list) else [kinds])]


def count_of(value: object) -> int:
    if type(value) is not int or value < 0:
        raise InexpressibleError
    return value


def typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InexpressibleError
    return value


def either(alternatives: list[str | None]) -> str:
    if not any(alternatives):
        raise InexpressibleError
    return " | ".join(filter(None, alternatives))


def _schemas_of(key: str, constraints: Constraints) -> list[Any]:
    return [
        each.get("properties", {}).get(key, each.get("additionalProperties", True))
        for each in constraints
    ]
