"""Files with a JSON object on each line."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from typing import IO, TypeVar

import msgspec

from kvgrove_radix.simulation.trace import TraceError

MAX_LINE_BYTES = 16 * 2**20

Line = tuple[int, bytes]  # with its number
Decoded = TypeVar("Decoded")


def numbered_lines(file: IO[bytes]) -> Iterator[Line]:
    """Those that are not blank."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise TraceError(f"line {number} is longer than {MAX_LINE_BYTES:,} bytes")
        if number == 1 and line.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise TraceError("line 1: the file is in UTF-16; save it as UTF-8")
        if line := line.removeprefix(BOM_UTF8).strip():
            yield number, line


def decode_line(decoder: msgspec.json.Decoder[Decoded], line: Line) -> Decoded:
    number, text = line
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TraceError(f"line {number}: {error}") from None
