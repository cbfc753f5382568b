"""The server's settings. Each is declared once, for its flag, its variable and its file key.

Every source hands over text, so one click type per setting decides what is valid for all three.
"""

# ruff: noqa: RUF009 (_setting returns a dataclass field)

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, get_args

import click

from kvgrove.errors import StartError
from kvgrove.models.sharding import MAX_RANKS
from kvgrove.protocol import (
    DType,
    EngineSettings,
    GenerationConfig,
    Kernels,
    KVType,
    Quantization,
    SchedulingPolicy,
)
from kvgrove.system.logs import LogFormat
from kvgrove.system.tomlfile import read_toml
from kvgrove.system.validation import nearest
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONFIG_VARIABLE = "KVGROVE_CONFIG"
ADMIN_KEY_VARIABLE = "KVGROVE_ADMIN_KEY"
MASTER_KEY_VARIABLE = "KVGROVE_MASTER_KEY"
URL_VARIABLE = "KVGROVE_URL"

Source = Literal["default", "file", "variable", "flag"]

_MAX_COUNT = 2**31 - 1
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """A type that click lacks. `parse` raises ValueError for text that is not `expected`."""

    def __init__(self, metavar: str, expected: str, parse: Callable[[str], Any]) -> None:
        self.name = metavar
        self.expected = expected
        self.parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value)
        except ValueError:
            shown = "It" if self is _DATABASE_URL else f"{value!r:.200}"  # it holds a password
            self.fail(f"{shown} is not {self.expected}.")


class _Number(click.FloatRange):
    """click's range of floats, which by itself lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.")
        return number


class _Choice(click.Choice[str]):
    """A choice in any case, which also takes vLLM's other names for its values."""

    def __init__(self, *names: str, **aliases: str) -> None:
        super().__init__(names)
        self._aliases = aliases

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        name = value.strip().lower()
        return super().convert(self._aliases.get(name, name), param, ctx)


def _matching(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text.strip(), re.DOTALL):
        return match
    raise ValueError(text)


def _pattern(metavar: str, expected: str, pattern: str = r"[^\x00-\x1f]+") -> _Parsed:
    return _Parsed(metavar, expected, lambda text: _matching(pattern, text)[0])


def _parse_tokens(text: str) -> int | None:
    if text.strip().lower() in ("auto", "-1"):
        return None
    digits, unit = _matching(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?)([kKmM]?)", text).groups()
    tokens = Decimal(digits) * _UNITS[unit]
    if not 1 <= tokens <= _MAX_COUNT or tokens % 1:
        raise ValueError(text)
    return int(tokens)


def _parse_template(text: str) -> str:
    # White space around a template's own text is part of the prompt; around a path it is a slip.
    return text if "{" in text else _matching(r"[^\x00]+", text)[0]


def _parse_path(text: str) -> Path:
    try:
        return Path(_matching(r"[^\x00-\x1f]+", text)[0]).expanduser()
    except RuntimeError as error:
        raise ValueError(text) from error


def _parse_ray_address(text: str) -> str:
    match = _matching(r"auto|(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", text)
    click.IntRange(1, 65535)(match[1] or 1)
    return match[0]


