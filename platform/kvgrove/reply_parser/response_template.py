"""Turns a checkpoint's `response_template`, as transformers defines it, into formats.

Its regular expressions are taken where they are literal text, optional whitespace and named
groups. Such a field streams and has a grammar like any row of the table. Other fields are not read.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvgrove.reply_parser.formats import PLACEHOLDER, CallFormat, ReasoningFormat, words_of

_Json = dict[str, Any]
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PIECE = re.compile(
    r"\(\?P<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\\\]])*\]|[^\\\[()]|\([^()]*\))*\)"
    r"|(?P<space>(?:\\[sn]|\n)[*+?]|\\n)"
    r"|\\(?P<escaped>\W)"
    r"|(?P<plain>[^\\.^$*+?()\[|])"
    r"|.",
    re.DOTALL,
)


class DeclaredFormats(NamedTuple):
    calls: CallFormat | None = None
    reasoning: ReasoningFormat | None = None


def declared_formats(tokenizer_config: _Json) -> DeclaredFormats:
    """Each is None if the checkpoint does not declare it, or not in a form that can be read."""
    calls = reasoning = None
    match tokenizer_config:
        case {"response_template": {"fields": dict(fields)}}:
            unreadable = (AttributeError, LookupError, TypeError, ValueError)
            with suppress(*unreadable):
                calls = _call_format(fields["tool_calls"])
            with suppress(*unreadable):
                reasoning = _reasoning_format(fields)
    return DeclaredFormats(calls, reasoning)


def _reasoning_format(fields: _Json) -> ReasoningFormat:
    field: _Json = next((fields[name] for name in _REASONING_FIELDS if name in fields), {})
    tags = ReasoningFormat(_anchor(field, "open").strip(), _anchor(field, "close").strip())
    if not (tags.opener and tags.closer):
        raise ValueError("reasoning needs both markers")
    content = fields.get("content", {})
    if opener := _anchor(content, "open").strip():
        closers = tuple(filter(None, [_anchor(content, "close").strip()]))
        return replace(tags, answer_opener=opener, answer_closers=closers)
    return tags


def _call_format(field: _Json) -> CallFormat:
    opening = _anchor(field, "open").lstrip()
    opener = words_of(opening)[0] if "{name}" in opening else opening.rstrip()
    if not opener or PLACEHOLDER.search(opener):
        raise ValueError("a call must begin with a marker")
    rest = opening.removeprefix(opener)
    head = rest.lstrip()
    form = CallFormat(
        name="response_template",
        opener=opener,
        lead=rest.removesuffix(head),
        head=head,
        closer=_anchor(field, "close").rstrip(),
    )
    options = field.get("content_args", {})
    match field.get("content"), options.get("string_delims"), bool(head):
        case "json", None, False:
            return _object_format(form, field)
        case "json", None, True:
            return form
        case "json", [[str(quote), closing_quote]], True if quote == closing_quote:
            return replace(form, quote=quote)
        case "xml-inline", _, True if form.closer:
            parameter = _text_of(options["tag_pattern"]).lstrip()
            if re.fullmatch(r"[^{]+\{key\}[^{]+\{value\}\s*[^{\s][^{]*", parameter):
                return replace(form, arguments="tags", parameter=parameter)
        case "python-call-list", _, False:
            form = replace(form, head="{name}(", tail=")", parameter="{key}={value}")
            return replace(_as_array(form), arguments="python")
    raise ValueError("the content has no row")


def _object_format(form: CallFormat, field: _Json) -> CallFormat:
    """The transform says which members hold the name and the arguments."""
    transform = field.get("transform", {})
    function = transform.get("function", transform)
    keys = ["name", "arguments"]
    if isinstance(function, dict) and function:
        keys = [function[key].strip("{}").removeprefix("content.") for key in keys]
    name_key, arguments_key = map(json.dumps, keys)
    form = replace(form, head=f'{{{name_key}: "{{name}}", {arguments_key}: ', tail="}")
    return _as_array(form) if field.get("transform_each") else form


def _as_array(form: CallFormat) -> CallFormat:
    return replace(form, lead=form.lead + "[", separator=", ", closer="]" + form.closer)


def _anchor(field: _Json, side: str) -> str:
    """The text that opens or closes a field. Of several literals, the first."""
    literal = field.get(side)
    if literal is None:
        return _text_of(field.get(f"{side}_pattern", ""))
    return literal if isinstance(literal, str) else str(literal[0])


def _text_of(pattern: str) -> str:
    """Text that the pattern matches, with a placeholder for each named group."""
    pieces = []
    for found in _PIECE.finditer(pattern):
        if found["group"] in ("name", "id", "index", "key", "value"):
            pieces.append(f"{{{found['group']}}}")
        elif found["space"]:
            pieces.append("\n")
        elif character := found["escaped"] or found["plain"]:
            pieces.append(character)
        else:
            raise ValueError(f"{found[0]} is not literal")
    return "".join(pieces)
