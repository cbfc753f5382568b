"""Finds a model's chat template and runs it in a sandbox, in the dialect of transformers."""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from kvgrove.errors import StartError
from kvgrove.models.folder.files import read_optional_object, read_text
from kvgrove.prompts import json_text
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.marks import Marks, unmark

# Mistral's templates print the tools before every message that equals the last, so a small request
# can render as gigabytes.
RENDERED_CHARS = 2**25
# Others look through all messages for each message. This is the thread's processor time.
RENDER_SECONDS = 10.0
_PIECES_PER_CLOCK_READING = 64
_OWN_LIST = "_own_list"
_TAG_START = re.compile(r"\s*[<\[]\S")
_NO_REASONING = {"reasoning_content": ""}
_WORD = re.compile(r"[^\s<>\[\]]+")
_SEARCHING_METHODS = frozenset(
    ("split", "rsplit", "partition", "rpartition", "startswith", "endswith", "find", "replace")
)


def find_template(folder: Path, config: dict[str, Any], override: str | None) -> str | None:
    """The source of the template to use. `override` is a file's path or a template's text."""
    if override is not None:
        if os.path.isfile(path := os.path.expanduser(override)):
            return read_text(Path(path))
        if not re.search(r"\{[{%]", override):
            raise StartError(f"--chat-template {override!r} is neither a file nor a template.")
        return override
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    return _configured_template(folder, config, "default")


def find_tool_template(folder: Path, config: dict[str, Any]) -> str | None:
    """The source of the second template that some models keep for requests with tools."""
    if (path := folder / "additional_chat_templates" / "tool_use.jinja").is_file():
        return read_text(path)
    if (folder / "chat_template.jinja").is_file():
        return None
    return _configured_template(folder, config, "tool_use")


def _configured_template(folder: Path, config: dict[str, Any], name: str) -> str | None:
    entry = config.get("chat_template")
    entry = entry or read_optional_object(folder / "chat_template.json").get("chat_template")
    if isinstance(entry, list):
        entry = {item.get("name"): item.get("template") for item in entry if isinstance(item, dict)}
    entry = (entry if isinstance(entry, dict) else {"default": entry}).get(name)
    if not isinstance(entry, str | None):
        raise StartError(f"The chat template in {folder} is not text. Pass --chat-template.")
    return entry or None


class RaisedByTemplate(TemplateError):
    """The template called `raise_exception`."""


