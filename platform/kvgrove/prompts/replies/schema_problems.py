"""Says where and why llguidance refused a schema, in words for the client that sent it."""

import json
import re
from collections.abc import Callable

from kvgrove.prompts.replies.schemas import Schema, SchemaError, is_nested_keyword, subschemas

_MOST_TRIALS = 500
_OVERLAP = "oneOf constraints"
_NOT_STRICT = "Remove it, or set `strict` to false so that it is not enforced"
# From llguidance's message, to ours.
_PROBLEMS = {
    r'Unimplemented keys: \["([^"]*)': rf"the keyword `\1` is not supported. {_NOT_STRICT}",
    r"error: (look-around|backreferences)|word boundar|lookarounds": (
        f"the pattern looks ahead, looks behind or refers back. {_NOT_STRICT}"
    ),
    r"regex parse error.*\nerror: ([^\n]*)": r"the pattern is not a regular expression (\1)",
    _OVERLAP: (
        "the alternatives of `oneOf` may overlap. Use `anyOf`, or give each alternative a property "
        "with a `const` of its own"
    ),
    r"Pointer '([^\n]{0,200})' does not exist": r"the reference `#\1` leads nowhere",
    r"Resource '|Anchor '": "a reference leads outside the schema",
    r"Invalid type: ([^\n]{0,80})": r"`\1` is not a JSON type",
    r"Unsatisfiable schema: (m[^\n]{0,200})": r"no value satisfies it, since \1",
    r"Unsatisfiable|^NoExtension": "no value satisfies it",
    r"Failed to generate regex for": f"a bound is too large for a range of numbers. {_NOT_STRICT}",
    r"'multipleOf' has too many digits": "`multipleOf` has too many digits",
    r"min/maxProperties": (
        "`minProperties` and `maxProperties` need every listed property to be required"
    ),
    r"are not disjoint": "two patterns of `patternProperties` match the same key",
    r"Expected ([\w ]+) for '([\w$]+)'": r"the value of `\2` must be of the type \1",
    r"fuel|too (big|large|many|complex)|limit": "it is too large or too complex. Simplify it",
}


class CompileError(Exception):
    """llguidance's own message, which is not for clients."""


def explained(
    error: CompileError, schema: Schema, compile: Callable[[Schema], None]
) -> SchemaError:
    """The place is that of the first subschema which fails in the same way on its own."""
    problem = plain_problem(error)
    tried: set[str] = set()
    for path, node in subschemas(schema):
        if _OVERLAP in str(error):
            is_culprit = "oneOf" in node and "discriminator" not in node
        elif problem.startswith("the reference"):
            is_culprit = f"`{node.get('$ref')}`" in problem
        else:
            own = {
                key: value
                for key, value in node.items()
                if key != "$ref" and not is_nested_keyword(key)
            }
            text = json.dumps(own)
            is_new = text not in tried and len(tried) < _MOST_TRIALS
            tried.add(text)
            is_culprit = is_new and _problem_of(own, compile) == problem
        if is_culprit:
            return SchemaError(problem, path)
    return SchemaError(problem)


def plain_problem(error: CompileError) -> str:
    # The numbered lines quote a grammar that the client never saw.
    message = re.split(r"\n *\d+ \| ", str(error), maxsplit=1)[0]
    for pattern, problem in _PROBLEMS.items():
        if found := re.search(pattern, message, re.DOTALL):
            return found.expand(problem)
    return "it is not a valid JSON Schema"


def _problem_of(schema: Schema, compile: Callable[[Schema], None]) -> str | None:
    try:
        compile(schema)
    except CompileError as error:
        return plain_problem(error)
    return None
