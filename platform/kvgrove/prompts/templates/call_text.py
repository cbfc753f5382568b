"""Writes tool calls as the text that a model would write for them."""

from collections.abc import Callable, Sequence
from typing import Any

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import ToolCall
from kvgrove.reply_parser.formats import CallFormat, filled

_Mark = Callable[[str], str]
_TYPE_NAMES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


def write_calls(form: CallFormat, calls: Sequence[ToolCall], mark: _Mark = str) -> str:
    """`mark` is applied to the format's own text, and never to a call's."""
    blocks = [[call] for call in calls] if form.separator is None or form.headers else [list(calls)]
    texts = []
    for block in blocks:
        header = filled(mark(form.headers[0]), name=block[0].name) if form.headers else ""
        opener = "" if form.is_bare or form.has_name_in_header else form.opener
        bodies = (_call(form, call, index, mark) for index, call in enumerate(block))
        body = mark(form.separator or "").join(bodies)
        texts.append(header + mark(opener + form.lead) + body + mark(form.closer))
    return mark(form.gap or "").join(texts)


def _call(form: CallFormat, call: ToolCall, index: int, mark: _Mark) -> str:
    name = json_text.write(call.name)[1:-1]
    head = filled(mark(form.head), name=name, id=call.id, index=str(index))
    parsed = json_text.read_object(call.arguments)
    arguments = call.arguments if parsed is None else _arguments(form, parsed, mark)
    return head + arguments + mark(form.tail)


def _arguments(form: CallFormat, arguments: dict[str, Any], mark: _Mark) -> str:
    if form.arguments == "json":
        return (
            _raw_quoted(arguments, mark(form.quote)) if form.quote else json_text.write(arguments)
        )
    parameters = []
    for key, value in arguments.items():
        is_string = isinstance(value, str)
        text = filled(
            mark(form.parameter),
            key=key,
            value=value if is_string and form.arguments == "tags" else json_text.write(value),
            type=_TYPE_NAMES.get(type(value), "number"),
            is_string=json_text.write(is_string),
        )
        parameters.append(text)
    return (", " if form.arguments == "python" else "").join(parameters)


def _raw_quoted(value: object, quote: str) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_raw_quoted(each, quote)}" for key, each in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_raw_quoted(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else json_text.write(value)
