"""A result as Markdown, between two markers on the performance page."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.suite.result import Measurement, Result, write_whole
from benchmarks.suite.targets import LABELS, Aim, Best, Verdict, judge
from kvgrove.bench.errors import BenchError
from kvgrove.bench.report import number
from kvgrove.bench.summary import Figures

BEGIN = "<!-- `make bench` writes everything from here -->"
END = "<!-- to here -->"

_PERCENTS = (50, 95, 99)


def read_page(path: Path) -> tuple[str, str]:
    """What stands before the markers and after them."""
    try:
        text = path.read_text("utf-8-sig")
    except FileNotFoundError:
        return "# Performance\n\n", "\n"
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot read {path}: {error}") from error
    before, _, rest = text.partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchError(f"{path} has no place for the tables. Add the lines:\n{BEGIN}\n{END}")
    return before, after


def write_page(path: Path, result: Result, plots: dict[str, str]) -> None:
    """`plots` gives each file's caption."""
    before, after = read_page(path)
    parts = [
        "## Targets",
        targets_table(result),
        *(f"![{caption}]({file})" for file, caption in plots.items()),
        "## Tokens and latencies",
        "Latencies are in milliseconds, as p50 / p95 / p99.",
        _latencies(result),
        "## Runs",
        *_runs(result),
    ]
    write_whole(path, before + "\n\n".join([BEGIN, *parts, END]) + after)


def targets_table(result: Result) -> str:
    heads = ("Workload", "Figure", "Of", "Value", "Against", "Ratio", "Target", "Result")
    return _table(heads, map(_verdict_cells, judge(result)))


def _verdict_cells(verdict: Verdict) -> list[str]:
    aim = verdict.aim
    value = verdict.value
    against = ""
    ratio = ""
    if verdict.other is not None:
        name = verdict.other_name if aim.limit else _plain(verdict.other_name)
        against = f"{number(verdict.other)} ({name})"
        ratio = "-" if value is None else f"**{value:.2f}**"
    if value is not None:
        outcome = ("met" if verdict.is_met else "**missed**") if aim.has_bounds else ""
    elif verdict.own is not None and isinstance(aim.against, Best):
        outcome = f"no {aim.against.value}"
    else:
        outcome = "not measured"
    own = [f"`{aim.scenario}`", LABELS[aim.figure], aim.contestant, number(verdict.own)]
    return [*own, against, ratio, _bounds(aim), outcome]


def _bounds(aim: Aim) -> str:
    if aim.most == math.inf:
        return f"≥ {aim.least:g}" if aim.least else ""
    return f"{aim.least:g} to {aim.most:g}" if aim.least else f"≤ {aim.most:g}"


def _latencies(result: Result) -> str:
    def spread(figures: Figures, name: str) -> str:
        values = [figures.get(f"{name}_p{percent}_ms") for percent in _PERCENTS]
        return "-" if values[0] is None else " / ".join(map(number, values))

    counts = ("prompt_tokens", "cached_tokens", "computed_tokens")
    heads = ("Workload", "Of", "Prompt", "Cached", "Computed", "First token", "Between tokens")
    lines = [
        [
            "" if index else f"`{scenario}`",
            _plain(name),
            *(number(figures[count]) for count in counts),
            spread(figures, "ttft"),
            spread(figures, "itl"),
        ]
        for run in result.values()
        for scenario, contestants in run.figures.items()
        for index, (name, figures) in enumerate(contestants.items())
        if "prompt_tokens" in figures
    ]
    return _table(heads, lines)


def _runs(result: Result) -> list[str]:
    rows: dict[str, list[str]] = {}  # by their circumstances
    peers: dict[tuple[str, str], list[str]] = {}
    warnings = []
    for row, run in result.items():
        repeats = f" ({run.repeats} repeats)" if run.repeats > 1 else ""
        rows.setdefault(_circumstances(run), []).append(f"`{row}`{repeats}")
        for name, peer in run.peers.items():
            peers.setdefault((_plain(name), " ".join(peer.about.split())), []).append(f"`{row}`")
        if busy := _plain("; ".join(run.busy_while_idle)):
            warnings.append(f"**In `{row}`, {busy} took CPU time between runs.**")
    parts = [f"{where}: {', '.join(names)}." for where, names in rows.items()]
    if peers:
        lines = [[name, ", ".join(names), about] for (name, about), names in peers.items()]
        parts.append(_table(("Peer", "Rows", "Settings"), lines))
    return [*parts, *warnings]


def _circumstances(run: Measurement) -> str:
    size = "**quick sizes**" if run.quick else "full sizes"
    return (
        f"{_plain(run.model)} on {run.cores} cores of {run.cpu}, {size}, {run.data} data, {run.day}"
    )


def _table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, lines)])


def _plain(text: str) -> str:
    return re.sub(r"[\\`*<\[]", r"\\\g<0>", " ".join(text.split()))
