"""`python -m benchmarks.limits`: kvgrove and its peers, beside the machine's limits."""

import secrets
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click

from benchmarks.limits.machine import Machine, Peaks
from benchmarks.limits.roofline import Roofline, Speed, speeds_of
from benchmarks.suite.contestants import OURS, read_peers
from benchmarks.suite.servers import Servers
from kvgrove.bench.driver import Run, alternate
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, gather
from kvgrove.bench.report import cpu_name
from kvgrove.bench.workloads import WORKLOADS, Script, warm_up
from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from kvgrove.models.folder.hub import locate_model
from kvgrove.system.machine import usable_cores

_say = partial(click.echo, err=True)


@click.command()
@click.argument("model")
@click.argument("workloads", nargs=-1, type=click.Choice(["cold", "fanout", "agents"]))
@click.option("--quantization", type=click.Choice(["none", "int8", "int4"]), default="none")
@click.option("--kv-cache-dtype", type=click.Choice(["auto", "fp8", "int8"]), default="auto")
@click.option("--peer", "peer_flags", multiple=True, metavar="NAME=URL|COMMAND", help="A peer.")
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of tau-bench recordings.  [default: generated text]",
)
@click.option("--quick", is_flag=True, help="Use shorter prompts and replies.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, show_default=True)
def limits(
    model: str,
    workloads: tuple[str, ...],
    quantization: str,
    kv_cache_dtype: str,
    peer_flags: tuple[str, ...],
    data: Path | None,
    quick: bool,
    repeats: int,
) -> None:
    """Run the workloads named, or cold, and print each speed as a share of its limit."""
    flags = ["--device", "cpu", "--no-enable-speculation", "--quantization", quantization]
    flags += ["--kv-cache-dtype", kv_cache_dtype]
    try:
        peers = read_peers(None, peer_flags, [])
        folder = locate_model(model)
        roofline = Roofline(read_config(folder), quantization, kv_cache_dtype)
        ruler = Ruler(str(folder))
        script = partial(Script, gather(ruler, data, None), ruler, quick, secrets.randbits(32))
        scripts = [script(repeat) for repeat in range(repeats)]
        with tempfile.TemporaryDirectory() as scratch:
            machine = Machine(Path(scratch))
            servers = Servers(folder, peers, Path(scratch), _say, {OURS: flags})
            runs, samples = [], [machine.measure()]
            try:
                for run in _run(servers, [OURS, *peers], workloads or ("cold",), scripts):
                    _say(f"{run.scenario.name} on {run.target}: {run.seconds:.1f} s")
                    runs.append(run)
                    servers.settle()
                    if run.target == OURS:
                        samples.append(machine.measure())
            finally:
                servers.keep_only(())
    except (BenchError, StartError, OSError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(report(runs, samples, roofline))


def _run(
    servers: Servers, names: Sequence[str], workloads: Sequence[str], scripts: Sequence[Script]
) -> Iterator[Run]:
    ready = [servers.get(name) for name in names]
    for server in ready:
        server.target.prepare((), server.admin_key, None)
        server.target.chat(warm_up(scripts[0]))
    servers.settle()
    plan = [[each for name in workloads for each in WORKLOADS[name](s)] for s in scripts]
    return alternate(plan, [server.target for server in ready])


def report(runs: Sequence[Run], samples: Sequence[Peaks], roofline: Roofline) -> str:
    """Markdown. Speeds and peaks alike are medians, since a shared machine's peaks vary too."""
    by_peak = list(zip(*samples, strict=True))
    peaks = Peaks(*map(statistics.median, by_peak))
    lines = [f"{cpu_name()}, {usable_cores()} cores", ""]
    lines += ["| Peak, billions a second | Median | Range |", "|---|---|---|"]
    for name, median, values in zip(Peaks._fields, peaks, by_peak, strict=True):
        spread = f"{min(values) / 1e9:,.1f} to {max(values) / 1e9:,.1f}"
        lines.append(f"| {name.replace('_', ' ')} | {median / 1e9:,.1f} | {spread} |")

    speeds: dict[str, dict[str, list[Speed]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for name, speed in speeds_of(run, roofline, peaks).items():
            speeds[name][run.target].append(speed)
    peers = list(dict.fromkeys(run.target for run in runs if run.target != OURS))
    heads = ["Tokens a second", OURS, "Limit", "Share", *(f"{peer} (ratio)" for peer in peers)]
    lines += ["", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for name, by_target in speeds.items():
        rates = {t: statistics.median(s.measured for s in own) for t, own in by_target.items()}
        limit = statistics.median(speed.limit for speed in by_target[OURS])
        cells = [name, f"{rates[OURS]:,.1f}", f"{limit:,.1f}", f"{rates[OURS] / limit:.0%}"]
        cells += [f"{rates[peer]:,.1f} ({rates[OURS] / rates[peer]:.2f})" for peer in peers]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    # Leave as on Ctrl-C, which stops the servers.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    limits()