class _OwnList(list[Any]):
    """A list that a template began as `[]`, and so may change."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a template change its own lists, and nothing that it was given."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own or super().is_safe_attribute(obj, attr, value)


class _OwnListMaker(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        if node.items:
            return self.generic_visit(node)
        maker = nodes.Name(_OWN_LIST, "load", lineno=node.lineno)
        return nodes.Call(maker, [], [], None, None, lineno=node.lineno)


class ChatTemplate:
    """A compiled template. Safe to render from several threads."""

    def __init__(self, source: str, variables: dict[str, str], specials: Collection[str]) -> None:
        self.source = source
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.sought_tags = set(filter(_TAG_START.match, _strings(_sought_in_text(tree))))
            # Words that it removes from messages, such as `/no_think`.
            self.deleted_words = set(filter(_WORD.fullmatch, _strings(_deleted_from_text(tree))))
            sought = {id(operand) for operand in _sought_in_text(tree)}
            strings = [
                node
                for node in tree.find_all(nodes.Const)
                if isinstance(node.value, str) and id(node) not in sought
            ]
            data = list(tree.find_all(nodes.TemplateData))
            self._marks = Marks(specials, [n.value for n in strings] + [n.data for n in data])
            for string in strings:
                string.value = self._marks.mark(string.value)
            for text in data:
                text.data = self._marks.mark(text.data)
            _OwnListMaker().visit(tree).set_environment(environment)
            self._template: Template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise StartError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Correct it, or pass another with --chat-template."
            ) from error
        self._variables = {name: self._marks.mark(value) for name, value in variables.items()}
        self._needs_reasoning_field = False
        self._needs_reasoning_field = not self._takes_answer({}) and self._takes_answer(
            _NO_REASONING
        )
        self._check_every_token_is_marked()

    def mark(self, text: str) -> str:
        """The server's own text, with its special tokens marked as if the template wrote them."""
        return self._marks.mark(text)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        client_variables: Mapping[str, Any] | None = None,
        opens_reply: bool = True,
        waived_check: str | None = None,
    ) -> list[str]:
        """Text and special tokens in turn. A client's strings must hold no lone surrogate.

        The template goes on if it calls `raise_exception` with the message `waived_check`.
        """
        if self._needs_reasoning_field:
            messages = [_NO_REASONING | m if m["role"] == "assistant" else m for m in messages]
        chat = {"messages": messages, "tools": tools, "add_generation_prompt": opens_reply}
        own = self._variables | chat
        for name in client_variables or ():
            if name in own or name in self._template.globals:
                raise PromptError(
                    f"`chat_template_kwargs` cannot set `{name}`, which the server gives the "
                    "template itself. Leave it out."
                )
        pieces, chars = [], 0
        due_at = time.thread_time() + RENDER_SECONDS
        variables = {"documents": None, **(client_variables or {}), **own}
        if waived_check is not None:
            variables["raise_exception"] = partial(_raise_exception, waived_check=waived_check)
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if (chars := chars + len(piece)) > RENDERED_CHARS:
                    raise TemplateError(f"they make more than {RENDERED_CHARS} characters")
                if len(pieces) % _PIECES_PER_CLOCK_READING == 0 and time.thread_time() > due_at:
                    raise TemplateError(f"they take more than {RENDER_SECONDS:g} seconds to render")
        except Exception as error:  # a template is a program, and may fail in any way
            reason = unmark(str(error))[:500] or type(error).__name__
            raise PromptError(
                f"The model's chat template refused the messages: {reason}"
            ) from error
        return list(self._marks.split("".join(pieces)))

    def framing_text(self) -> Iterator[str]:
        """The text between the special tokens of some plain conversations."""
        for roles in (["user", "assistant", "user"], ["system", "user"]):
            with suppress(PromptError):
                yield from self.render([{"role": role, "content": "Hello"} for role in roles])[::2]

    def _takes_answer(self, fields: dict[str, str]) -> bool:
        question = {"role": "user", "content": "Hello"}
        with suppress(PromptError):
            return bool(self.render([question, question | {"role": "assistant"} | fields]))
        return False

    def _check_every_token_is_marked(self) -> None:
        """A token assembled in a way that marks miss would silently reach the model as text."""
        for text in self.framing_text():
            if token := self._marks.pattern.search(text):
                raise StartError(
                    f"The chat template assembles the special token {token[0]} from pieces, so "
                    "it cannot be told from a client's text. Pass --chat-template with a "
                    "template that spells it whole."
                )


def _sought_in_text(tree: nodes.Template) -> Iterator[nodes.Expr]:
    """What the template searches for. Marked, it would never be found in a client's text."""
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin"):
            yield comparison.expr
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHING_METHODS:
            yield from call.args[:1]
    for applied in tree.find_all(nodes.Filter):
        if applied.name == "replace":
            yield from applied.args[:1]


def _deleted_from_text(tree: nodes.Template) -> Iterator[nodes.Expr]:
    """What the template replaces with nothing."""
    calls = [
        call.args
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Getattr) and call.node.attr == "replace"
    ]
    calls += [applied.args for applied in tree.find_all(nodes.Filter) if applied.name == "replace"]
    for arguments in calls:
        if _strings(arguments[1:2]) == [""]:
            yield arguments[0]


def _strings(expressions: Iterable[nodes.Expr]) -> list[str]:
    """The values of those that are string literals."""
    constants = (each.value for each in expressions if isinstance(each, nodes.Const))
    return [value for value in constants if isinstance(value, str)]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: object, *, waived_check: str | None = None) -> str:
    if str(message) != waived_check:
        raise RaisedByTemplate(str(message))
    return ""


def _to_json(value: object, *options: Any, **named_options: Any) -> str:
    """Jinja's `map` and `select` give iterators."""
    listed = list(value) if isinstance(value, Iterator) else value
    return json_text.write(listed, *options, **named_options)


def _environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals[_OWN_LIST] = _OwnList
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment
