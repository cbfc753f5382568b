"""Files with a JSON object on each line."""

from collections.abc import Iterator
from typing import IO, TypeVar

import msgspec

from kvgrove.simulation.traces.trace import TraceError

MAX_LINE_BYTES = 16 * 2**20

Line = tuple[int, bytes]  # with its number
Decoded = TypeVar("Decoded")


def numbered_lines(file: IO[bytes]) -> Iterator[Line]:
    """The lines of a UTF-8 file that are not blank."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise TraceError(f"line {number} is longer than {MAX_LINE_BYTES:,} bytes")
        try:
            text = line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise TraceError(f"line {number}: not UTF-8 text; save it as UTF-8") from None
        if text:
            yield number, text.encode()


def decode_line(decoder: msgspec.json.Decoder[Decoded], line: Line) -> Decoded:
    number, text = line
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"line {number}: {error}") from None
