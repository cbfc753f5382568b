"""A benchmark's result, as JSON and as tables."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvgrove.bench.summary import Summary


class BenchReport(Struct, kw_only=True):
    cpu: str  # the client's
    cores: int
    data: str
    quick: bool
    seed: int
    repeats: int
    targets: dict[str, dict[str, str]]  # each one's URL and model
    scenarios: dict[str, Summary]


def cpu_name() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def print_tables(report: BenchReport, *, stderr: bool) -> None:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(f"Client CPU: {report.cpu}, {report.cores} cores")
    size = "quick" if report.quick else "full"
    console.print(
        f"Size: {size}; data: {report.data}; repeats: {report.repeats}; seed: {report.seed}"
    )
    for name, summary in report.scenarios.items():
        console.print(_table(name, summary))
        for target, figures in summary.figures.items():
            if (figures.get("output_chunks") or 0) < 0.9 * (figures.get("output_tokens") or 0):
                console.print(f"{target} merged tokens into chunks, so its itl spans several.")
        if len({figures.get("prompt_tokens") for figures in summary.figures.values()}) > 1:
            console.print(
                "Prompt tokens differ: the targets' templates or tokenizers are not alike."
            )


def _table(name: str, summary: Summary) -> Table:
    columns = [Column(target, justify="right", overflow="fold") for target in summary.figures]
    table = Table(Column(name, no_wrap=True), *columns, box=box.SIMPLE_HEAD)
    first = next(iter(summary.figures))
    if summary.ratios:
        table.add_column(f"{first} / best other", overflow="fold")
    for figure in summary.figures[first]:
        cells = [number(figures[figure]) for figures in summary.figures.values()]
        if ratio := summary.ratios.get(figure):
            cells.append(f"{ratio.ratio:.2f} ({ratio.peer})")
        table.add_row(figure.replace("_", " "), *cells)
    return table


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
