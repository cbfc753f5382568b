"""A result as bar charts. Only this module needs matplotlib."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.suite import targets
from benchmarks.suite.result import Measurement, Result
from benchmarks.suite.targets import LABELS, lower_is_better
from kvgrove.bench.report import number

# By file: a caption, and each panel's scenario and figure.
_PLOTS = {
    "performance-peers.svg": (
        "kvgrove and its peers",
        [
            ("agents", targets.TURNS),
            ("agents", targets.TTFT),
            ("fanout", targets.OUTPUT),
            ("chat", targets.TTFT),
            ("cold-512", targets.PREFILL),
            ("cold-512", targets.DECODE),
            ("cold-4000", targets.PREFILL),
            ("cold-4000", targets.DECODE),
        ],
    ),
    "performance-load.svg": (
        "What scheduling and speculation change",
        [
            ("stall", targets.ITL_TAIL),
            ("stall", targets.TOTAL),
            ("mixed", targets.TURNS),
            ("mixed", targets.INSIDE_GOAL),
            ("fair-shares", targets.TOTAL),
            ("fair-light", targets.TTFT_TAIL),
            ("copy", targets.OUTPUT),
            ("prose", targets.OUTPUT),
        ],
    ),
}
_COLUMNS = 2
_WIDTH_INCHES, _BAR_INCHES, _TITLE_BARS = 10, 0.24, 2
_OURS_COLOUR, _PEER_COLOUR = "#2a7d4f", "#9aa0a6"


def write_plots(folder: Path, result: Result) -> dict[str, str]:
    """Returns each file's caption. A plot none of whose rows has run is left out."""
    runs = {scenario: run for run in result.values() for scenario in run.figures}
    captions = {}
    # With text as text and fixed ids, a file is small and changes only with its figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvgrove", "font.size": 9}):
        for file, (caption, wanted) in _PLOTS.items():
            if panels := [(runs[name], name, figure) for name, figure in wanted if name in runs]:
                _plot(panels).savefig(folder / file, metadata={"Date": None, "Creator": None})
                captions[file] = caption
    return captions


def _plot(panels: list[tuple[Measurement, str, str]]) -> Figure:
    lines = [panels[start : start + _COLUMNS] for start in range(0, len(panels), _COLUMNS)]
    bars = [max(len(run.figures[scenario]) for run, scenario, _ in line) for line in lines]
    height_inches = _BAR_INCHES * (sum(bars) + _TITLE_BARS * len(lines))
    plot = Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")
    grid = plot.add_gridspec(len(lines), _COLUMNS, height_ratios=bars, hspace=0.1)
    for index, panel in enumerate(panels):
        _draw(plot.add_subplot(grid[index]), *panel, bars[index // _COLUMNS])
    return plot


def _draw(axes: Axes, run: Measurement, scenario: str, figure: str, places: int) -> None:
    values = {name: figures.get(figure) for name, figures in run.figures[scenario].items()}
    colours = [_PEER_COLOUR if name in run.peers else _OURS_COLOUR for name in values]
    bars = axes.barh(range(len(values)), [value or 0 for value in values.values()], color=colours)
    axes.bar_label(bars, [number(value) for value in values.values()], padding=3)
    axes.set_yticks(range(len(values)), list(values), parse_math=False)
    direction = " (lower is better)" if lower_is_better(figure) else ""
    axes.set_title(f"{scenario}: {LABELS[figure]}{direction}", loc="left", fontsize="medium")
    axes.margins(x=0.18)
    axes.set(xticks=[], ylim=(places - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
