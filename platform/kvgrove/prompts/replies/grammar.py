"""Writes what a reply may be as a grammar, in llguidance's Lark dialect. Markers are plain text."""

import json
from collections.abc import Callable

from kvgrove.prompts.conversation import Conversation, Tool
from kvgrove.prompts.replies import schemas
from kvgrove.prompts.replies.formats import CallFormat, ReplyShape
from kvgrove.prompts.replies.schemas import Schema, SchemaError

# Arguments are spaced as templates print them, so that a call is found cached in the next turn.
_AS_TEMPLATES_PRINT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_LOOKAHEAD_CHARS = 8192
_MULTIPLYING = ('"pattern', '"minItems"', '"minProperties"', '"$ref"')
_TERMINALS = r"""
ANY: /(?s:.*)/
GAP: /\n{1,2}/
NEXT_CALL: /\n{0,2}<tool_call>\n/
STRAY: /(?s:.{1,24})/ & ~(ANY "<tool_call>" ANY)
BARE_CALL: /\s*\{\s*"(name|type|id|arguments|parameters)"/ ANY
"""


def needs_grammar(conversation: Conversation, shape: ReplyShape) -> bool:
    """Otherwise the model writes freely, and the parser takes what is a call."""
    choice = conversation.tool_choice
    if conversation.json_format is not None:
        return True
    return bool(conversation.tools) and (
        choice.mode != "auto"
        or len(shape.names) < len(conversation.tools)
        or not choice.parallel
        or any(tool.strict for tool in conversation.tools)
    )


def write_grammar(
    conversation: Conversation, shape: ReplyShape, reasons: bool, check: Callable[[str], None]
) -> str:
    """`check` raises SchemaError for a grammar that does not compile."""
    required = conversation.tool_choice.mode == "required"
    rules, answers = [], []
    tools: dict[str, Schema] = {}
    for index, tool in enumerate(conversation.tools):
        if tool.name in shape.names:
            try:
                tools[tool.name] = _arguments(tool, required, check)
            except SchemaError as error:
                raise SchemaError(str(error), index) from None
    if conversation.json_format is not None:
        answer = _checked(schemas.answer_schema(conversation.json_format.schema), _INDENTED, check)
        if tools and not required and shape.calls is CallFormat.LLAMA:
            answer, tools = _answer_or_bare_call(answer, tools), {}
        if not required:
            answers.append(_json(answer))
    if tools:
        rules += _call_rules(shape, tools, beside_text=not (required or answers))
        if required or answers:
            is_bare = shape.calls is CallFormat.LLAMA
            answers.append("calls" if is_bare else f"{_text(shape.calls.opener)} calls")
    if answers:
        rules.append(f"answer: {' | '.join(answers)}")
        after_thought = "GAP? answer"
    else:
        rules += _free_rules(shape, bool(tools))
        after_thought = "answer"
    opener, closer = map(_text, shape.tags)
    if shape.reasoning == "open":
        rules += [f"start: thought {after_thought}", f"thought[lazy]: ANY {closer}"]
    elif shape.reasoning == "possible" and (reasons or not answers):
        rules += [
            f"start: thought {after_thought} | answer",
            f"thought[lazy]: {opener} ANY {closer}",
        ]
    else:
        rules.append("start: answer")
    return _with_options("\n".join(rules) + _TERMINALS)


def _with_options(source: str) -> str:
    """llguidance looks ahead through text that is forced, to spell it as the tokenizer would.

    That is turned off where a schema could force so much that looking would hold up a step.
    """
    if len(source) > _LOOKAHEAD_CHARS or any(word in source for word in _MULTIPLYING):
        return f'%llguidance {{"no_forcing": true}}\n{source}'
    return source


def _arguments(tool: Tool, required: bool, check: Callable[[str], None]) -> Schema:
    """A tool that is not strict is held to as much of its schema as can be enforced."""
    if not (tool.strict or required):
        return {"type": "object", "x-guidance": _AS_TEMPLATES_PRINT}
    options = _AS_TEMPLATES_PRINT | {"lenient": not tool.strict}
    return _checked(schemas.arguments_schema(tool.parameters, bool(tool.strict)), options, check)


def _checked(schema: Schema, options: object, check: Callable[[str], None]) -> Schema:
    schemas.check_bounds(schema)
    schema = schema | {"x-guidance": options}
    check(_with_options(f"start: {_json(schema)}"))
    return schema


def _call_rules(shape: ReplyShape, tools: dict[str, Schema], beside_text: bool) -> list[str]:
    """`calls` is all that follows the first opener."""
    form, opener = shape.calls, _text(shape.calls.opener)
    if form is CallFormat.MISTRAL_ARGS:
        # A name's literal ends with the bracket, so that no name is the start of another.
        heads = [f'{_text(name + "[")} call_id? "ARGS]"' for name in tools]
    else:
        key = "parameters" if form is CallFormat.LLAMA else "arguments"
        heads = [_text(f'{{"name": "{name}", "{key}": ') for name in tools]
    terminals = []
    if form is CallFormat.LLAMA and beside_text:
        # The lexer never goes back, so on their own these newlines would commit it to text.
        terminals = [f"HEAD_{index}: GAP? {head}" for index, head in enumerate(heads)]
        heads = [f"HEAD_{index}" for index in range(len(heads))]
    each = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
    first, later, end = {
        CallFormat.HERMES: (
            r'"\n" call "}\n</tool_call>"',
            r'NEXT_CALL call "}\n</tool_call>"',
            # A model that begins a new line of text would otherwise be forced into one more call,
            # again and again. It may write a few tokens, which end the reply and are dropped.
            "STRAY?" if shape.parallel else "",
        ),
        CallFormat.LLAMA: ('call "}"', "", ""),  # its templates take one call a turn
        CallFormat.MISTRAL_ARRAY: ('" "? "[" call "}"', '", " call "}"', '"]"'),
        CallFormat.MISTRAL_ARGS: ("call", f"{opener} call", ""),
    }[form]
    return [
        f"calls: {first} {f'({later})*' if later and shape.parallel else ''} {end}",
        f"call: {each}",
        *terminals,
        r"call_id: /CALL_ID\][0-9A-Za-z]{9}\[/",
        *(f"arguments_{index}: {_json(schema)}" for index, schema in enumerate(tools.values())),
    ]


def _free_rules(shape: ReplyShape, may_call: bool) -> list[str]:
    """Any text, in which a call's opener is followed by a valid call or cannot be written."""
    opener = _text(shape.calls.opener)
    prose = f"ANY & ~({_text(shape.tags.opener)} ANY)"
    is_bare = shape.calls is CallFormat.LLAMA and not shape.continues
    if is_bare:
        prose += " & ~BARE_CALL"
    if not may_call:
        return ["answer: PROSE?", f"PROSE: {prose} & ~(ANY {opener} ANY)"]
    return [
        f"answer: PROSE? | opened calls{' | calls' if is_bare else ''}",
        f"opened[lazy]: PROSE {opener}",
        f"PROSE: {prose}",
    ]


def _answer_or_bare_call(answer: Schema, tools: dict[str, Schema]) -> Schema:
    """Both begin with a brace, and llguidance cannot follow two schemas at once."""

    def embedded(schema: Schema, number: int) -> Schema:
        # With an id of its own, its references still start from its own root.
        return {"$id": f"json-schema:///{number}"} | schema

    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "parameters": embedded(schema, number)},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for number, (name, schema) in enumerate(tools.items(), 1)
    ]
    return {"anyOf": [embedded(answer, 0), *calls], "x-guidance": _INDENTED}


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema)}"


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)
