"""Writes what a reply may be as a grammar, in llguidance's Lark dialect. Markers are plain text."""

from collections.abc import Callable
from typing import NamedTuple

from kvgrove.prompts.conversation import Conversation, Tool
from kvgrove.prompts.replies import schemas
from kvgrove.prompts.replies.argument_rules import JSON_ARGUMENTS, argument_rules
from kvgrove.prompts.replies.frame_rules import SHARED_RULES, frame_rules
from kvgrove.prompts.replies.json_rules import InexpressibleError, Layout, RuleWriter, native_rule
from kvgrove.prompts.replies.schema_problems import CompileError, explained, plain_problem
from kvgrove.prompts.replies.schemas import Schema, SchemaError
from kvgrove.reply_parser.formats import CallFormat
from kvgrove.reply_parser.shape import ReplyShape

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

Check = Callable[[str], None]


class _Part(NamedTuple):
    """One schema of the grammar."""

    rule: str
    schema: Schema
    layout: Layout
    strict: bool
    tool_index: int | None = None
    form: CallFormat | None = None  # of a tool's arguments

    def own_rules(self, most_chars: int) -> list[str]:
        """The rules that take properties in any order. Raises InexpressibleError."""
        if self.form is None:
            return RuleWriter(self.rule, self.schema, self.layout, self.strict, most_chars).write()
        return argument_rules(self.rule, self.schema, self.form, self.strict, most_chars)

    def fallback_rules(self) -> list[str]:
        """llguidance's own rules. They write JSON, so they cannot serve every call format."""
        if self.form is not None and self.form.arguments != "json":
            error = SchemaError(
                f"it cannot be written in this model's format for calls ({self.form.name}). "
                "Simplify it, or its parameters' names"
            )
            error.tool_index = self.tool_index
            raise error
        return self.native_rules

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
        return options + "\n".join(rule for rules in rule_lists for rule in rules) + SHARED_RULES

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
            part_rules[index] = part.fallback_rules()
    if compiles(frame, *part_rules):
        return source_of(frame, *part_rules)
    try:  # its rules are smaller, and may still fit its limits
        check(source := source_of(frame, *(part.fallback_rules() for part in parts)))
    except CompileError as error:
        raise SchemaError(plain_problem(error)) from None
    return source


def _rules_in_any_order(
    parts: list[_Part], spare_chars: int, check_part: _CheckPart
) -> list[list[str]]:
    """Each part's rules. Together they are at most `spare_chars` longer than the native ones."""
    part_rules = []
    for part in parts:
        spare_chars += len(part.native_rules[0])
        try:
            rules = part.own_rules(spare_chars)
        except InexpressibleError:
            _check_native(part, check_part)
            rules = part.fallback_rules()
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
            rule, strict = f"arguments{index}", bool(tool.strict)
            parts.append(_Part(rule, schema, JSON_ARGUMENTS, strict, index, shape.calls))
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
    tools = {
        tool.name: f"arguments{index}"
        for index, tool in enumerate(conversation.tools)
        if tool.name in shape.names
    }
    is_required = conversation.tool_choice.mode == "required"
    return frame_rules(shape, tools, is_required, conversation.json_format is not None, reasons)
