"""The many places where clients put a reply's JSON schema, read as one `JsonFormat`."""

from typing import Any

import msgspec
from msgspec import Struct

from kvgrove.api.http.body import not_supported
from kvgrove.api.http.json_size import check_json_size
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Refusal, invalid, shown
from kvgrove.prompts.conversation import JsonFormat

Schema = dict[str, Any] | str  # vLLM and SGLang also take one as JSON text

# The keys of OpenAI's `json_schema` object, other than the schema that it wraps.
_WRAPPER_KEYS = frozenset({"name", "description", "strict"})
# An object with one of these is a schema itself.
_SCHEMA_KEYWORDS = frozenset(
    {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "required"}
)


class ResponseFormat(Struct, frozen=True, omit_defaults=True):
    """A chat completion's `response_format`, or a response's `text.format`."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = None


class StructuredOutputs(Struct):
    """vLLM's object. Only JSON can be enforced."""

    json: Schema | None = None
    json_object: bool | None = None
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = None
    disable_additional_properties: Any = None

    def json_format(self) -> JsonFormat | None:
        for name in self.__struct_fields__:
            if name not in ("json", "json_object") and getattr(self, name):
                raise not_supported(f"structured_outputs.{name}")
        if self.json is not None:
            return schema_format(self.json, "structured_outputs.json")
        return JsonFormat() if self.json_object else None


def read_format(given: ResponseFormat | None, path: str, schema_field: str) -> JsonFormat | None:
    """The format that is asked for. The dialect documents its schema in `schema_field`."""
    if given is None:
        return None
    if given.type not in (None, "text", "json_object", "json_schema"):
        raise not_supported(f"{path}.type", f"A format of the type {shown(given.type)}")
    schema = _unwrapped(given.json_schema or {}, f"{path}.json_schema")
    if schema is None:
        schema = given.schema
    elif given.schema not in (None, schema):
        raise invalid(f"{path}.schema", f"differs from `{path}.json_schema`. Give one of them")
    if schema is not None:
        if given.type == "text":
            raise invalid(f"{path}.type", "must be `json_schema` beside a schema")
        return JsonFormat(schema, bool(given.strict) or _is_strict(given.json_schema or {}))
    if given.type == "json_schema" and getattr(given, schema_field) is None:
        raise invalid(f"{path}.{schema_field}", "is required")
    return None if given.type in (None, "text") else JsonFormat()


def schema_format(given: Schema, path: str) -> JsonFormat:
    schema = _parsed(given, path) if isinstance(given, str) else given
    return JsonFormat(_unwrapped(schema, path), _is_strict(schema))


def only_format(formats: dict[str, JsonFormat | None]) -> tuple[str, JsonFormat | None]:
    """The field whose format holds, and that format. A schema narrows a request for any object."""
    chosen_field, chosen = next(iter(formats.items()))
    for field, each in formats.items():
        if each is None:
            continue
        if chosen is None or chosen.schema is None:
            chosen_field, chosen = field, each
        elif each.schema not in (None, chosen.schema):
            raise invalid(field, f"has another schema than `{chosen_field}`. Give one of them")
    return chosen_field, chosen


def _is_strict(given: dict[str, Any]) -> bool:
    return given.get("strict") is True


def _unwrapped(given: dict[str, Any], path: str) -> dict[str, Any] | None:
    """The schema that `given` wraps, or that it is. None if it only has a name."""
    if (schema := given.get("schema")) is not None:
        if not isinstance(schema, dict):
            raise invalid(f"{path}.schema", "must be an object")
        return schema
    if not _SCHEMA_KEYWORDS.isdisjoint(given):
        return {key: value for key, value in given.items() if key not in ("name", "strict")}
    if others := sorted(given.keys() - _WRAPPER_KEYS - {"schema"}):
        problem = f"has the key {shown(others[0])}, and neither a `schema` nor a `type`"
        raise invalid(path, problem)
    return None


def _parsed(text: str, path: str) -> dict[str, Any]:
    try:
        check_json_size(text.encode(), Limits())
        return msgspec.json.decode(text, type=dict[str, Any])
    except Refusal as refusal:
        raise invalid(path, "is JSON text that is too large or nested too deeply") from refusal
    except msgspec.DecodeError as error:
        raise invalid(path, f"must be a JSON object, or the text of one: {error}") from error
