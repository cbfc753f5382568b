"""Reads a TOML file as editors and shells save it."""

import codecs
import os
import re
import tomllib
from typing import Any

from kvgrove.errors import StartError

MAX_FILE_BYTES = 1 << 20

# What stands in for bytes that are not text: harmless in a comment, refused anywhere else.
_UNREADABLE = "\ufffd"

# An unclosed string matches to its end, so that nothing is scanned twice.
_STRING_OR_COMMENT_OR_SPACE = re.compile(
    r'("""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+)"
    r"|[^\S\n\t ]",
    re.DOTALL,
)

# tomllib's time and memory grow with the square of a dotted key's parts.
_KEY_PARTS = 32
_LONG_KEY = re.compile(rf"(?:\.[\w \t-]++){{{_KEY_PARTS}}}")

# What follows a URL's scheme or a secret's name, and any word that is as long as a key.
_MAYBE_SECRET = re.compile(
    r"(://|database.url|(?:admin|master|api).?key|password|secret|hf.token).+|[\w+/-]{40,}",
    re.IGNORECASE,
)


def read_toml(name: str) -> dict[str, Any]:
    return parse_toml(read_bytes(name), name)


def read_bytes(name: str, most_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise StartError(f"Cannot read {name}: {error.strerror}.") from None
    except ValueError:
        raise StartError(f"{name!r} cannot be the name of a file.") from None
    if len(data) > most_bytes:
        raise StartError(f"{name} is larger than the limit of {most_bytes} bytes.")
    return data


def as_text(data: bytes, errors: str = "strict") -> str:
    """Without a byte order mark, and with plain line ends."""
    return re.sub(r"\r+\n?", "\n", data.decode(_encoding(data), errors).lstrip("\ufeff"))


def parse_toml(data: bytes, name: str) -> dict[str, Any]:
    """`name` is what errors call it."""
    text = _plain_spaces(as_text(data, errors="replace"))
    if _LONG_KEY.search(_STRING_OR_COMMENT_OR_SPACE.sub("_", text)):
        problem = f"it has a dotted key of more than {_KEY_PARTS} parts"
        raise StartError(f"{name} is nested too deeply: {problem}.")
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise StartError(f"{name} is not valid TOML: {error}.{_advice(text, error)}") from None
    except RecursionError:
        raise StartError(f"{name} is nested too deeply.") from None
    for key, value in table.items():
        if _UNREADABLE in f"{key}{value}":
            raise StartError(f"{key} in {name} is not UTF-8 text. Save the file as UTF-8.")
    return table


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    # TOML opens with an ASCII character, so a zero beside it gives away UTF-16 without a mark.
    if data.startswith(codecs.BOM_UTF16_LE) or data[1:2] == b"\0":
        return "utf-16-le"
    if data.startswith((codecs.BOM_UTF16_BE, b"\0")):
        return "utf-16-be"
    return "utf-8"


def _plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces, which TOML allows only inside strings."""
    return _STRING_OR_COMMENT_OR_SPACE.sub(lambda found: found[1] or " ", text)


def _advice(text: str, error: ValueError) -> str:
    """The line at fault, with invisible and look-alike characters spelled out."""
    where = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(where[1]) - 1 if where else -1]
    if not line:
        return ""
    line = _MAYBE_SECRET.sub(r"\1...", line)
    return f' The line is {line!a:.120}; a setting looks like: name = "text"'