def _parse_origins(text: str) -> list[str]:
    """vLLM's JSON list, or origins parted by commas or spaces, as browsers spell them."""
    is_json = text.lstrip().startswith("[")
    words = json.loads(text) if is_json else text.replace(",", " ").split()
    origin = r"\*|[a-z][a-z0-9+.-]*://([a-z0-9*._-]+|\[[0-9a-f:.]+\])(:([0-9]{1,5}|\*))?"
    origins = [_matching(origin, str(word).lower().removesuffix("/"))[0] for word in words]
    return [re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", each) for each in origins]


NAMES = _pattern("NAME...", "one or more names")
_FILES = _Parsed("FILE", "one or more files", _parse_path)
_ORIGINS = _Parsed(
    "ORIGIN", "*, or origins like https://app.example.com, without a path", _parse_origins
)
LISTS = (NAMES, _FILES, _ORIGINS)  # the types of the settings whose flag may be given again
_FILE = _Parsed("FILE", "a file", _parse_path)
_FOLDER = _Parsed("DIR", "a folder", _parse_path)
_TOKENS = _Parsed(
    "TOKENS",
    f"auto, or from 1 to {_MAX_COUNT} tokens, as in 8192, 8K (8192) or 8k (8000)",
    _parse_tokens,
)
_GIBIBYTES = _Number(0, 2**20)
_DATABASE_URL = _pattern(
    "URL",
    "a URL like postgresql://user:password@host/name or sqlite:////path/to/kvgrove.db",
    r"[\w+]+://[^\x00-\x1f]*",
)
_DEVICE = _Parsed(
    "auto|cpu|cuda[:N]",
    "auto, cpu, cuda or cuda:N",
    lambda text: _matching(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", text.lower())[0],
)
_RAY_ADDRESS = _Parsed(
    "HOST:PORT", "auto, or the HOST:PORT of a Ray cluster's head", _parse_ray_address
)
_DEPLOYMENT = _pattern(
    "NAME", "1 to 64 letters, digits, dots, hyphens or underscores", r"[A-Za-z0-9._-]{1,64}"
)
_GPUS = _Parsed(
    "N,N...",
    "a list of GPU numbers, as in 2,3",
    lambda text: tuple(sorted({click.IntRange(0, 99)(each) for each in text.split(",")})),
)


def _setting(default: Any, kind: "click.ParamType[Any]", help_text: str) -> Any:
    metadata = {"kind": kind, "help": help_text}
    return field(default=default, repr=kind is not _DATABASE_URL, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = _setting(
        DEFAULT_MODEL,
        _pattern("MODEL", "a folder or a name on the hub"),
        "A model's folder, or its name on the Hugging Face hub.",
    )
    host: str = _setting(
        "127.0.0.1",
        _pattern("HOST", "an address or a host name"),
        "The address to listen on; 0.0.0.0 is every IPv4 address.",
    )
    port: int = _setting(
        8000, click.IntRange(0, 65535), "The port to listen on; 0 picks a free one."
    )
    data_dir: Path = _setting(
        Path("kvgrove-data"), _FOLDER, "Holds the SQLite database and the master key."
    )
    database_url: str | None = _setting(
        None, _DATABASE_URL, "A PostgreSQL or SQLite URL. Default: kvgrove.db in --data-dir."
    )
    served_model_name: tuple[str, ...] = _setting(
        (), NAMES, "Names that requests may use; * is a wildcard. Default: MODEL as it was given."
    )
    chat_template: str | None = _setting(
        None,
        _Parsed("FILE", "a file or a template's text", _parse_template),
        "A Jinja chat template, as a file or as text. Default: the model's own.",
    )
    generation_config: GenerationConfig = _setting(
        "auto",
        _Choice(*get_args(GenerationConfig), vllm="none"),
        "Sampling defaults: auto takes those of the model's generation_config.json, none OpenAI's.",
    )
    device: str = _setting("auto", _DEVICE, "Where the model runs; auto prefers a GPU.")
    dtype: DType = _setting(
        "auto",
        _Choice(*get_args(DType), half="float16", float="float32"),
        "The type of the weights; auto is the checkpoint's, but bfloat16 for float32 on a GPU.",
    )
    quantization: Quantization = _setting(
        "none",
        _Choice(*get_args(Quantization)),
        "int8 and int4 round the matrices as they load: faster, in less memory.",
    )
    kernels: Kernels = _setting(
        "auto", _Choice(*get_args(Kernels)), "The kernel back end; auto is the fastest that works."
    )
    tensor_parallel_size: int = _setting(
        1,
        click.IntRange(1, MAX_RANKS),
        "The number of GPUs, or CPU processes, that the model is split over.",
    )
    replicas: int = _setting(
        1,
        click.IntRange(1, 1024),
        "The number of shared workers, each with the model and a KV pool.",
    )
    routing_policy: Literal["cache_aware", "round_robin"] = _setting(
        "cache_aware", _Choice("cache_aware", "round_robin"), "How a request's replica is chosen."
    )
    prefill_replicas: int = _setting(
        0,
        click.IntRange(0, 1023),
        "How many of the replicas only compute long prompts, and send their KV to the others.",
    )
    min_remote_prefill_tokens: int = _setting(
        2048,
        click.IntRange(2, _MAX_COUNT),
        "The fewest uncached tokens for which a prompt goes to a prefill replica.",
    )
    hang_seconds: float = _setting(
        30.0,
        _Number(1, 86400),
        "A worker that is silent, or makes no progress, for this long is restarted.",
    )
    max_dedicated_workers: int = _setting(
        4, click.IntRange(0, 1024), "The most tenants that may have a worker of their own."
    )
    dedicated_gpus: tuple[int, ...] = _setting(
        (), _GPUS, "The GPUs that dedicated workers take. Default: they share the first replica's."
    )
    ray_address: str | None = _setting(
        None, _RAY_ADDRESS, "Run the workers on this Ray cluster, where gateways can share them."
    )
    ray_deployment: str = _setting(
        "default", _DEPLOYMENT, "Gateways with the same name share their workers on Ray."
    )
    ray_worker_cpus: int = _setting(
        0,
        click.IntRange(0, 4096),
        "The CPUs that each worker reserves on Ray. 0 divides the cluster's.",
    )
    kv_cache_dtype: KVType = _setting(
        "auto",
        _Choice(*get_args(KVType), fp8_e4m3="fp8"),
        "The type of the KV pool; auto is --dtype, and fp8 (e4m3) and int8 take one byte a value.",
    )
    kv_cache_tokens: int | None = _setting(
        None,
        _TOKENS,
        "The size of the KV pool. Default: on a CPU, 4 GiB or half the available memory if that "
        "is less; on a GPU, what --gpu-memory-utilization leaves.",
    )
    gpu_memory_utilization: float = _setting(
        0.9,
        _Number(0, 1, min_open=True),
        "The share of a GPU's memory for weights, activations and the KV pool.",
    )
    block_size: int = _setting(16, click.IntRange(1, 1024), "Tokens in a page of the KV pool.")
    max_model_len: int | None = _setting(
        None, _TOKENS, "The most tokens in a prompt and its output. Default: the model's context."
    )
    max_num_batched_tokens: int | None = _setting(
        None, _TOKENS, "The most tokens in a step. Default: 512 on a CPU, 8192 on a GPU."
    )
    max_num_seqs: int | None = _setting(
        None,
        click.IntRange(1, 65536),
        "The most sequences that run at once. Default: 64 on a CPU, 256 on a GPU.",
    )
    target_itl_ms: float | None = _setting(
        None,
        _Number(1, 3_600_000),
        "The time between a stream's tokens that prompt chunks are sized to keep. "
        "Default: 250 on a CPU, 100 on a GPU.",
    )
    scheduling_policy: SchedulingPolicy = _setting(
        "fair",
        _Choice(*get_args(SchedulingPolicy)),
        "The order of prompts: by share, lane and priority, or first come first served.",
    )
    max_session_wait_seconds: float = _setting(
        300.0,
        _Number(0, 86_400),
        "The longest that a request waits while its tenant's other sessions fill its share of the "
        "KV pool. 0 turns session admission off.",
    )
    preemption_mode: str = _setting(
        "recompute", _Choice("recompute"), "How a sequence that lost its pages gets them back."
    )
    enable_prefix_caching: bool = _setting(True, click.BOOL, "Reuse the KV of repeated prefixes.")
    enable_history_prefill: bool = _setting(
        True, click.BOOL, "While idle, compute each chat's reply as its next turn will print it."
    )
    enable_chunked_prefill: bool = _setting(
        True, click.BOOL, "Split long prompts over steps, so that other streams keep moving."
    )
    async_scheduling: bool | None = _setting(
        None, click.BOOL, "Plan each step while the one before runs. Default: on for a GPU."
    )
    enable_speculation: bool | None = _setting(
        None,
        click.BOOL,
        "Guess a reply's next tokens from its own context, and check them in one step. "
        "Default: on.",
    )
    enforce_eager: bool = _setting(False, click.BOOL, "Use no CUDA graphs.")
    eviction_policy: str = _setting("elastic", _Choice(*POLICIES), "Which cached pages go first.")
    max_pinned_fraction: float = _setting(
        Rules().max_pinned_fraction,
        _Number(0, 1),
        "The share of the KV pool that pinned and published prefixes may take.",
    )
    session_branches: int = _setting(
        Rules().session_branches,
        click.IntRange(1, 1024),
        "The most branches that one session leases.",
    )
    host_cache_gb: float = _setting(
        0.0, _GIBIBYTES, "Host memory for evicted pages, in GiB for each replica. 0 is none."
    )
    disk_cache_gb: float = _setting(
        0.0, _GIBIBYTES, "Disk for evicted and persisted pages, in GiB for each replica. 0 is none."
    )
    disk_cache_dir: Path | None = _setting(
        None, _FOLDER, "Holds them. Default: cache in --data-dir."
    )
    trace_mb: int = _setting(
        32,
        click.IntRange(0, 4096),
        "Memory for the trace of recent traffic that what-if replays. 0 keeps none.",
    )
    warmup: tuple[Path, ...] = _setting(
        (),
        _FILES,
        "A warmup script to run before the server is ready. It may be given more than once.",
    )
    ssl_certfile: Path | None = _setting(None, _FILE, "A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: Path | None = _setting(None, _FILE, "Its private key, if that is in another file.")
    ssl_ca_certs: Path | None = _setting(None, _FILE, "The authorities of client certificates.")
    ssl_cert_reqs: int = _setting(
        0,
        click.IntRange(0, 2),
        "Client certificates are ignored (0), optional (1) or required (2).",
    )
    allowed_origins: tuple[str, ...] = _setting(
        (), _ORIGINS, "Origins whose web pages may call /v1 (CORS); * is a wildcard. Default: none."
    )
    log_format: LogFormat = _setting(
        "text", _Choice(*get_args(LogFormat)), "Plain text, or one JSON object a line."
    )
    enable_log_requests: bool | None = _setting(
        None, click.BOOL, "Log each call, without its text. Default: on with --log-format json."
    )
    otlp_traces_endpoint: str | None = _setting(
        None,
        _pattern("URL", "a URL like http://host:4318/v1/traces", r"https?://[!-~]+"),
        "Where to send OpenTelemetry spans, by OTLP over HTTP.",
    )
    max_connections: int = _setting(
        16_384,
        click.IntRange(16, 60_000),
        "The most open connections. At the limit, the client that has most loses some.",
    )
    max_queued_requests: int = _setting(
        1024, click.IntRange(1, 1_000_000), "The most requests that may wait; more get 503."
    )
    max_stored_responses_gb: float = _setting(
        64.0, _GIBIBYTES, "The most that all tenants' stored responses may take, in GiB."
    )
    request_deadline_seconds: float = _setting(
        3600.0, _Number(0, 604800, min_open=True), "How long a request may take, waiting included."
    )
    drain_seconds: float = _setting(
        25.0, _Number(0, 86400), "How long open requests may go on after SIGTERM or Ctrl-C."
    )

    sources: Mapping[str, Source] = field(default_factory=dict, repr=False, compare=False)

    def source(self, name: str) -> Source:
        return self.sources.get(name, "default")

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def database_file(self) -> Path:
        """Where the database is, unless `database_url` is set."""
        return self.data_dir.absolute() / "kvgrove.db"

    @property
    def master_key_file(self) -> Path:
        return self.data_dir.absolute() / "master.key"

    @property
    def disk_cache_path(self) -> Path:
        return (self.disk_cache_dir or self.data_dir / "cache").absolute()

    def for_engine(self, model_folder: Path) -> EngineSettings:
        """The engine's settings. Those that have no flag keep the engine's defaults."""
        shared = _KINDS.keys() & EngineSettings.__struct_fields__
        values = {name: getattr(self, name) for name in shared}
        if self.disk_cache_gb:
            values["disk_cache_folder"] = str(self.disk_cache_path)
        return EngineSettings(model_folder=str(model_folder), **values)


SETTING_FIELDS = tuple(each for each in fields(Settings) if "kind" in each.metadata)
_KINDS = {each.name: each.metadata["kind"] for each in SETTING_FIELDS}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "KVGROVE_" + name.upper()


def load_settings(
    flags: Mapping[str, object], environ: Mapping[str, str], config_file: str | None = None
) -> Settings:
    """Merge the file, the variables and the flags. Later ones win, and all must be valid."""
    values: dict[str, Any] = {}
    sources: dict[str, Source] = {}
    if config_file := config_file or _variable(environ, CONFIG_VARIABLE):
        for name, value in _read_file(config_file).items():
            values[name] = _parse(name, value, f"{name} in {config_file}")
            sources[name] = "file"
    for name, kind in _KINDS.items():
        if text := _variable(environ, variable_name(name)):
            values[name] = _parse(name, _split(kind, text), variable_name(name))
            sources[name] = "variable"
    for name, value in flags.items():
        values[name] = _parse(name, value, flag_name(name))
        sources[name] = "flag"
    return Settings(**values, sources=sources)


@dataclass(frozen=True, repr=False)
class Secrets:
    """Keys from the environment. A flag or a file would show them in `ps` or a repository."""

    admin_key: str | None
    master_key: str | None


def read_secrets(environ: Mapping[str, str]) -> Secrets:
    return Secrets(read_admin_key(environ), environ.get(MASTER_KEY_VARIABLE, "").strip() or None)


def read_admin_key(environ: Mapping[str, str]) -> str | None:
    key = environ.get(ADMIN_KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise StartError(
            f"{ADMIN_KEY_VARIABLE} must fit an HTTP header: printable ASCII without spaces."
        )
    return key or None


def misspelt_variables(environ: Mapping[str, str]) -> list[str]:
    """Warnings about unknown KVGROVE_* variables. They are no error: Kubernetes sets some."""
    known = [*_KINDS, "config", "admin_key", "master_key", "url"]
    warnings = []
    for variable in sorted(environ):
        name = variable.removeprefix("KVGROVE_")
        if name == variable or variable in map(variable_name, known):
            continue
        if match := nearest(name, known, cutoff=0.75):
            warnings.append(f"{variable} is ignored. Did you mean {variable_name(match)}?")
    return warnings


def _variable(environ: Mapping[str, str], variable: str) -> str | None:
    text = environ.get(variable, "")
    # In Kubernetes, a service named kvgrove sets KVGROVE_PORT=tcp://ADDRESS:PORT in every pod.
    return text if text.strip() and not text.startswith("tcp://") else None


def _split(kind: "click.ParamType[Any]", text: str) -> str | list[str]:
    """A variable's names are parted by spaces, and its files as in PATH."""
    if kind is NAMES:
        return text.split()
    return [part for part in text.split(os.pathsep) if part.strip()] if kind is _FILES else text


def _parse(name: str, value: object, source: str) -> Any:
    kind = _KINDS[name]
    try:
        if kind in LISTS:
            items = value if isinstance(value, list | tuple) else [value]
            parsed = [_parse_scalar(kind, item) for item in items]
            if kind is _ORIGINS:  # each item may be a list itself
                parsed = [origin for origins in parsed for origin in origins]
            return tuple(dict.fromkeys(parsed))
        return _parse_scalar(kind, value)
    except click.BadParameter as error:
        raise StartError(f"{source} is not valid: {error.message}") from None


def _parse_scalar(kind: "click.ParamType[Any]", value: object) -> Any:
    if not isinstance(value, str | int | float):
        raise click.BadParameter("It takes one number, text or boolean.")
    if isinstance(value, bool) and kind is not click.BOOL:
        raise click.BadParameter("It does not take true or false.")
    if not str(value).strip():
        raise click.BadParameter("It is empty.")
    return kind(str(value))


def _read_file(name: str) -> dict[str, Any]:
    table = read_toml(name)
    for key, value in table.items():
        if isinstance(value, dict):
            raise StartError(f"{name} has a section [{key}]. Settings stand at the top, in none.")
        if key in ("admin_key", "master_key"):
            raise StartError(f"{name} cannot hold {key}. Set {variable_name(key)} instead.")
        if key not in _KINDS:
            match = nearest(key, _KINDS, cutoff=0.6)
            advice = f"Did you mean {match}?" if match else "See `kvgrove serve --help`."
            raise StartError(f"{name} has an unknown setting {key!r}. {advice}")
    return table
