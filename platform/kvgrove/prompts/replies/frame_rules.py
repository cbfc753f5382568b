"""Writes the Lark rules of all that is around a reply's schemas: reasoning, text and call syntax.

llguidance's lexer takes the longest match and never goes back. So where two choices begin alike,
their common start is inside each one's lexeme.
"""

import re

from kvgrove.prompts.replies.json_rules import KEY_TERMINAL
from kvgrove.prompts.replies.raw_strings import literal
from kvgrove.reply_parser.formats import PLACEHOLDER, filled, marker_of
from kvgrove.reply_parser.shape import ReplyShape

SHARED_RULES = rf"""
comma: SPACE? "," SPACE?
colon: SPACE? ":" SPACE?
SPACE: / |\n[ \t]{{0,32}}/
{KEY_TERMINAL}
ANY: /(?s:.*)/
GAP: /\n{{1,2}}/
NEWLINES: /\n{{0,3}}/
BARE_CALL: /\s*\{{\s*"(name|function|tool|type|id|arguments|parameters|args|input)"/ ANY
"""
_PLACEHOLDER_TERMINALS = {"{id}": "/[0-9A-Za-z]{9}/", "{index}": "/[0-9]{1,4}/"}


def frame_rules(
    shape: ReplyShape, tools: dict[str, str], is_required: bool, is_json: bool, reasons: bool
) -> list[str]:
    """`tools` gives the rule for each tool's arguments. A JSON reply's rule is `json_answer`."""
    write = _channel_rules if shape.tags.has_channels else _inline_rules
    return write(shape, tools, is_required, is_json, reasons)


def _inline_rules(
    shape: ReplyShape, tools: dict[str, str], is_required: bool, is_json: bool, reasons: bool
) -> list[str]:
    """The rules of a reply whose reasoning, text and calls follow each other in one message."""
    form, tags = shape.calls, shape.tags
    answer_opener = _optional(tags.answer_opener) if not shape.continues else ""
    answer_closers = " ".join(map(_optional, tags.answer_closers))
    is_free = not is_required and not is_json
    rules = _call_rules(shape, tools, beside_text=is_free) if tools else []
    if is_free:
        rules += [*_free_rules(shape, bool(tools)), "after_thought: answer"]
    else:
        answers = [] if is_required else [f"{answer_opener} json_answer {answer_closers}"]
        if tools and form.is_bare:
            answers.append("calls")
        elif tools:
            # Templates of the formats with tags print newlines before a call that has no text.
            newlines = "NEWLINES " if form.arguments == "tags" else ""
            rules.append(f"OPENER: {newlines}{literal(form.opener)}")
            no_text = f"{answer_opener} {_optional(*tags.answer_closers[:1])}"
            answers.append(f"{no_text} OPENER calls")
        rules += [f"answer: {' | '.join(answers)}", "after_thought: GAP? answer"]
    if shape.reasoning == "open":
        return [*rules, "start: reasoning", *_reasoning_rules(shape, "")]
    if shape.reasoning == "possible" and (reasons or is_free):
        opener = rf'"\n"? {literal(tags.opener)}'
        return [*rules, "start: reasoning | answer", *_reasoning_rules(shape, opener)]
    return [*rules, "start: answer"]


def _reasoning_rules(shape: ReplyShape, opener: str) -> list[str]:
    """A call inside reasoning is valid too, and the reply may end after it without the closer."""
    form, closer = shape.calls, literal(shape.tags.closer)
    if not shape.may_call_in_reasoning:
        return ["reasoning: thought after_thought", f"thought[lazy]: {opener} ANY {closer}"]
    # The opener alone may be a mention, unless a name follows it directly.
    call_start = ""
    if head := marker_of(form.head):
        call_start = rf"/\s*[{{\[`{re.escape(head[0])}]/"
    rules = [f"THOUGHT: ANY & ~(ANY {literal(form.opener)} {call_start} ANY)"]
    trigger = literal(form.opener + form.lead)
    for name, start in (("reasoning", opener), ("more_reasoning", "")):
        rules += [
            f"{name}: {name}_closed after_thought | {name}_drafted first_call more_reasoning?",
            f"{name}_closed[lazy]: {start} THOUGHT {closer}",
            f"{name}_drafted[lazy]: {start} THOUGHT {trigger}",
        ]
    return [*rules, f"first_call: call {_text(form.closer)}"]


