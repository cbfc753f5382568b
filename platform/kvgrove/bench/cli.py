"""`kvgrove bench`."""

import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from kvgrove.bench import intake
from kvgrove.bench.client import Target
from kvgrove.bench.driver import Run, alternate
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, generate, read_tau_bench
from kvgrove.bench.report import Report, cpu_name, print_tables, usable_cores
from kvgrove.bench.summary import summarise
from kvgrove.bench.workloads import WORKLOADS, Script, warm_up
from kvgrove.errors import StartError
from kvgrove.settings import DEFAULT_MODEL

DEFAULT_URL = "http://127.0.0.1:8000"


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice([*WORKLOADS, "intake"]))
@click.option("--url", help=f"The server to measure.  [default: {DEFAULT_URL}]")
@click.option(
    "--target",
    "named_urls",
    multiple=True,
    metavar="NAME=URL",
    help="One of several servers. The first is compared with the best of the others.",
)
@click.option("--api-key", "api_keys", multiple=True, help="A key; repeat it for more tenants.")
@click.option("--admin-key", help="Creates three tenants on each kvgrove target.")
@click.option("--model", help="The model to ask for.  [default: the first that a target lists]")
@click.option(
    "--tokenizer",
    default=DEFAULT_MODEL,
    show_default=True,
    help="The folder or hub name of the tokenizer that sizes the prompts.",
)
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of tau-bench recordings.  [default: generated text]",
)
@click.option("--quick", is_flag=True, help="Use shorter prompts and replies.")
@click.option(
    "--repeats",
    type=click.IntRange(1, 1000),
    default=1,
    show_default=True,
    help="How often each target runs each workload.",
)
@click.option(
    "--tenants",
    type=click.IntRange(1, 1_000_000),
    default=10_000,
    show_default=True,
    help="For intake: how many to create on the first target.",
)
@click.option("--seed", type=int, help="Send an earlier run's prompts again.  [default: random]")
@click.option(
    "--timeout",
    "timeout_seconds",
    type=click.IntRange(1, 86_400),
    default=900,
    show_default=True,
    help="Seconds of silence after which a request fails.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and the tables to stderr.")
def bench(
    workloads: tuple[str, ...],
    url: str | None,
    named_urls: tuple[str, ...],
    api_keys: tuple[str, ...],
    admin_key: str | None,
    model: str | None,
    tokenizer: str,
    data: Path | None,
    quick: bool,
    repeats: int,
    tenants: int,
    seed: int | None,
    timeout_seconds: int,
    as_json: bool,
) -> None:
    """Measure any OpenAI-compatible server. With no workload named, all but intake run."""
    seed = secrets.randbits(32) if seed is None else seed
    keys = [_checked_key("--api-key", key) for key in api_keys]
    admin_key = None if admin_key is None else _checked_key("--admin-key", admin_key)
    try:
        targets = _targets(url, named_urls, timeout_seconds)
        if "intake" in workloads:
            if set(workloads) != {"intake"} or len(targets) != 2 or admin_key is None:
                raise click.UsageError(
                    "intake runs alone, with --admin-key and two kvgrove servers: "
                    "--target many=URL --target one=URL."
                )
            source = "generated"
            intake.populate(targets, admin_key, model, tenants)
            pending = intake.measure(targets, tenants, 50 if quick else 1000, repeats, seed)
        else:
            ruler = Ruler(tokenizer)
            material = generate(ruler) if data is None else read_tau_bench(data)
            source = material.source
            scripts = [Script(material, ruler, quick, seed, repeat) for repeat in range(repeats)]
            pending = _run_workloads(workloads, scripts, targets, keys, admin_key, model)
        runs = []
        for run in pending:
            click.echo(f"{run.scenario.name} on {run.target}: {run.seconds:.1f} s", err=True)
            runs.append(run)
    except (BenchError, StartError) as error:
        raise click.ClickException(str(error)) from error

    report = Report(
        cpu=cpu_name(),
        cores=usable_cores(),
        data=source,
        quick=quick,
        seed=seed,
        repeats=repeats,
        targets={target.name: {"url": target.url, "model": target.model} for target in targets},
        scenarios=summarise(runs, [target.name for target in targets]),
    )
    print_tables(report, stderr=as_json)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)).decode())


def _run_workloads(
    names: Sequence[str],
    scripts: Sequence[Script],
    targets: Sequence[Target],
    keys: Sequence[str],
    admin_key: str | None,
    model: str | None,
) -> Iterator[Run]:
    chosen = [WORKLOADS[name] for name in dict.fromkeys(names or WORKLOADS)]
    plan = [[each for workload in chosen for each in workload(script)] for script in scripts]
    for target in targets:
        target.prepare(keys, admin_key, model)
        target.chat(warm_up(scripts[0]))
    return alternate(plan, targets)


def _checked_key(flag: str, key: str) -> str:
    if not re.fullmatch(r"[ -~]+", key := key.strip()):
        raise click.UsageError(f"{flag} is empty or has characters that a header cannot carry.")
    return key


def _targets(url: str | None, named_urls: tuple[str, ...], timeout_seconds: int) -> list[Target]:
    if not named_urls:
        return [Target("server", DEFAULT_URL if url is None else url, timeout_seconds)]
    if url is not None:
        raise click.UsageError("Give either --url or --target, not both.")
    targets: dict[str, Target] = {}
    for entry in named_urls:
        name, _, address = entry.partition("=")
        if not name or not address:
            raise click.UsageError(f"--target takes NAME=URL, not {entry!r}.")
        if name in targets:
            raise click.UsageError(f"Two targets are named {name!r}.")
        targets[name] = Target(name, address, timeout_seconds)
    return list(targets.values())
