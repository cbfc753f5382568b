"""Reads the TOML and text files that operators write: UTF-8, or UTF-16 with a byte order mark."""

import io
import os
import re
import tomllib
from typing import Any

import webencodings

from kvgrove.errors import StartError

MAX_FILE_BYTES = 1 << 20

# tomllib's time and memory grow with the square of a dotted key's parts, and tenants send TOML.
_MAX_KEY_PARTS = 32
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{_MAX_KEY_PARTS},}}+")


def read_toml(name: str) -> dict[str, Any]:
    return parse_toml(read_bytes(name), name)


def read_bytes(name: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise StartError(f"Cannot read {name}: {error.strerror}.") from None
    except ValueError:
        raise StartError(f"{name!r} cannot be the name of a file.") from None
    if len(data) > max_bytes:
        raise StartError(f"{name} is larger than the limit of {max_bytes} bytes.")
    return data


def as_text(data: bytes, name: str) -> str:
    """The text without its byte order mark, with LF line ends. `name` is what errors call it."""
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError as error:
        problem = f"{error.reason} at byte {error.start}"
        raise StartError(f"{name} is not UTF-8 text: {problem}. Save it as UTF-8.") from None
    if "\0" in text:
        raise StartError(f"{name} is not UTF-8 text: it has NUL bytes. Save it as UTF-8.")
    return io.StringIO(text, newline=None).read()


def parse_toml(data: bytes, name: str) -> dict[str, Any]:
    """The file's top-level table. Errors never quote a line, which may hold a secret."""
    text = as_text(data, name)
    fault = "is not valid TOML"
    try:
        if _LONG_KEY.search(text):
            # With its dots replaced, the run still parses inside a string, but not as a key.
            fault += f", or has a dotted key of more than {_MAX_KEY_PARTS} parts"
            tomllib.loads(_LONG_KEY.sub(lambda run: run[0].replace(".", "!"), text))
        return tomllib.loads(text)
    except ValueError as error:
        raise StartError(f"{name} {fault}: {error}.{_character_at(error, text)}") from None
    except RecursionError:
        raise StartError(f"{name} is nested too deeply.") from None


def _character_at(error: ValueError, text: str) -> str:
    """A sentence that names the character at fault, if it may pass for a space or a quote."""
    if not (place := re.search(r"at line (\d+), column (\d+)\)$", str(error))):
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    return "" if character.isascii() else f" The character there is {character!a}, not ASCII."