def _call_rules(shape: ReplyShape, tools: dict[str, str], beside_text: bool) -> list[str]:
    """`calls` is all that follows the first opener."""
    form = shape.calls
    rules = []
    choices = []
    for index, (name, arguments) in enumerate(tools.items()):
        if form.is_bare and not shape.calls_follow_text:
            # A call begins with the same lexemes as a JSON answer.
            name_key, arguments_key = map(literal, re.findall(r'("\w+"):', form.head))
            head = (
                f'"{{" SPACE? {name_key} colon {literal(literal(name))} comma {arguments_key} colon'
            )
        else:
            head = f"HEAD_{index}"
            gap = "GAP? " if form.is_bare and beside_text else ""
            rules.append(f"{head}: {gap}({_spellings((form.head, *form.other_heads), name)})")
        choices.append(f"{head} {arguments}")
    rules.append(f"call: ({' | '.join(choices)}) {_text(form.tail)}")

    lead, closer = _text(form.lead), _text(form.closer)
    if form.lead == "[":
        lead = f'" "? {lead}'
    body = f"{lead} call {closer}"
    if shape.parallel and form.separator is not None:
        body = f"{lead} call ({_text(form.separator)} call)* {closer}"
    elif shape.parallel and form.gap is not None:
        newlines = r"/\n{0,2}/ " if form.closer else ""
        rules.append(f"NEXT_CALL: {newlines}{literal(form.opener + form.lead)}")
        body += f" (NEXT_CALL call {closer})*"
        if form.closer:
            # A model that begins a new line of text would otherwise be forced into one more call,
            # again and again. It may write a few tokens, which end the reply and are dropped.
            rules.append(f"STRAY: /(?s:.{{1,24}})/ & ~(ANY {literal(form.opener)} ANY)")
            body += " STRAY?"
    return [*rules, f"calls: {body} {_optional(*shape.tags.answer_closers[1:])}"]


def _free_rules(shape: ReplyShape, may_call: bool) -> list[str]:
    """Any text, in which a call's opener is followed by a valid call or cannot be written."""
    opener = literal(shape.calls.opener)
    prose = rf'ANY & ~("\n"? {literal(shape.tags.opener)} ANY)'
    is_bare = shape.calls.is_bare and not shape.continues
    if is_bare:
        prose += " & ~BARE_CALL"
    if not may_call:
        return ["answer: PROSE?", f"PROSE: {prose} & ~(ANY {opener} ANY)"]
    return [
        f"answer: PROSE? | opened calls{' | calls' if is_bare else ''}",
        f"opened[lazy]: PROSE {opener}",
        f"PROSE: {prose}",
    ]


def _channel_rules(
    shape: ReplyShape, tools: dict[str, str], is_required: bool, is_json: bool, reasons: bool
) -> list[str]:
    """The rules of a reply that is a series of messages: reasoning, then text, calls or both."""
    form, tags = shape.calls, shape.tags
    start, closer = literal(tags.message_start), literal(tags.closer)
    markers = filter(None, (tags.message_start, tags.closer, form.end_token))
    rules = [
        f"BODY: ANY & ~(ANY ({' | '.join(map(literal, markers))}) ANY)",
        f"PROSE: BODY & ~(ANY {literal(form.opener)} ANY)",
        f"THOUGHT: BODY {closer}",
        f"PREAMBLE: PROSE {closer}",
    ]
    answer_opener = "" if shape.continues else literal(tags.answer_opener)
    answers = []
    if tools:
        rules += _message_call_rules(shape, tools)
        answers.append(f"{closer} {start} calls" if shape.continues else "calls")
    if is_json and not is_required:
        answers.append(f"{answer_opener} json_answer")
    elif not is_required:
        # The lexeme of the text would swallow the start of a closer that stood alone.
        answers = [each for each in answers if not shape.continues]
        answers.append(f"{answer_opener} PROSE?")
        if tools:
            answers.append(f"{answer_opener} PREAMBLE {start} calls")
            if tags.preamble_opener and not shape.continues:
                answers.append(f"{literal(tags.preamble_opener)} PREAMBLE {start} calls")
    rules.append(f"answer: {' | '.join(answers)}")
    if shape.reasoning == "open":
        return [*rules, f"start: THOUGHT {start} answer"]
    if shape.continues:
        return [*rules, "start: answer"]
    return [*rules, f"start: {start}? ({literal(tags.opener)} THOUGHT {start})? answer"]


def _message_call_rules(shape: ReplyShape, tools: dict[str, str]) -> list[str]:
    """`calls` is all that follows the start of the first call's message."""
    form = shape.calls
    opener = "" if form.has_name_in_header else form.opener
    if not form.headers:
        *rules, calls = _call_rules(shape, tools, beside_text=False)
        return [*rules, calls.replace("calls:", f"calls: {literal(opener)}", 1)]
    heads = tuple(header + opener + form.lead + form.head for header in form.headers)
    rules = [f"HEAD_{index}: {_spellings(heads, name)}" for index, name in enumerate(tools)]
    choices = " | ".join(f"HEAD_{index} {rule}" for index, rule in enumerate(tools.values()))
    rules.append(f"call: ({choices}) {_text(form.tail + form.closer)}")
    later = f"({_text(form.gap)} call)*" if shape.parallel and form.gap is not None else ""
    return [*rules, f"calls: call {later}"]


def _spellings(texts: tuple[str, ...], name: str) -> str:
    """The terminal for any of a format's texts, with a tool's name in it."""
    choices = []
    for text in texts:
        pieces = filter(None, PLACEHOLDER.split(filled(text, name=name)))
        choices.append(" ".join(_PLACEHOLDER_TERMINALS.get(p) or literal(p) for p in pieces))
    return " | ".join(choices)


def _text(text: str) -> str:
    return literal(text) if text else ""


def _optional(text: str = "") -> str:
    return f"{literal(text)}?" if text else ""
