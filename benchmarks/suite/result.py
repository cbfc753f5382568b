"""The result file. It holds each row's latest run, so a row can be run again alone."""

from pathlib import Path

import msgspec

from kvgrove.bench.errors import BenchError
from kvgrove.bench.summary import Figures


class Entrant(msgspec.Struct):
    about: str
    int8: bool
    int4: bool = False


class Measurement(msgspec.Struct, kw_only=True):
    """One run of one row."""

    day: str
    cpu: str
    cores: int
    model: str
    data: str
    quick: bool
    seed: int
    repeats: int
    peers: dict[str, Entrant]
    busy_while_idle: list[str]  # servers that took CPU time from the others
    figures: dict[str, dict[str, Figures]]  # by scenario and contestant
    each_repeat: dict[str, dict[str, list[Figures]]]


Result = dict[str, Measurement]  # by row


def read_result(path: Path) -> Result:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Result)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot read {path}: {error}. Move it away to start anew.") from error


def write_result(path: Path, result: Result) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(result), indent=1).decode() + "\n")


def write_whole(path: Path, text: str) -> None:
    """An interrupted run leaves the old file or the new one."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text, "utf-8")
    draft.replace(path)
