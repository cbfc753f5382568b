"""`kvgrove plan`: estimates for a model on GPUs. It needs no GPU, no server and no weights."""

import math
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec import Struct, structs

from kvgrove.cli.display import literal, show, table
from kvgrove.cli.options import setting_options
from kvgrove.errors import StartError
from kvgrove.models.config import ModelConfig, read_config, read_config_file
from kvgrove.planning.costs import GIB, Costs
from kvgrove.planning.estimate import Estimates, Traffic, estimate
from kvgrove.planning.gpus import GPU, GPUS, PCIE_4_GB_PER_SECOND
from kvgrove.planning.rates import Rates, read_rates
from kvgrove.planning.shortfalls import obstacles, shortfalls
from kvgrove.settings import CONFIG_VARIABLE, SETTING_FIELDS, Settings, flag_name, load_settings

_MEMORY_SETTINGS = (
    *("dtype", "quantization", "tensor_parallel_size", "kv_cache_dtype", "kv_cache_tokens"),
    *("gpu_memory_utilization", "block_size", "max_model_len", "enable_chunked_prefill"),
)
_HOST_SETTINGS = ("enforce_eager", "async_scheduling")
_LIMITS = ("max_num_batched_tokens", "max_num_seqs")
_GPU_FIGURES = ("memory_gib", "gb_per_second", "tflops", "link_gb_per_second")
_MAX_CONFIG_BYTES = 2**20


class Report(Struct, kw_only=True):
    note: str
    model: str
    dtype: str
    quantized_as: tuple[str, ...]  # the formats of the checkpoint's quantised layers
    kv_cache_dtype: str
    tensor_parallel_size: int
    gpu: GPU
    rates: Rates
    traffic: Traffic
    estimates: Estimates
    warnings: list[str]
    serve_command: str | None  # None if the server would not start


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def _tokens(value: object) -> int:
    """As the server's settings spell them."""
    (setting,) = (each for each in SETTING_FIELDS if each.name == "max_model_len")
    with suppress(ValueError):
        if tokens := setting.metadata["kind"].parse(str(value)):
            return int(tokens)
    raise click.BadParameter(f"{value!r} is not a count like 8192 or 8K.")


def _option(
    flag: str, text: str, default: float | None = None, kind: Callable[..., Any] | None = None
) -> Callable[[Any], Any]:
    text += "" if default is None else f" Default: {default}."
    metavar = "TOKENS" if kind is _tokens else "X"
    kind = kind or _Number(0.001, 10**6)
    return click.option(flag, type=kind, default=default, metavar=metavar, help=text)


@click.command(params=setting_options({"model", *_MEMORY_SETTINGS, *_HOST_SETTINGS, *_LIMITS}))
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option(
    "--config", metavar="FILE", help=f"A file of settings for `serve`. Default: ${CONFIG_VARIABLE}."
)
@click.option(
    "--gpu",
    "--device",
    "gpu_name",
    type=click.Choice(list(GPUS), case_sensitive=False),
    help="The kind of GPU. The next four options describe another, or correct this one.",
)
@_option("--gpu-memory-gib", "A GPU's memory.")
@_option("--gpu-gb-per-second", "Its memory's bandwidth.")
@_option("--gpu-tflops", "Its rate for dense 16-bit products.")
@_option(
    "--gpu-link-gb-per-second",
    f"Its link to the others, one way. Without --gpu, {PCIE_4_GB_PER_SECOND}.",
)
@click.option("--rates", metavar="FILE", help="Speeds that `make gpu-check` has measured.")
@_option("--peak-qps", "Requests a second at the peak.")
@_option("--prompt-tokens", "The mean prompt, cached part included.", 2048, _tokens)
@_option("--p99-output-tokens", "The length that 99% of replies stay under.", 512, _tokens)
@_option("--session-tokens", "A session's context. Default: prompt and output.", None, _tokens)
@_option("--cache-hit-rate", "The share of prompt tokens found cached.", 0, _Number(0, 1))
@_option("--decode-rate", "Tokens a second for one sequence. Default: an estimate.")
@_option("--target-itl-ms", "The longest wait between two tokens, which sets the chunk size.", 100)
@_option("--target-ttft-ms", "Warn if the first token would take longer.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(
    model_argument: str | None,
    config: str | None,
    gpu_name: str | None,
    rates: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Estimate what fits on GPUs, and the limits to serve with.

    MODEL is a folder, a config.json or a name on the hub, of which only the config is fetched.
    A limit that is given, here or in the file, is kept and checked.
    """
    gpu = _gpu(gpu_name, {name: given.pop(f"gpu_{name}") for name in _GPU_FIGURES})
    if given["session_tokens"] is None:
        given["session_tokens"] = given["prompt_tokens"] + given["p99_output_tokens"]
    traffic = Traffic(**{name: given.pop(name) for name in Traffic.__struct_fields__})
    flags = {name: value for name, value in given.items() if value is not None}
    if model_argument is not None and flags.setdefault("model", model_argument) != model_argument:
        raise click.UsageError(f"Two models were given: {model_argument} and {flags['model']}.")
    try:
        settings = load_settings(flags, os.environ, config)
        model_config, served_model = _read_model(settings.model)
        costs = Costs(model_config, settings, gpu, None if rates is None else read_rates(rates))
        estimates = estimate(model_config, settings, costs, gpu, traffic)
    except StartError as error:
        raise click.ClickException(str(error)) from None
    fatal = list(obstacles(settings, gpu, costs.layout, estimates))
    report = Report(
        note=_note(costs.rates),
        model=settings.model,
        dtype=costs.dtype,
        quantized_as=model_config.quantization.names,
        kv_cache_dtype=costs.dtype
        if settings.kv_cache_dtype == "auto"
        else settings.kv_cache_dtype,
        tensor_parallel_size=settings.tensor_parallel_size,
        gpu=gpu,
        rates=costs.rates,
        traffic=traffic,
        estimates=estimates,
        warnings=fatal or list(shortfalls(model_config, settings, traffic, estimates)),
        serve_command=None if fatal else _serve_command(served_model, config, settings, estimates),
    )
    show(as_json, msgspec.to_builtins(report), "\n\n".join(_sections(report, settings)))


def _note(rates: Rates) -> str:
    speeds = "the GPU's data sheet"
    if (card := rates.measured_on) is not None:
        speeds = f"rates that were measured ({card if card.isprintable() else literal(card)})"
    return f"Every figure is an estimate, from the model's config and {speeds}."


def _gpu(name: str | None, figures: dict[str, float | None]) -> GPU:
    stated: dict[str, Any] = {key: value for key, value in figures.items() if value is not None}
    if name is not None:
        return structs.replace(GPUS[name], **stated)
    if missing := [flag_name(f"gpu_{key}") for key in _GPU_FIGURES[:3] if key not in stated]:
        raise click.UsageError(
            f"Name a GPU with --gpu ({', '.join(GPUS)}), or describe it with {', '.join(missing)}."
        )
    return GPU("custom", **stated)


def _read_model(model: str) -> tuple[ModelConfig, str]:
    """The config, and what `serve` would call the model."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return read_config(path), str(path)
    if os.path.isfile(path):
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise StartError(f"{model} is too large for a config. Give the model's config.json.")
        return read_config_file(path), str(path.parent) if path.name == "config.json" else "MODEL"
    if path.suffix == ".json":
        raise StartError(f"There is no file {model}.")

    from kvgrove.models.folder.hub import fetch_config

    return read_config_file(fetch_config(model)), model


def _serve_command(model: str, config: str | None, settings: Settings, estimates: Estimates) -> str:
    words = ["kvgrove", "serve"]
    if settings.source("model") != "file" or model != settings.model:
        words += ["--model", model] if model.startswith("-") else [model]
    if config:
        words += ["--config", config]
    for name in (*_MEMORY_SETTINGS, *_HOST_SETTINGS):
        if settings.source(name) not in ("flag", "variable"):
            continue
        if isinstance(value := getattr(settings, name), bool):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), str(value or "auto")]
    for name in _LIMITS:
        if settings.source(name) != "file" or getattr(settings, name) is None:
            words += [flag_name(name), str(getattr(estimates, name))]
    return shlex.join(words)


