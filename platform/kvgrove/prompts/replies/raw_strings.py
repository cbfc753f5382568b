"""Writes the Lark terminal of a string that has no escapes and ends at a marker."""

import json
from collections.abc import Sequence

from llguidance import regex_to_lark

from kvgrove.prompts.replies.json_rules import InexpressibleError, count_of
from kvgrove.prompts.replies.schemas import PATTERN_PIECE, Schema

_DATE = (
    r"[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)"
    r"|02-(0[1-9]|[12][0-9]))"
)
_HOUR = r"([01][0-9]|2[0-3])"
_TIME = rf"{_HOUR}:[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[-+]{_HOUR}:[0-5][0-9])"
_CLOCK_DURATION = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS_DURATION = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = r"[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_MAILBOX = r"[-+_%A-Za-z0-9]+"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_TEXT = rf"([-._~:/?@!$&'()*+,;=A-Za-z0-9]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


# The common spellings of each format that schemas.py keeps.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_DAYS_DURATION}({_CLOCK_DURATION})?|{_CLOCK_DURATION})",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uri": f"[A-Za-z][-+.A-Za-z0-9]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def literal(text: str) -> str:
    """Text as Lark spells it."""
    return json.dumps(text, ensure_ascii=False)


def raw_string(
    constraints: Sequence[Schema], values: list[str] | None, marker: str, strict: bool
) -> str:
    """The strings that satisfy all the constraints, lack `marker`, and are among `values`."""
    terms = ["ANY" if values is None else f"({' | '.join(map(literal, values))})"]
    for each in constraints:
        if "minLength" in each or "maxLength" in each:
            most = count_of(each["maxLength"]) if "maxLength" in each else ""
            terms.append(f"/(?s:.{{{count_of(each.get('minLength', 0))},{most}}})/")
        if "format" in each:
            terms.append(_regex(_FORMATS.get(str(each["format"]), "(?s:.*)")))
        if "pattern" in each:
            if (pattern := _whole_match(str(each["pattern"]))) is not None:
                terms.append(_regex(pattern))
            elif strict:
                raise InexpressibleError
    return " & ".join([*terms, f"~(ANY {literal(marker)} ANY)"])


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _whole_match(pattern: str) -> str | None:
    """A schema's pattern is searched for. None if it has an anchor inside a branch."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in PATTERN_PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    whole = []
    for pieces in branches:
        has_start, has_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[has_start : len(pieces) - has_end]
        if "^" in inner or "$" in inner:
            return None
        before, after = ("" if has else "(?s:.*)" for has in (has_start, has_end))
        whole.append(f"{before}(?:{''.join(inner)}){after}")
    return "|".join(whole)
