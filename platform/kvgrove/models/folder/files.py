"""Reads the text and JSON files of a model folder, with errors that name the file."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from kvgrove.errors import StartError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without its byte order mark and with LF line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartError(f"Cannot read {path}: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return value


def read_optional_object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}


def convert(value: object, kind: type[T], source: Path | str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartError(f"{source} is not valid: {error}") from error
