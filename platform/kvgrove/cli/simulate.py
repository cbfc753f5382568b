"""`kvgrove simulate`: what-if on a trace in a file. It needs no server and no model."""

from collections.abc import Iterator
from typing import IO

import click
import msgspec
from msgspec import UNSET, structs

from kvgrove.cli.display import literal, show, table
from kvgrove.errors import StartError
from kvgrove.simulation import report
from kvgrove.simulation.answer import HitRates, Question, Simulation
from kvgrove.simulation.optimal import OPTIMAL
from kvgrove.simulation.traces.files import read_trace
from kvgrove.simulation.traces.lines import numbered_lines
from kvgrove.simulation.traces.mooncake import BLOCK_TOKENS
from kvgrove.simulation.traces.server import MOST_REPLICAS, MOST_TOKENS
from kvgrove.simulation.traces.setting import UNLIMITED, Setting, TenantSetting
from kvgrove.simulation.traces.trace import Trace, TraceError
from kvgrove.system.tomlfile import as_text
from kvgrove.system.validation import FieldError, convert, nearest
from kvgrove_radix.policies import POLICIES

_MAX_SETTING_BYTES = 2**20
_FIELDS = TenantSetting.__struct_fields__
_COLUMNS = {
    "hit_rate_observed": "OBSERVED",
    "hit_rate_now": "NOW",
    "hit_rate": "HIT RATE",
    "hit_rate_optimal": "OPTIMAL",
}


@click.command()
@click.argument("file", metavar="TRACE", type=click.File("rb"))
@click.option(
    "--capacity-tokens",
    type=click.IntRange(1, 2**53),
    metavar="N",
    help="Each replica's pool. Default: that of the server that exported the trace.",
)
@click.option(
    "--host-cache-tokens",
    type=click.IntRange(0, MOST_TOKENS),
    metavar="N",
    help="The size of each replica's host tier. Default: that server's, or else 0.",
)
@click.option(
    "--disk-cache-tokens",
    type=click.IntRange(0, MOST_TOKENS),
    metavar="N",
    help="The size of each replica's disk tier. Default: that server's, or else 0.",
)
@click.option(
    "--replicas",
    type=click.IntRange(1, MOST_REPLICAS),
    metavar="N",
    help="How many replicas the router chooses from. Default: that server's, or else 1.",
)
@click.option(
    "--policy",
    type=click.Choice([*POLICIES, OPTIMAL]),
    help="Default: that of the server that exported the trace, or else elastic.",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="TENANT.FIELD=VALUE",
    help=f"Change one of {', '.join(_FIELDS)}. Repeat it for several. The tenant * is every one.",
)
@click.option(
    "--setting",
    "setting_file",
    type=click.File("rb"),
    metavar="FILE",
    help="Changes as JSON, in the shape of PATCH /admin/cache. --policy and --set come after it.",
)
@click.option(
    "--block-size",
    type=click.IntRange(1, 2**20),
    metavar="N",
    help=f"Tokens for each hash id of a Mooncake-format file. Default: {BLOCK_TOKENS}.",
)
@click.option("--ceiling", is_flag=True, help="Add the optimal rule's hit rates.")
@click.option("--curve", is_flag=True, help="Add hit rates at 1/4 to 4 times the pool's size.")
@click.option("--recommend", is_flag=True, help="Look for a better setting: up to 20 replays.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def simulate(
    file: IO[bytes],
    capacity_tokens: int | None,
    policy: str | None,
    assignments: tuple[str, ...],
    setting_file: IO[bytes] | None,
    block_size: int | None,
    ceiling: bool,
    curve: bool,
    recommend: bool,
    as_json: bool,
    **sizes: int | None,
) -> None:
    """Replay a trace under other cache settings, and print hit rates and prefill amplification.

    TRACE is an export of GET /admin/cache/trace or a Mooncake-format file; - is standard input.
    """
    setting = _read_setting(setting_file) if setting_file else Setting()
    try:
        trace = read_trace(numbered_lines(file), block_size or BLOCK_TOKENS)
    except (TraceError, OSError) as error:
        name = literal(click.format_filename(getattr(file, "name", "-")))
        raise click.ClickException(f"Cannot read {name}: {_printable(str(error))}.") from None
    if block_size not in (None, trace.page_tokens):
        raise click.UsageError(
            f"--block-size is for Mooncake-format files. This trace has pages of "
            f"{trace.page_tokens} tokens."
        )
    if not (capacity_tokens := capacity_tokens or trace.capacity_tokens):
        raise click.UsageError(
            "The trace does not say how large the pool is: give --capacity-tokens."
        )
    if policy and policy != OPTIMAL:
        setting = structs.replace(setting, policy=policy)
    given_sizes = {name: size for name, size in sizes.items() if size is not None}
    question = Question(
        capacity_tokens=capacity_tokens,
        setting=_with_assignments(setting, assignments, trace),
        server=structs.replace(trace.server, **given_sizes),
        optimal=policy == OPTIMAL,
        ceiling=ceiling,
        curve=curve,
        recommendation=recommend,
    )
    result = report.simulate(trace, question)
    show(as_json, msgspec.to_builtins(result), "\n\n".join(_sections(result)))


