"""Writes what a reply may be as a grammar, in llguidance's Lark dialect. Markers are plain text."""

import json
from collections.abc import Callable
from typing import NamedTuple

from kvgrove.prompts.conversation import Conversation, Tool
from kvgrove.prompts.replies import schemas
from kvgrove.prompts.replies.json_rules import (
    KEY_TERMINAL,
    InexpressibleError,
    Layout,
    json_rules,
    native_rule,
)
from kvgrove.prompts.replies.schema_problems import CompileError, explained, plain_problem
from kvgrove.prompts.replies.schemas import Schema, SchemaError
from kvgrove.reply_parser.shape import CallFormat, ReplyShape

# Arguments are spaced as templates print them, so that a call is found cached in the next turn.
_ARGUMENTS = Layout(
    {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    space="",
    comma='", "',
    colon='": "',
    keeps_required_order=False,
)
# The model is not shown this schema, and clients order it so that the model reasons first.
_ANSWER = Layout(
    {"whitespace_pattern": r" |\n[ \t]{0,32}"},
    space="SPACE?",
    comma="comma",
    colon="colon",
    keeps_required_order=True,
)
_LOOKAHEAD_CHARS = 8192
_MULTIPLYING = ('"pattern', '"minItems"', '"minProperties"', '"$ref"')
_SHARED_RULES = rf"""
comma: SPACE? "," SPACE?
colon: SPACE? ":" SPACE?
SPACE: / |\n[ \t]{{0,32}}/
{KEY_TERMINAL}
ANY: /(?s:.*)/
GAP: /\n{{1,2}}/
NEXT_CALL: /\n{{0,2}}<tool_call>\n/
STRAY: /(?s:.{{1,24}})/ & ~(ANY "<tool_call>" ANY)
BARE_CALL: /\s*\{{\s*"(name|function|tool|type|id|arguments|parameters|args|input)"/ ANY
"""
# For each format, what begins a call inside reasoning, where the opener alone may be a mention.
_AFTER_OPENER = {CallFormat.HERMES: "\n", CallFormat.MISTRAL_ARRAY: "["}

Check = Callable[[str], None]


class _Part(NamedTuple):
    """One schema of the grammar."""

    rule: str
    schema: Schema
    layout: Layout
    strict: bool
    tool_index: int | None = None

    @property
    def native_rules(self) -> list[str]:
        return [f"{self.rule}: {native_rule(self.schema, self.layout, self.strict)}"]


_CheckPart = Callable[[_Part, list[str]], None]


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
    conversation: Conversation, shape: ReplyShape, reasons: bool, check: Check, most_chars: int
) -> str:
    """Raises SchemaError. `check` raises CompileError for a grammar that does not compile."""
    parts = _parts(conversation, shape)
    native_rules = [part.native_rules for part in parts]
    schemas_text = "".join(rules[0] for rules in native_rules)
    # llguidance looks ahead through text that is forced, to spell it as the tokenizer would. That
    # is turned off where a schema could force so much that looking would hold up a step.
    is_long = len(schemas_text) > _LOOKAHEAD_CHARS or any(w in schemas_text for w in _MULTIPLYING)
    options = '%llguidance {"no_forcing": true}\n' if is_long else ""
    frame = _frame_rules(conversation, shape, reasons)

    def source_of(*rule_lists: list[str]) -> str:
        return options + "\n".join(rule for rules in rule_lists for rule in rules) + _SHARED_RULES

    def check_part(part: _Part, rules: list[str]) -> None:
        check(source_of([f"start: {part.rule}"], rules))

    if (chars := len(source_of(frame, *native_rules))) > most_chars:
        raise SchemaError(
            f"the request's schemas have {chars} characters; the limit is {most_chars}"
        )

    def compiles(*rule_lists: list[str]) -> bool:
        try:
            check(source_of(*rule_lists))
        except CompileError:
            return False
        return True

    part_rules = _rules_in_any_order(parts, most_chars - chars, check_part)
    if compiles(frame, *part_rules):
        return source_of(frame, *part_rules)
    # llguidance's own compiler passes over a part that no value satisfies, or says what is wrong.
    for index, part in enumerate(parts):
        if not compiles([f"start: {part.rule}"], part_rules[index]):
            _check_native(part, check_part)
            part_rules[index] = part.native_rules
    if compiles(frame, *part_rules):
        return source_of(frame, *part_rules)
    try:  # its rules are smaller, and may still fit its limits
        check(source := source_of(frame, *native_rules))
    except CompileError as error:
        raise SchemaError(plain_problem(error)) from None
    return source


def _rules_in_any_order(
    parts: list[_Part], spare_chars: int, check_part: _CheckPart
) -> list[list[str]]:
    """Each part's rules. Together they are at most `spare_chars` longer than the native ones."""
    part_rules = []
    for part in parts:
        rules = part.native_rules
        spare_chars += len(rules[0])
        try:
            rules = json_rules(part.rule, part.schema, part.layout, part.strict, spare_chars)
        except InexpressibleError:
            _check_native(part, check_part)
        spare_chars -= len("\n".join(rules))
        part_rules.append(rules)
    return part_rules


