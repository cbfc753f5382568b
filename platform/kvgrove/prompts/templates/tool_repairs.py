"""Other spellings of tool definitions, for a template that fails on valid ones.

Hermes 3's, for one, needs every tool to have a description and parameters, and recurses without
end on the type `null`.
"""

from collections.abc import Iterator
from typing import Any

from kvgrove.prompts import json_text

_Json = dict[str, Any]


def respellings(tools: list[_Json]) -> Iterator[list[_Json]]:
    """The same tools, each time further from the client's spelling and simpler to print."""
    complete = [_with_every_field(tool) for tool in tools]
    yield complete
    yield [_with(tool, parameters=_simplified(tool["function"]["parameters"])) for tool in complete]
    yield [_with_schema_as_text(tool) for tool in complete]


def _with(tool: _Json, **fields: object) -> _Json:
    return tool | {"function": tool["function"] | fields}


def _with_every_field(tool: _Json) -> _Json:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    parameters = function["parameters"] = dict(function.get("parameters", {}))
    parameters.setdefault("type", "object")
    parameters["properties"] = parameters.get("properties") or {}
    return {"type": "function", "function": function}


def _simplified(schema: object) -> _Json:
    """The schema as an object without the type `null`, whose properties all have descriptions."""
    if not isinstance(schema, dict):
        return {} if schema else {"not": {}}
    simple = {key: value for key, value in schema.items() if value is not None or key == "const"}
    types = simple.get("type", [])
    types = types if isinstance(types, list) else [types]
    if "null" in types:
        others = [each for each in types if each != "null"]
        if others:
            simple |= {"type": others if len(others) > 1 else others[0], "nullable": True}
        else:
            del simple["type"]
            simple["const"] = None
    for key in ("items", "additionalProperties"):
        if isinstance(simple.get(key), dict):
            simple[key] = _simplified(simple[key])
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(simple.get(key), list):
            simple[key] = [_simplified(each) for each in simple[key]]
    if isinstance(simple.get("properties"), dict):
        properties = {name: _simplified(each) for name, each in simple["properties"].items()}
        for each in properties.values():
            each.setdefault("description", "")
        simple["properties"] = properties
    return simple


def _with_schema_as_text(tool: _Json) -> _Json:
    function = tool["function"]
    schema = json_text.write(function["parameters"])
    description = f"{function['description']}\nJSON schema of the arguments: {schema}".lstrip()
    return _with(tool, description=description, parameters={"type": "object", "properties": {}})
