"""The files that carry unwritten usage from a stop to the next start, an entry a line.

Servers may share the folder. So each stop makes a file of its own, which never changes, and whoever
has stored its entries may remove it.
"""

import codecs
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.files import replace_file
from kvgrove_tenants.usage.entry import UsageEntry


def find_spills(base: Path) -> list[Path]:
    return sorted(base.parent.glob(f"{base.stem}*{base.suffix}"))


def read_spill(path: Path) -> list[UsageEntry]:
    try:
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StoreError(f"Cannot read the unwritten usage in {path}: {error}.") from error
    entries = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                entries.append(msgspec.json.decode(line, type=UsageEntry))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StoreError(
                f"Line {number} of the unwritten usage in {path} is damaged: {error}. "
                "Repair or remove the line."
            ) from error
    return entries


def write_spill(base: Path, entries: Sequence[UsageEntry]) -> Path:
    """Make a new file that is named after `base`, wholly or not at all. Raises `OSError`."""
    path = base.with_stem(f"{base.stem}-{uuid.uuid4().hex}")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(path, msgspec.json.Encoder().encode_lines(entries))
    return path