def _check_native(part: _Part, check_part: _CheckPart) -> None:
    def check_schema(schema: Schema) -> None:
        check_part(part, part._replace(schema=schema).native_rules)

    try:
        check_schema(part.schema)
    except CompileError as error:
        refusal = explained(error, part.schema, check_schema)
        refusal.tool_index = part.tool_index
        raise refusal from None


def _parts(conversation: Conversation, shape: ReplyShape) -> list[_Part]:
    is_required = conversation.tool_choice.mode == "required"
    parts = []
    for index, tool in enumerate(conversation.tools):
        if tool.name in shape.names:
            try:
                schema = _arguments_schema(tool, is_required)
            except SchemaError as error:
                error.tool_index = index
                raise
            parts.append(_Part(f"arguments{index}", schema, _ARGUMENTS, bool(tool.strict), index))
    if (given := conversation.json_format) is not None:
        schema = schemas.answer_schema(given.schema, given.strict)
        schemas.check_bounds(schema)
        parts.append(_Part("json_answer", schema, _ANSWER, given.strict))
    return parts


def _arguments_schema(tool: Tool, is_required: bool) -> Schema:
    """A tool that is not strict is held to its schema only in a forced call."""
    if not (tool.strict or is_required):
        return {"type": "object"}
    schema = schemas.arguments_schema(tool.parameters, bool(tool.strict))
    schemas.check_bounds(schema)
    return schema


def _frame_rules(conversation: Conversation, shape: ReplyShape, reasons: bool) -> list[str]:
    """All that is around the schemas."""
    is_required = conversation.tool_choice.mode == "required"
    tools = {
        tool.name: f"arguments{index}"
        for index, tool in enumerate(conversation.tools)
        if tool.name in shape.names
    }
    rules = []
    answers = ["json_answer"] if conversation.json_format is not None and not is_required else []
    if tools:
        rules += _call_rules(shape, tools, beside_text=not is_required and not answers)
        if is_required or answers:
            is_bare = shape.calls is CallFormat.LLAMA
            answers.append("calls" if is_bare else f"{_text(shape.calls.opener)} calls")
    if answers:
        rules.append(f"answer: {' | '.join(answers)}")
        rules.append("after_thought: GAP? answer")
    else:
        rules += _free_rules(shape, bool(tools))
        rules.append("after_thought: answer")
    if shape.reasoning == "open":
        return [*rules, "start: reasoning", *_reasoning_rules(shape, "")]
    if shape.reasoning == "possible" and (reasons or not answers):
        opener = _text(shape.tags.opener)
        return [*rules, "start: reasoning | answer", *_reasoning_rules(shape, opener)]
    return [*rules, "start: answer"]


def _reasoning_rules(shape: ReplyShape, opener: str) -> list[str]:
    """A call inside reasoning is valid too, and the reply may end after it without the closer."""
    closer = _text(shape.tags.closer)
    if not shape.may_call_in_reasoning:
        return ["reasoning: thought after_thought", f"thought[lazy]: {opener} ANY {closer}"]
    call_opener = shape.calls.opener
    trigger = _text(call_opener + _AFTER_OPENER.get(shape.calls, ""))
    rules = [rf"THOUGHT: ANY & ~(ANY {_text(call_opener)} /\s*[{{\[`]/ ANY)"]
    for name, start in (("reasoning", opener), ("more_reasoning", "")):
        rules += [
            f"{name}: {name}_closed after_thought | {name}_drafted first_call more_reasoning?",
            f"{name}_closed[lazy]: {start} THOUGHT {closer}",
            f"{name}_drafted[lazy]: {start} THOUGHT {trigger}",
        ]
    ending = {CallFormat.HERMES: r'"}\n</tool_call>"', CallFormat.MISTRAL_ARRAY: '"}]"'}
    return [*rules, f"first_call: call {ending.get(shape.calls, '')}"]


def _call_rules(shape: ReplyShape, tools: dict[str, str], beside_text: bool) -> list[str]:
    """`calls` is all that follows the first opener. `tools` gives the rule for each's arguments."""
    form, opener = shape.calls, _text(shape.calls.opener)
    if form is CallFormat.MISTRAL_ARGS:
        # A name's literal ends with the bracket, so that no name is the start of another.
        heads = [f'{_text(name + "[")} call_id? "ARGS]"' for name in tools]
    elif form is CallFormat.LLAMA and not shape.calls_follow_text:
        # The lexer never goes back, so a call begins with the same lexemes as a JSON answer.
        name_key, parameters_key = _text('"name"'), _text('"parameters"')
        heads = [
            f'"{{" SPACE? {name_key} colon {_text(_text(name))} comma {parameters_key} colon'
            for name in tools
        ]
    else:
        key = "parameters" if form is CallFormat.LLAMA else "arguments"
        heads = [_text(f'{{"name": "{name}", "{key}": ') for name in tools]
    terminals = []
    if form is CallFormat.LLAMA and beside_text:
        # Likewise, on their own these newlines would commit it to text.
        terminals = [f"HEAD_{index}: GAP? {head}" for index, head in enumerate(heads)]
        heads = [f"HEAD_{index}" for index in range(len(heads))]
    each = " | ".join(f"{head} {rule}" for head, rule in zip(heads, tools.values(), strict=True))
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


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)