def _read_setting(file: IO[bytes]) -> Setting:
    if len(data := file.read(_MAX_SETTING_BYTES + 1)) > _MAX_SETTING_BYTES:
        raise click.BadParameter(f"it may have {_MAX_SETTING_BYTES} bytes.", param_hint="--setting")
    try:
        return convert(msgspec.json.decode(as_text(data, "The file")), Setting)
    except (StartError, FieldError, msgspec.DecodeError, RecursionError) as error:
        raise click.BadParameter(_printable(str(error)), param_hint="--setting") from None


def _with_assignments(setting: Setting, assignments: tuple[str, ...], trace: Trace) -> Setting:
    known = {request.tenant for request in trace.requests if request.tenant}
    known |= trace.rules.shares.keys()
    tenants = dict(setting.tenants)
    for assignment in assignments:
        target, _, text = assignment.rpartition("=")
        name, _, field = target.rpartition(".")
        if not name or field not in _FIELDS:
            raise click.BadParameter(
                f"{literal(assignment)} is not TENANT.FIELD=VALUE. The fields are "
                f"{', '.join(_FIELDS)}.",
                param_hint="--set",
            )
        try:
            value = (
                text if text == UNLIMITED else msgspec.json.decode(text.encode(errors="replace"))
            )
            change = msgspec.convert({field: value}, TenantSetting)
        except (msgspec.DecodeError, RecursionError) as error:
            problem = error if isinstance(error, msgspec.ValidationError) else "Expected a number"
            message = f"{literal(assignment)}: {_printable(str(problem))}."
            raise click.BadParameter(message, param_hint="--set") from None
        for each in known if name == "*" else [name]:
            before = tenants.get(each, TenantSetting())
            tenants[each] = structs.replace(before, **{field: getattr(change, field)})
    for name in sorted(tenants.keys() - known):
        match = nearest(name, known, cutoff=0)
        advice = f" The nearest is {literal(match)}." if match else ""
        raise click.UsageError(f"The trace has no tenant named {literal(name)}.{advice}")
    return structs.replace(setting, tenants=tenants)


def _sections(result: Simulation) -> Iterator[str]:
    yield f"Policy {result.policy}, {_memory(result)}:"
    columns = {key: title for key, title in _COLUMNS.items() if getattr(result, key) is not UNSET}

    def row(name: str, rates: HitRates) -> list[str]:
        counts = f"{rates.requests:,}", f"{rates.prompt_tokens:,}"
        hit_rates = (f"{getattr(rates, key):.2%}" for key in columns)
        return [name, *counts, *hit_rates, f"{rates.prefill_amplification:.2f}"]

    rows = [row(_printable(name), rates) for name, rates in result.tenants.items()]
    if len(rows) != 1:
        rows.append(row("(all)", result))
    yield table(
        [["TENANT", "REQUESTS", "PROMPT TOKENS", *columns.values(), "AMPLIFICATION"], *rows]
    )
    if result.curve is not UNSET:
        points = [
            [
                f"{each.capacity_tokens:,}",
                f"{each.hit_rate:.2%}",
                f"{each.prefill_amplification:.2f}",
            ]
            for each in result.curve
        ]
        yield table([["POOL TOKENS", "HIT RATE", "AMPLIFICATION"], *points])
    if (advice := result.recommendation) is not UNSET:
        if advice.setting == Setting():
            yield "No better setting was found."
        else:
            body = literal(msgspec.to_builtins(advice.setting))
            yield f"Recommended, for PATCH /admin/cache: {body}"
            rates = [*advice.tenants.items(), ("(all)", advice.hit_rate)]
            yield table(
                [["TENANT", "HIT RATE"], *([_printable(n), f"{rate:.2%}"] for n, rate in rates)]
            )
        yield f"Aim: {advice.aim}"
    yield from result.notes


def _memory(result: Simulation) -> str:
    words = f"in a pool of {result.capacity_tokens:,} tokens"
    if result.host_cache_tokens:
        words += f", with {result.host_cache_tokens:,} in host memory"
    if result.disk_cache_tokens:
        words += f", with {result.disk_cache_tokens:,} on disk"
    if result.replicas > 1:
        words += f", on each of {result.replicas} replicas"
    return words


def _printable(text: str) -> str:
    """A file's own words, made safe for a terminal."""
    return text[:500] if text.isprintable() else literal(text[:500])
