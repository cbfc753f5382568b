"""`python -m benchmarks.suite`, which `make bench` runs."""

import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click

from benchmarks.suite.contestants import Peer, read_peers
from benchmarks.suite.page import read_page, targets_table, write_page
from benchmarks.suite.result import Entrant, Measurement, Result, read_result, write_result
from benchmarks.suite.rows import ROWS
from benchmarks.suite.servers import Servers
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, gather
from kvgrove.bench.report import cpu_name
from kvgrove.bench.summary import summarise
from kvgrove.bench.workloads import Script
from kvgrove.errors import StartError
from kvgrove.models.folder.hub import locate_model
from kvgrove.settings import DEFAULT_MODEL
from kvgrove.system.machine import usable_cores

_PAGE, _RESULT = "performance.md", "performance.json"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_say = partial(click.echo, err=True)


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="What kvgrove serves.")
@click.option("--peers", "peers_file", type=_FILE, help="A TOML file with a table for each peer.")
@click.option("--peer", "peer_flags", multiple=True, metavar="NAME=URL|COMMAND", help="A peer.")
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of tau-bench recordings.  [default: generated text]",
)
@click.option("--questions", type=_FILE, help="MT-Bench's questions.  [default: generated text]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where page, result and plots go.  [default: docs, or build/bench with --quick]",
)
@click.option("--resume", is_flag=True, help="Skip the rows that the result already has.")
@click.option("--quick", is_flag=True, help="Use shorter prompts and replies.")
@click.option("--repeats", type=click.IntRange(1, 1000), help="[default: each row's own]")
@click.option("--seed", type=int, help="Send an earlier run's prompts again.  [default: random]")
def suite(
    rows: tuple[str, ...],
    model: str,
    peers_file: Path | None,
    peer_flags: tuple[str, ...],
    data: Path | None,
    questions: Path | None,
    out: Path | None,
    resume: bool,
    quick: bool,
    repeats: int | None,
    seed: int | None,
) -> None:
    """Measure the rows named, or all, and merge them into the performance page."""
    if find_spec("matplotlib") is None:
        raise click.ClickException("The plots need matplotlib: pip install matplotlib")
    out = out or Path("build/bench" if quick else "docs")
    seed = secrets.randbits(32) if seed is None else seed
    try:
        peers = read_peers(peers_file, peer_flags, [n for n, row in ROWS.items() if row.has_peers])
        read_page(out / _PAGE)
        result = read_result(out / _RESULT)
        folder = locate_model(model)
        ruler = Ruler(str(folder))
        script = partial(Script, gather(ruler, data, questions), ruler, quick, seed)
        out.mkdir(parents=True, exist_ok=True)
        _publish(out, result)
    except (BenchError, StartError, OSError) as error:
        raise click.ClickException(str(error)) from error

    pending = [name for name in ROWS if name in (rows or ROWS) and not (resume and name in result)]
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        servers = Servers(folder, peers, Path(scratch), _say)
        try:
            for index, name in enumerate(pending):
                later = pending[index:]
                servers.keep_only({c for n in later for c in ROWS[n].contestants(n, peers)})
                scripts = [script(repeat) for repeat in range(repeats or ROWS[name].repeats)]
                try:
                    measured = _measure(name, servers, peers, scripts, model)
                except BenchError as error:
                    _say(f"{name} failed: {error}")
                    failed.append(name)
                    continue
                result[name] = measured
                _publish(out, result)
        finally:
            servers.keep_only(())
    click.echo(targets_table(result))
    if failed:
        raise click.ClickException(f"These rows failed, and are as they were: {', '.join(failed)}")


def _measure(
    name: str, servers: Servers, peers: Mapping[str, Peer], scripts: Sequence[Script], model: str
) -> Measurement:
    contestants = ROWS[name].contestants(name, peers)
    runs = []
    busy = servers.settle()
    for run in ROWS[name].measure(servers, contestants, scripts):
        _say(f"{run.scenario.name} on {run.target}: {run.seconds:.1f} s")
        runs.append(run)
        busy |= servers.settle()
    summaries = summarise(runs, [])
    return Measurement(
        day=datetime.now(UTC).date().isoformat(),
        cpu=cpu_name(),
        cores=usable_cores(),
        model=servers.model.name if os.path.isdir(os.path.expanduser(model)) else model,
        data=scripts[0].material.source,
        quick=scripts[0].quick,
        seed=scripts[0].seed,
        repeats=len(scripts),
        peers={
            name: Entrant(peer.about, peer.int8, peer.int4)
            for name, peer in peers.items()
            if name in contestants
        },
        busy_while_idle=sorted(busy),
        figures={scenario: each.figures for scenario, each in summaries.items()},
        each_repeat={scenario: each.repeats for scenario, each in summaries.items()},
    )


def _publish(out: Path, result: Result) -> None:
    from benchmarks.suite.plots import write_plots

    if ordered := {name: result[name] for name in ROWS if name in result}:
        write_result(out / _RESULT, ordered)
        write_page(out / _PAGE, ordered, write_plots(out, ordered))


if __name__ == "__main__":
    # Leave as on Ctrl-C, which stops the servers.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    suite()
