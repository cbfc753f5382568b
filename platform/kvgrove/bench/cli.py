"""`kvgrove bench`."""

import importlib
import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import click
import msgspec

from kvgrove.bench import dedup, fair, intake, mixed, neighbour, sessions
from kvgrove.bench.admin import AdminClient
from kvgrove.bench.client import Target
from kvgrove.bench.driver import Run, alternate
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, gather
from kvgrove.bench.report import BenchReport, cpu_name, print_tables
from kvgrove.bench.summary import summarise
from kvgrove.bench.workloads import TENANTS, WORKLOADS, Script, warm_up
from kvgrove.errors import StartError
from kvgrove.settings import DEFAULT_MODEL
from kvgrove.system.machine import usable_cores
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules

DEFAULT_URL = "http://127.0.0.1:8000"

# They are in benchmarks/simulators, which the wheel leaves out.
_SIMULATORS = ("tree", "step", "drafts", "fleet")
_LONE_WORKLOADS = ("sessions", "mixed", "fair", "intake", "neighbour", "dedup", *_SIMULATORS)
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
    help="For chat and drafts: MT-Bench's question.jsonl.  [default: generated text]",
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
@click.option(
    "--traces",
    type=click.Path(exists=True, path_type=Path),
    help="For sessions: recorded sessions, as JSON lines.  [default: generated ones]",
)
@click.option(
    "--sessions",
    "session_count",
    type=click.IntRange(1, 1000),
    help="For sessions: how many run at once.  [default: 32, or 12 with --quick]",
)
@click.option(
    "--requests",
    "request_count",
    type=click.IntRange(1, 1000),
    help="For sessions: the requests of each.  [default: 24, or 12 with --quick]",
)
@click.option(
    "--shrink",
    type=click.IntRange(1, 4096),
    help="For sessions: recorded tokens for each one sent.  [default: 64, or 256 with --quick]",
)
@click.option(
    "--speedup",
    type=click.IntRange(1, 1_000_000),
    help="For sessions: what recorded pauses are divided by.  [default: 250]",
)
@click.option("--sample", type=int, help="For sessions: seeds the choice of them.  [default: 0]")
@click.option(
    "--session-tenants",
    type=click.IntRange(1, TENANTS),
    help="For sessions: how many tenants they are dealt to.  [default: 1]",
)
@click.option(
    "--working-set",
    "prints_working_set",
    is_flag=True,
    help="For sessions: print the working set in tokens, and send nothing.",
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
    traces: Path | None,
    session_count: int | None,
    request_count: int | None,
    shrink: int | None,
    speedup: int | None,
    sample: int | None,
    session_tenants: int | None,
    prints_working_set: bool,
    quick: bool,
    repeats: int,
    tenants: int,
    seed: int | None,
    timeout_seconds: int,
    as_json: bool,
) -> None:
    """Measure any OpenAI-compatible server.

    sessions runs alone. So do mixed, fair, intake, neighbour, dedup, tree, step, drafts and fleet,
    which need kvgrove. The last four need a checkout of its repository. With no workload named,
    all the others run.
    """
    seed = secrets.randbits(32) if seed is None else seed
    keys = [_checked_key("--api-key", key) for key in api_keys]
    admin_key = None if admin_key is None else _checked_key("--admin-key", admin_key)
    try:
        targets = _targets(url, named_urls, timeout_seconds)
        lone = _lone_workload(workloads, len(targets), admin_key)
        source = "generated"
        pending: Iterator[Run]
        if prints_working_set and lone != "sessions":
            raise click.UsageError("--working-set is an option of the workload sessions.")
        if lone == "sessions":
            shape = _shape(
                quick,
                sessions=session_count,
                requests=request_count,
                shrink=shrink,
                speedup=speedup,
                sample=sample,
                tenants=session_tenants,
            )
            recorded = sessions.choose(traces, shape)
            if prints_working_set:
                click.echo(sessions.working_set_tokens(sessions.script(recorded, shape, "")))
                return
            source = "generated" if traces is None else "agent traces"
            for target in targets:
                target.prepare(keys, admin_key, model)
            pending = sessions.measure(targets, recorded, shape, repeats, seed)
        elif lone == "fleet":
            targets = []
            pending = _simulator(lone).measure(quick, evictions * repeats, seed)
        elif lone == "drafts":
            targets = []
            ruler = Ruler(tokenizer)
            material = gather(ruler, data, questions)
            source = material.source
            pending = _simulator(lone).measure(material, ruler, quick)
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

    compared = [target.name for target in targets] if lone in (None, "sessions") else []
    report = BenchReport(
        cpu=cpu_name(),
        cores=usable_cores(),
        data=source,
        quick=quick,
        seed=seed,
        repeats=repeats,
        targets={target.name: {"url": target.url, "model": target.model} for target in targets},
        scenarios=summarise(runs, compared),
    )
    print_tables(report, stderr=as_json)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)).decode())


def _lone_workload(names: Sequence[str], targets: int, admin_key: str | None) -> str | None:
    if (name := next((each for each in names if each in _LONE_WORKLOADS), None)) is None:
        return None
    needs = "with --admin-key and one kvgrove server"
    met = targets == 1 and bool(admin_key)
    if name == "sessions":
        needs = "with no other workload"
        met = True
    elif name in _SIMULATORS:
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


def _shape(quick: bool, **options: int | None) -> sessions.Shape:
    given = {name: value for name, value in options.items() if value is not None}
    return replace(sessions.QUICK_SHAPE if quick else sessions.Shape(), **given)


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
