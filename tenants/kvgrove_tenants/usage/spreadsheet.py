"""Usage as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence

from msgspec import Struct, to_builtins

# Spreadsheets also take the full-width forms of these signs as the start of a formula.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_csv(columns: Sequence[str], rows: Sequence[Struct]) -> bytes:
    text = io.StringIO()
    # Unquoted, a semicolon would start a new cell where that is the spreadsheet's separator.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    for row in rows:
        cells = to_builtins(row)
        writer.writerow(_inert(cells[name]) for name in columns)
    return text.getvalue().encode()


def _inert(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