def _sections(report: Report, settings: Settings) -> Iterator[str]:
    gpu, traffic, estimates = report.gpu, report.traffic, report.estimates
    model = report.model if report.model.isprintable() else literal(report.model)
    parameters = f"{estimates.parameters / 1e9:,.2f} billion parameters"
    if estimates.active_parameters < estimates.parameters:
        parameters += f" ({estimates.active_parameters / 1e9:,.2f} active)"
    names = (*report.quantized_as, settings.quantization, report.dtype)
    formats = " and ".join(name for name in names if name != "none")
    yield (
        f"{model}: {parameters} in {formats}, KV in {report.kv_cache_dtype}\n"
        f"{report.tensor_parallel_size} x {gpu.name}: {gpu.memory_gib:g} GiB, "
        f"{gpu.gb_per_second:,g} GB/s and {gpu.tflops:,g} TFLOPS each\n{report.note}"
    )

    def gib(name: str, count: int, remark: str = "") -> list[str]:
        return [name, f"{count / GIB:,.2f} GiB", remark]

    rows = [
        ["", "ESTIMATE", ""],
        gib("Weights", estimates.weight_bytes, "on each GPU"),
        gib("Working memory", estimates.working_bytes, "on each GPU"),
        gib(
            "KV pool",
            estimates.kv_bytes,
            f"on each GPU, at {estimates.kv_bytes_per_token:,} bytes a token",
        ),
        ["Tokens that fit", f"{estimates.capacity_tokens:,}", ""],
        *_state_rows(estimates),
        [
            "Sessions that fit",
            f"{estimates.sessions:,}",
            f"of {traffic.session_tokens:,} tokens, sharing none",
        ],
    ]
    yield table([*rows, *(_limit_rows(report, settings) if report.serve_command else ())])
    yield from (f"Warning: {warning}" for warning in report.warnings)
    if report.serve_command:
        yield (
            report.serve_command
            if report.serve_command.isprintable()
            else literal(report.serve_command)
        )


def _state_rows(estimates: Estimates) -> Iterator[list[str]]:
    if window_tokens := estimates.freed_window_tokens:
        yield ["Window", f"{window_tokens:,}", "tokens; window layers free the KV behind it"]
    if estimates.snapshot_bytes:
        yield [
            "State",
            f"{estimates.snapshot_bytes / 2**20:,.1f} MiB",
            f"on each GPU, or {estimates.snapshot_tokens:,} tokens, for each sequence and snapshot",
        ]


def _limit_rows(report: Report, settings: Settings) -> Iterator[list[str]]:
    traffic, estimates = report.traffic, report.estimates
    rate = f"{estimates.decode_rate:,.1f}"
    origin = "as given" if traffic.decode_rate else "at the peak" if traffic.peak_qps else "alone"
    if not traffic.decode_rate and (estimates.load or 0) > 1:
        origin = "assumed: the replica cannot keep up"
    yield ["Decode rate", rate, f"tokens/s for one sequence, {origin}"]
    if traffic.peak_qps is not None:
        formula = f"{traffic.peak_qps:g} QPS x {traffic.p99_output_tokens:,} tokens / {rate}"
        yield ["Sequences at the peak", f"{estimates.needed_sequences:,}", formula]
    reason = "" if traffic.peak_qps else "the default; --peak-qps sizes it"
    yield [
        "max_num_seqs",
        f"{estimates.max_num_seqs:,}",
        "as given" if settings.max_num_seqs else reason,
    ]
    reason = "as given" if settings.max_num_batched_tokens else f"for {traffic.target_itl_ms:g} ms"
    yield [
        "max_num_batched_tokens",
        f"{estimates.max_num_batched_tokens:,}",
        f"the chunk size, {reason}",
    ]
    yield ["Full step", f"{estimates.full_step_ms:,.0f} ms", ""]
    yield ["Host time", f"{estimates.host_step_ms:,.1f} ms", "for a step that only decodes"]
    prompt = f"{traffic.prompt_tokens:,} prompt tokens, {traffic.cache_hit_rate:.0%} cached"
    yield ["First token", f"{estimates.ttft_ms:,.0f} ms", f"{prompt}, no queue"]
