"""The file that carries unwritten usage from a stop to the next start, an entry a line."""

import codecs
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.files import sync
from kvgrove_tenants.usage.entry import UsageEntry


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


def write_spill(path: Path, entries: Sequence[UsageEntry]) -> None:
    """Add to the file, wholly or not at all. Raises `OSError` or `StoreError`."""
    lines = msgspec.json.Encoder().encode_lines([*read_spill(path), *entries])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, delete=False) as file:
        file.write(lines)
    sync(Path(file.name))
    os.replace(file.name, path)
    sync(path.parent)
