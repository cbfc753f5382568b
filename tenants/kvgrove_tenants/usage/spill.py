"""Reads `unwritten-usage*.jsonl`: the files in which releases without a journal left the usage
that they could not store, an entry a line.
"""

from pathlib import Path

import msgspec

from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.usage.entry import UsageEntry


def find_spills(folder: Path) -> list[Path]:
    return sorted(folder.glob("unwritten-usage*.jsonl"))


def read_spill(path: Path) -> list[UsageEntry]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError) as error:
        raise StoreError(f"Cannot read the unwritten usage in {path}: {error}.") from error
    entries = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                entries.append(msgspec.json.decode(line, type=UsageEntry))
        except msgspec.DecodeError as error:
            raise StoreError(
                f"Line {number} of the unwritten usage in {path} is damaged: {error}. "
                "Repair or remove the line."
            ) from error
    return entries
