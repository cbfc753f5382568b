"""Writes a tool's schema as Lark rules in the notation of a call format.

The rules for objects, arrays and unions are those of JSON. What differs is how a member of the
arguments, or a string, is written.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvgrove.prompts.replies.json_rules import (
    OBJECT_KEYWORDS,
    Constraints,
    InexpressibleError,
    Layout,
    RuleWriter,
    either,
    has_structure,
    is_expressed,
    typed,
    types_of,
)
from kvgrove.prompts.replies.parameter_types import type_of
from kvgrove.prompts.replies.raw_strings import literal, raw_string
from kvgrove.prompts.replies.schemas import Schema
from kvgrove.reply_parser.formats import CallFormat, filled

# Arguments are spaced as templates print them, so that a call is found cached in the next turn.
JSON_ARGUMENTS = Layout(
    {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    space="",
    comma='", "',
    colon='": "',
    keeps_required_order=False,
)
_RAW_QUOTED = JSON_ARGUMENTS._replace(comma='","', colon='":"')
_TAGS = JSON_ARGUMENTS._replace(comma='""', braces=("", ""))
_KEYWORDS = JSON_ARGUMENTS._replace(braces=("", ""))

_ALL_TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
_PYTHON_LITERALS = {"boolean": '"True" | "False"', "null": '"None"'}
_BRACKETS = {"object": "{", "array": "["}
_ANY_KEY = r"""/[^\s:,{}\[\]<>"'\/()=\x00-\x1F]+/"""
_BARE_KEY = re.compile(r"[\w$-]+( [\w$.-]+|[.][\w$-]+)*")
_TAG_KEY = re.compile(r"""[^"'<>\s]([^"<>\n]*[^"'<>\s])?""")
_PYTHON_KEY = re.compile(r"[^\s=,()\[\]{]+")
_MOST_ALTERNATIVES = 256


def argument_rules(
    name: str, schema: Schema, form: CallFormat, strict: bool, most_chars: int
) -> list[str]:
    """The rule `name`, and those that it needs. Raises InexpressibleError."""
    if form.arguments != "json":
        return _ParameterWriter(name, schema, form, strict, most_chars).write()
    if form.quote:
        return _RawQuoteWriter(name, schema, form.quote, strict, most_chars).write()
    return RuleWriter(name, schema, JSON_ARGUMENTS, strict, most_chars).write()


class _RawQuoteWriter(RuleWriter):
    """JSON with bare keys, and with strings that stand unescaped between two marks."""

    def __init__(self, name: str, root: Schema, quote: str, strict: bool, most_chars: int) -> None:
        super().__init__(name, root, _RAW_QUOTED, strict, most_chars)
        self._quote = quote
        self._open_containers = {
            kind: {"type": kind, keyword: True}
            for kind, keyword in (("object", "additionalProperties"), ("array", "items"))
        }

    def _key(self, key: str) -> str:
        return literal(key if _BARE_KEY.fullmatch(key) else self._quote + key + self._quote)

    def _other_key(self, keys: list[str]) -> str:
        return self.terminal(_key_other_than(keys))

    def _leaf(self, constraints: Constraints) -> str:
        """What these rules cannot express is written as JSON, which the parser takes too."""
        values = _listed_values(constraints)
        kinds = _kinds(constraints, values)
        has_containers = not kinds.isdisjoint(self._open_containers)
        if any(map(has_structure, constraints)) or not _is_plain(constraints, has_containers):
            return super()._leaf(constraints)
        choices: list[str | None] = []
        if "string" in kinds:
            text = raw_string(constraints, _strings(values), self._quote, self._strict)
            choices.append(self.terminal(f"{literal(self._quote)} ({text}) {literal(self._quote)}"))
        if scalars := sorted(kinds - {"string", *self._open_containers}):
            choices.append(super()._leaf((*constraints, {"type": scalars})))
        for kind, container in self._open_containers.items():
            if kind in kinds:
                choices.append(self.value([container]))
        return self.shared_rule(either(choices))


class _ParameterWriter(RuleWriter):
    """Arguments as a run of parameters. Values that are not raw text are JSON."""

    def __init__(
        self, name: str, root: Schema, form: CallFormat, strict: bool, most_chars: int
    ) -> None:
        layout = _TAGS if form.arguments == "tags" else _KEYWORDS
        super().__init__(name, root, layout, strict, most_chars // 2)
        self._form = form
        self._json = RuleWriter(f"{name}_json", root, JSON_ARGUMENTS, strict, most_chars // 2)
        self._opening, _, self._closing = form.parameter.partition("{value}")

    def write(self) -> list[str]:
        return super().write() + self._json.finish()

    def _leaf(self, constraints: Constraints) -> str:
        """The arguments' own schema, if it lists no properties or has a keyword without rules."""
        if all(map(is_expressed, constraints)):
            if any(map(has_structure, constraints)):  # it has too many properties
                raise InexpressibleError
        elif self._strict:
            raise InexpressibleError
        nodes = [{key: each[key] for key in OBJECT_KEYWORDS & each.keys()} for each in constraints]
        return either([self.value([{"properties": {}}, *nodes])])

    def _member(self, key: str, nodes: list[Any]) -> str | None:
        if not (_TAG_KEY if self._form.arguments == "tags" else _PYTHON_KEY).fullmatch(key):
            raise InexpressibleError
        return self._parameter(literal(key), nodes)

    def _other_member(self, keys: list[str], nodes: list[Any]) -> str | None:
        return self._parameter(f"({_key_other_than(keys)})", nodes)

    def _parameter(self, key: str, nodes: list[Any]) -> str | None:
        if self._form.arguments == "python":
            value = self._json.value(nodes)
            return value and f"{self._opened(key, '')} {value}"
        alternatives = list(self._alternatives(nodes))
        # The parser reads text that begins as one of these does as JSON, so no string may.
        containers = {
            kind
            for each in alternatives
            if any(map(has_structure, each))
            for kind in _kinds(each, _listed_values(each)) & _BRACKETS.keys()
        }
        choices = [
            f"{self._opened(key, kind)} {value}"
            for constraints in alternatives
            for kind, value in self._closed_values(constraints, containers)
        ]
        return self.shared_rule(" | ".join(choices)) if choices else None

    def _opened(self, key: str, kind: str) -> str:
        """All that precedes a value is one lexeme, since the lexer never goes back."""
        opening = filled(
            self._opening,
            type="number" if kind == "integer" else kind,
            is_string=json.dumps(kind == "string"),
        )
        before, _, after = opening.partition("{key}")
        return self.terminal(
            " ".join(filter(None, [before and literal(before), key, literal(after)]))
        )

    def _alternatives(self, nodes: list[Any]) -> Iterator[Constraints]:
        """The constraints of each alternative of the value, with its unions taken apart."""
        pending = [self._json.constraints(nodes, ())]
        for _ in range(_MOST_ALTERNATIVES):
            if not pending:
                return
            if (constraints := pending.pop()) is None:
                continue
            union = next((each for each in constraints if "anyOf" in each), None)
            if union is None:
                yield constraints
                continue
            others = tuple(each for each in constraints if each is not union)
            pending += [
                self._json.constraints([each], others) for each in typed(union["anyOf"], list)
            ]
        raise InexpressibleError

    def _closed_values(
        self, constraints: Constraints, containers: set[str]
    ) -> Iterator[tuple[str, str]]:
        """For each type that the value may have, its rule up to the end of the closing tag."""
        values = _listed_values(constraints)
        kinds = _kinds(constraints, values)
        closing = literal(self._closing)
        if "string" in kinds:
            if self._strict and not _is_plain(constraints, has_containers=False):
                raise InexpressibleError
            text = raw_string(constraints, _strings(values), self._closing.strip(), self._strict)
            for kind in sorted(containers):
                text += f" & ~(/\\s*/ {literal(_BRACKETS[kind])} ANY)"
            yield "string", self.terminal(f"({text}) {closing}")
        if "number" in kinds:
            kinds.discard("integer")
        for kind in sorted(kinds - {"string"}):
            if value := self._json.value([{"type": kind}], constraints):
                if kind in _PYTHON_LITERALS and values is None:
                    value = f"({value} | {_PYTHON_LITERALS[kind]})"
                yield kind, f"{value} {closing}"


def _key_other_than(keys: list[str]) -> str:
    return f"{_ANY_KEY} & ~({' | '.join(map(literal, keys))})" if keys else _ANY_KEY


def _listed_values(constraints: Constraints) -> list[Any] | None:
    """The values that every `enum` and `const` allows. None if there is neither."""
    lists = [typed(each["enum"], list) for each in constraints if "enum" in each]
    lists += [[each["const"]] for each in constraints if "const" in each]
    if not lists:
        return None
    return [value for value in lists[0] if all(value in others for others in lists[1:])]


def _strings(values: list[Any] | None) -> list[str] | None:
    return None if values is None else [value for value in values if isinstance(value, str)]


def _kinds(constraints: Constraints, values: list[Any] | None) -> set[str]:
    """The types that a value may have. Every integer is a number too."""
    kinds = set(_ALL_TYPES if values is None else map(type_of, values))
    stated = [set(types_of(each)) for each in constraints if "type" in each]
    for types in stated:
        if not types.issubset(_ALL_TYPES):
            raise InexpressibleError
        kinds &= types | ({"integer"} if "number" in types else set())
    if not stated and any(map(has_structure, constraints)):
        is_object = any(OBJECT_KEYWORDS & each.keys() for each in constraints)
        kinds &= {"object" if is_object else "array"}
    return kinds


def _is_plain(constraints: Constraints, has_containers: bool) -> bool:
    """Whether the rules express every keyword. They express listed values that are scalars."""
    unlisted = (
        {
            key: value
            for key, value in each.items()
            if has_containers or key not in ("enum", "const")
        }
        for each in constraints
    )
    return all(map(is_expressed, unlisted))
