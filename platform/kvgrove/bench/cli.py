"""`kvgrove bench`."""

import importlib
import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import click
import msgspec

from kvgrove.bench import dedup, fair, intake, mixed, neighbour
from kvgrove.bench.admin import AdminClient
from kvgrove.bench.client import Target
from kvgrove.bench.driver import Run, alternate
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, gather
from kvgrove.bench.report import BenchReport, cpu_name, print_tables
from kvgrove.bench.summary import summarise
from kvgrove.bench.workloads import WORKLOADS, Script, warm_up
from kvgrove.errors import StartError
from kvgrove.settings import DEFAULT_MODEL
from kvgrove.system.machine import usable_cores
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules

DEFAULT_URL = "http://127.0.0.1:8000"

# They are in benchmarks/simulators, which the wheel leaves out.
_SIMULATORS = ("tree", "step", "fleet")
_LONE_WORKLOADS = ("mixed", "fair", "intake", "neighbour", "dedup", *_SIMULATORS)
_CHECKOUT = Path(__file__).parents[3]


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice([*WORKLOADS, *_LONE_WORKLOADS]))
@click.option("--url", help=f"The server to measure.  [default: {DEFAULT_URL}]")
@click.option(
    "--target",
    "named_urls",
    multiple=True,
    metavar="NAME=URL",
    help="One of several servers. The first is compared with the best of the others.",
)
@click.option("--api-key", "api_keys", multiple=True, help="A key; repeat it for more tenants.")
@click.option("--admin-key", help="Creates the tenants on each kvgrove target.")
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
@click.option(
    "--questions",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For chat: MT-Bench's question.jsonl.  [default: generated text]",
)
@click.option(
    "--weight",
    "weights",
    type=click.FloatRange(0.001, 1_000_000),
    multiple=True,
    default=neighbour.DEFAULT_WEIGHTS,
    show_default=True,
    help="For neighbour: the quiet tenant's weight under weighted_lru. Repeat it for several.",
)
@click.option(
    "--recompute-fraction",
    "fractions",
    type=click.FloatRange(0, 1),
    multiple=True,
    help="For dedup: a blend_recompute_fraction. Repeat it for several.  [default: a tenant's]",
)
@click.option(
    "--eviction-policy",
    "evictions",
    type=click.Choice(list(POLICIES)),
    multiple=True,
    default=[Rules().policy],
    show_default=True,
    help="For fleet: every replica's. Repeat it for several.",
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
    questions: Path | None,
    weights: tuple[float, ...],
    fractions: tuple[float, ...],
    evictions: tuple[str, ...],
    quick: bool,
    repeats: int,
    tenants: int,
    seed: int | None,
    timeout_seconds: int,
    as_json: bool,
) -> None:
    """Measure any OpenAI-compatible server.

    mixed, fair, intake, neighbour, dedup, tree, step and fleet need kvgrove, and each runs alone.
    tree, step and fleet need a checkout of its repository. With no workload named, all the
    others run.
    """
    seed = secrets.randbits(32) if seed is None else seed
    keys = [_checked_key("--api-key", key) for key in api_keys]
    admin_key = None if admin_key is None else _checked_key("--admin-key", admin_key)
    try:
        targets = _targets(url, named_urls, timeout_seconds)
        lone = _lone_workload(workloads, len(targets), admin_key)
        source = "generated"
        pending: Iterator[Run]
        if lone == "fleet":
            targets = []
            pending = _simulator(lone).measure(quick, evictions * repeats, seed)
        elif lone in _SIMULATORS:
            targets = []
            pending = _simulator(lone).measure(quick, repeats, seed)
        elif lone == "intake" and admin_key:
            intake.populate(targets, admin_key, model, tenants)
            pending = intake.measure(targets, tenants, 50 if quick else 1000, repeats, seed)
        else:
            ruler = Ruler(tokenizer)
            material = gather(ruler, data, questions)
            source = material.source
            scripts = [Script(material, ruler, quick, seed, repeat) for repeat in range(repeats)]
            if lone == "mixed" and admin_key:
                itl_seconds = AdminClient(targets[0], admin_key).target_itl_seconds()
                _prepare(targets, scripts[0], keys, admin_key, model)
                pending = mixed.measure(targets, scripts, itl_seconds)
            elif lone and admin_key:
                server = (targets[0], AdminClient(targets[0], admin_key), model, scripts)
                if lone == "dedup":
                    pending = dedup.measure(*server, fractions)
                elif lone == "fair":
                    pending = fair.measure(*server)
                else:
                    pending = neighbour.measure(*server, weights, partial(click.echo, err=True))
            else:
                pending = _run_workloads(workloads, scripts, targets, keys, admin_key, model)
        runs = []
        for run in pending:
            click.echo(f"{run.scenario.name} on {run.target}: {run.seconds:.1f} s", err=True)
            runs.append(run)
    except (BenchError, StartError) as error:
        raise click.ClickException(str(error)) from error

    report = BenchReport(
        cpu=cpu_name(),
        cores=usable_cores(),
        data=source,
        quick=quick,
        seed=seed,
        repeats=repeats,
        targets={target.name: {"url": target.url, "model": target.model} for target in targets},
        scenarios=summarise(runs, [] if lone else [target.name for target in targets]),
    )
    print_tables(report, stderr=as_json)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)).decode())


def _lone_workload(names: Sequence[str], targets: int, admin_key: str | None) -> str | None:
    if (name := next((each for each in names if each in _LONE_WORKLOADS), None)) is None:
        return None
    needs = "with --admin-key and one kvgrove server"
    met = targets == 1 and bool(admin_key)
    if name in _SIMULATORS:
        needs = "and needs no server"
        met = True
    elif name == "mixed":
        needs = "with --admin-key and a kvgrove server as the first target"
        met = bool(admin_key)
    elif name == "intake":
        needs = "with --admin-key and two kvgrove servers: --target many=URL --target one=URL"
        met = targets == 2 and bool(admin_key)
    if set(names) != {name} or not met:
        raise click.UsageError(f"{name} runs alone, {needs}.")
    return name


def _simulator(name: str) -> ModuleType:
    if not (_CHECKOUT / "benchmarks" / "simulators" / f"{name}.py").is_file():
        raise BenchError(
            f"`kvgrove bench {name}` needs kvgrove's repository, and this is an installed package. "
            "Clone the repository, run `pip install --editable .` in it, and try again."
        )
    sys.path.insert(0, str(_CHECKOUT))
    return importlib.import_module(f"benchmarks.simulators.{name}")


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
    _prepare(targets, scripts[0], keys, admin_key, model)
    return alternate(plan, targets)


def _prepare(
    targets: Sequence[Target],
    script: Script,
    keys: Sequence[str],
    admin_key: str | None,
    model: str | None,
) -> None:
    for target in targets:
        target.prepare(keys, admin_key, model)
        target.chat(warm_up(script))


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
