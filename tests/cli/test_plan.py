import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from kvgrove.cli.main import main
from kvgrove.engine import cuda_graphs
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.kernels.selection import WEIGHT_FORMATS
from kvgrove.models.config import read_config
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.loader import load_decoder
from kvgrove.planning import costs, estimate
from kvgrove.protocol import EngineSettings
from kvgrove.settings import load_settings
from kvgrove.worker import sizing
from kvgrove.worker.loading import load_engine
from tests.kernels.backends import needs_triton, triton_backend
from tests.models.layouts import LAYOUTS, make_large
from tests.models.running import load
from tests.models.twins import make_twin, save_twin
from tests.tiny import LLAMA_3_70B, make_model

CONFIGS = Path(__file__).parents[2] / "configs"
GIB = 2**30
MIXTRAL = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
EIGHT = "70b --gpu h200 --tensor-parallel-size 8"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("KVGROVE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "70b").mkdir()
    (tmp_path / "70b/config.json").write_text(json.dumps(LLAMA_3_70B))


def invoke(line):
    return CliRunner().invoke(main, line, catch_exceptions=False)


def plan(line):
    result = invoke(f"plan {line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def figures(line):
    return plan(line)["estimates"]


def test_llama_3_70b_has_its_published_size():
    whole = figures("70b --gpu h200")
    assert whole["parameters"] == 70_553_706_496
    assert whole["weight_bytes"] == 141_107_412_992
    assert whole["kv_bytes_per_token"] == 320 * 1024


def test_a_float32_checkpoint_is_planned_in_bfloat16_unless_float32_is_asked_for():
    Path("wide.json").write_text(json.dumps({**LLAMA_3_70B, "torch_dtype": "float32"}))
    planned = plan("wide.json --gpu h200")
    assert (planned["dtype"], planned["estimates"]) == ("bfloat16", figures("70b --gpu h200"))
    assert figures("wide.json --gpu h200 --dtype float32")["weight_bytes"] == 4 * 70_553_706_496


def test_eight_ranks_split_weights_and_kv_and_sixteen_repeat_kv_heads():
    eight = figures(EIGHT)
    assert eight["weight_bytes"] == pytest.approx(141_107_412_992 / 8, rel=1e-3)
    assert eight["kv_bytes_per_token"] == 40 * 1024
    assert figures(f"{EIGHT} --tensor-parallel-size 16")["kv_bytes_per_token"] == 40 * 1024


def test_the_pool_takes_what_is_left_and_fp8_doubles_its_tokens():
    line = f"{EIGHT} --gpu-memory-utilization 0.92 --max-num-batched-tokens 8K --session-tokens 8K"
    wide, narrow = figures(line), figures(f"{line} --kv-cache-dtype fp8")
    used_bytes = wide["weight_bytes"] + wide["working_bytes"] + wide["kv_bytes"]
    assert 0 <= 0.92 * 141 * GIB - used_bytes < 16 * 40 * 1024
    assert narrow["capacity_tokens"] - 2 * wide["capacity_tokens"] in (0, 16)
    assert wide["sessions"] == wide["capacity_tokens"] // 8192


@pytest.mark.parametrize(
    ("family", "dtype", "kv_type", "changes"),
    [
        ("llama", "bfloat16", "auto", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", "float32", "fp8", {"tie_word_embeddings": True}),
        ("qwen3", "float32", "auto", {}),
        ("qwen3", "float32", "int8", {}),
    ],
)
def test_memory_is_what_an_engine_allocates(tmp_path, family, dtype, kv_type, changes):
    model = make_model(tmp_path / "tiny", family, **changes)
    engine = load_engine(
        EngineSettings(
            model_folder=str(model),
            kernels="reference",
            dtype=dtype,
            kv_cache_dtype=kv_type,
            kv_cache_tokens=4100,
        )
    )
    planned = figures(
        f"tiny --gpu l4 --dtype {dtype} --kv-cache-dtype {kv_type} --kv-cache-tokens 4100"
    )
    weights = load_file(model / "model.safetensors").values()
    assert planned["weight_bytes"] == sum(w.to(getattr(torch, dtype)).nbytes for w in weights)
    assert planned["capacity_tokens"] == engine.info.capacity_tokens == 4096
    scratch_bytes = engine.runner.pool.memory.pages.nbytes - planned["kv_bytes"]
    assert scratch_bytes in (0, 16 * planned["kv_bytes_per_token"])


def test_a_hybrids_state_is_what_an_engine_keeps(tmp_path):
    model = save_twin(make_twin("lfm3"), tmp_path / "tiny")
    engine = load_engine(
        EngineSettings(
            model_folder=str(model), kernels="reference", dtype="float32", kv_cache_tokens=1024
        )
    )
    line = "tiny --gpu l4 --dtype float32 --session-tokens 160 --kv-cache-tokens"
    planned, pages = figures(f"{line} 1024"), engine.info.state.snapshot_pages(160)
    assert planned["snapshot_bytes"] == pages * engine.runner.pool.page_bytes
    assert planned["sessions"] == 64 // (10 + pages)
    assert planned["max_num_seqs"] == engine.info.max_num_seqs < 64
    assert "for each sequence and snapshot" in invoke(f"plan {line} 1024").stdout
    assert "one sequence's state needs" in invoke(f"plan {line} 16").stdout


def save_config(name, **keys):
    Path(name).write_text(json.dumps(LLAMA_3_70B | keys))
    return f"{name} --gpu h200"


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "mxfp4"])
def test_packed_weights_are_planned_as_they_are_loaded(tmp_path, monkeypatch, layout):
    keys = {"vocab_size": 384, "hidden_size": 256, "num_hidden_layers": 1, "num_local_experts": 4}
    keys |= {"intermediate_size": 384, "num_attention_heads": 8, "max_position_embeddings": 4096}
    folder = make_large(tmp_path / "model", LLAMA_3_70B | MIXTRAL | keys, layout)
    loaded, linear = [], ReferenceBackend.linear

    def recording(backend, weight, *arguments):
        if not isinstance(weight, torch.Tensor):
            # On a GPU, a scale with its zero point takes 4 bytes, unless it is a single byte.
            scale_bytes = 1 if weight.scales.itemsize == 1 else 4
            loaded.append(weight.codes.nbytes + weight.scales.numel() * scale_bytes)
        return linear(backend, weight, *arguments)

    monkeypatch.setattr(ReferenceBackend, "linear", recording)
    load(folder)
    unquantized_bytes = 2 * (2 * 384 + 3) * 256 + 4 * 4 * 256  # tables, norms and the router
    expected = sum(loaded) + unquantized_bytes
    assert figures("model --gpu l4")["weight_bytes"] == pytest.approx(expected, rel=0.03)


@needs_triton
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_rounded_weights_are_planned_as_they_are_loaded(tmp_path, monkeypatch, name, is_tied):
    keys = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
    folder = make_model(tmp_path / "model", tie_word_embeddings=is_tied, **keys)
    monkeypatch.setenv("KVGROVE_QUANTIZATION", name)
    backend, config = triton_backend(torch.float16), read_config(folder)
    weights = load_decoder(folder, config, backend, weight_format=WEIGHT_FORMATS[name]).weights
    linears = [*weights.matrices.values(), *{each._project for each in weights.tables.values()}]
    expected = sum(part.nbytes for each in linears for part in each.matrix.tensors[:2])
    assert figures("model --gpu l4")["weight_bytes"] == pytest.approx(expected, rel=0.01)


def test_rounding_is_a_flag_and_reaches_the_report_and_the_serve_command(monkeypatch):
    rounded = plan(f"{EIGHT} --quantization int8")
    assert rounded["estimates"]["weight_bytes"] < 0.6 * figures(EIGHT)["weight_bytes"]
    assert "--quantization int8" in rounded["serve_command"]
    monkeypatch.setenv("KVGROVE_QUANTIZATION", "int8")
    assert plan(EIGHT) == rounded
    assert "parameters in int8 and bfloat16" in invoke(f"plan {EIGHT}").stdout


def test_layers_that_a_checkpoint_leaves_alone_are_planned_in_16_bits():
    options = LAYOUTS["compressed-mxfp4"][0]
    whole = save_config("whole.json", quantization_config=options)
    ignored = {"ignore": ["lm_head", "re:.*down_proj"]}
    part = save_config("part.json", quantization_config=options | ignored)
    extra_bytes = figures(part)["weight_bytes"] - figures(whole)["weight_bytes"]
    assert extra_bytes == 80 * 8192 * 28672 * (2 - 17 / 32)
    assert "parameters in MXFP4 and bfloat16" in invoke(f"plan {part}").stdout


def test_all_experts_are_resident_and_a_step_reads_those_that_are_chosen():
    keys = {"num_hidden_layers": 8, "num_local_experts": 8, "num_experts_per_tok": 1}
    sparse = save_config("sparse.json", **MIXTRAL, **keys)
    dense = save_config("dense.json", num_hidden_layers=8)
    of_sparse, of_dense = figures(sparse), figures(dense)
    router_values, mlp_values = 8 * 8 * 8192, 8 * 3 * 8192 * 28672
    assert of_sparse["active_parameters"] == of_dense["parameters"] + router_values
    extra_bytes = of_sparse["weight_bytes"] - of_dense["weight_bytes"]
    assert extra_bytes == 2 * 7 * mlp_values + 4 * router_values
    assert of_sparse["decode_rate"] == pytest.approx(of_dense["decode_rate"], rel=0.01)

    def step_ms(model, tokens):
        return figures(f"{model} --max-num-batched-tokens {tokens}")["full_step_ms"]

    reading = 1 + 7 * mlp_values / (of_dense["parameters"] - 128256 * 8192)  # all 8 are chosen
    assert step_ms(sparse, 64) == pytest.approx(reading * step_ms(dense, 64), rel=0.02)
    assert step_ms(sparse, 8192) == pytest.approx(step_ms(dense, 8192), rel=0.01)  # arithmetic


def test_a_window_keeps_all_its_kv_and_reads_only_the_window():
    keys = {"architectures": None, "model_type": "mistral", "num_hidden_layers": 2}
    windowed = save_config("windowed.json", **keys, sliding_window=1024)
    full = save_config("full.json", **keys, sliding_window=None)
    mixed = save_config(
        "mixed.json",
        **keys,
        sliding_window=1024,
        layer_types=["sliding_attention", "full_attention"],
    )

    def step_seconds(model, prompt_tokens):
        return 1 / figures(f"{model} --prompt-tokens {prompt_tokens}")["decode_rate"]

    assert {figures(each)["kv_bytes_per_token"] for each in (windowed, full)} == {8192}
    freed = figures(f"{mixed} --session-tokens 8192")
    assert (freed["kv_bytes_per_token"], freed["freed_window_tokens"]) == (4096, 1024)
    assert freed["snapshot_bytes"] == 1024 * 4096
    assert freed["sessions"] == freed["capacity_tokens"] // (8192 + 1024)
    assert figures(f"{mixed} --max-model-len 4000")["kv_bytes_per_token"] == 8192
    assert step_seconds(windowed, 100_000) == pytest.approx(step_seconds(full, 1024 - 256))
    halfway = (step_seconds(windowed, 100_000) + step_seconds(full, 100_000)) / 2
    assert step_seconds(mixed, 100_000) == pytest.approx(halfway)
    first_ms = [figures(f"{each} --prompt-tokens 100000")["ttft_ms"] for each in (windowed, full)]
    assert first_ms[0] < first_ms[1] / 1.5


def test_the_defaults_are_the_engines():
    limits = sizing.step_limits(EngineSettings(model_folder=""), torch.device("cuda"))
    assert limits.step_tokens == estimate.MAX_STEP_TOKENS
    assert cuda_graphs.MAX_GRAPH_TOKENS == costs.MAX_GRAPH_TOKENS
    assert sizing.MAX_DEFAULT_POOL_TOKENS["cuda"] == estimate.MAX_DEFAULT_POOL_TOKENS
    assert limits.running_sequences == figures(EIGHT)["max_num_seqs"]


@pytest.mark.parametrize(
    ("qps", "tokens", "rate", "expected"), [(10, 800, 40, 200), (0.1, 300, 30, 1), (3, 100, 70, 5)]
)
def test_max_num_seqs_is_qps_times_output_over_decode_rate(qps, tokens, rate, expected):
    line = f"{EIGHT} --peak-qps {qps} --p99-output-tokens {tokens} --decode-rate {rate}"
    assert figures(line)["max_num_seqs"] == expected


def test_an_estimated_rate_stays_under_weight_streaming_and_falls_with_load():
    alone, light, busy = (figures(f"{EIGHT} {qps}") for qps in ("", "--peak-qps 1", "--peak-qps 5"))
    limit = 4800e9 / alone["weight_bytes"]
    assert limit > alone["decode_rate"] > light["decode_rate"] > busy["decode_rate"] > 0
    assert busy["load"] <= 1
    cached = figures(f"{EIGHT} --peak-qps 5 --cache-hit-rate 0.9")
    assert cached["decode_rate"] > busy["decode_rate"]
    assert cached["ttft_ms"] < busy["ttft_ms"] / 3


def test_the_chunk_is_the_largest_inside_the_target():
    line = f"{EIGHT} --peak-qps 2 --target-itl-ms 80"
    chosen = figures(line)
    larger = figures(f"{line} --max-num-batched-tokens {chosen['max_num_batched_tokens'] + 256}")
    assert chosen["full_step_ms"] <= 80 < larger["full_step_ms"]


@pytest.mark.parametrize(
    ("line", "warning", "starts"),
    [
        ("70b --gpu h100", "The model does not fit", False),
        (f"{EIGHT} --gpu a100-80gb --kv-cache-dtype fp8", "has no fp8", False),
        (f"{EIGHT} --kv-cache-tokens 9M", "--kv-cache-tokens is 9,437,184, but only", False),
        (f"{EIGHT} --kv-cache-tokens 3", "less than one page", False),
        (f"{EIGHT} --kv-cache-tokens 8K --peak-qps 2", "The traffic does not fit", True),
        (f"{EIGHT} --session-tokens 200k", "longer than the context of 131,072", True),
        (f"{EIGHT} --peak-qps 2 --max-num-seqs 2", "requests would queue", True),
        (f"{EIGHT} --peak-qps 50", "One replica is too slow", True),
        (f"{EIGHT} --target-itl-ms 1", "A full step takes", True),
        (f"{EIGHT} --target-ttft-ms 5", "The first token takes", True),
    ],
)
def test_what_falls_short_is_a_warning(line, warning, starts):
    text = invoke(f"plan {line}").stdout
    assert warning in text
    assert "Every figure is an estimate" in text
    assert ("kvgrove serve" in text) == starts


def test_a_plan_that_fits_has_no_warning():
    assert plan(f"{EIGHT} --peak-qps 5 --cache-hit-rate 0.8 --target-ttft-ms 400")["warnings"] == []


@pytest.mark.parametrize(
    "line",
    [
        f"{EIGHT} --peak-qps 3 --kv-cache-dtype fp8_e4m3 --no-enable-chunked-prefill",
        f"70b/config.json --gpu H200 --config {CONFIGS / '8xh200.toml'} --max-model-len auto",
    ],
)
def test_serve_takes_the_printed_line(monkeypatch, line):
    started = []
    monkeypatch.setattr("kvgrove.server.process.run", lambda settings, _: started.append(settings))
    report = plan(line)
    invoke(shlex.split(report["serve_command"])[1:])
    (settings,) = started
    assert (settings.model, settings.tensor_parallel_size, settings.kv_cache_dtype) == (
        "70b",
        8,
        "fp8",
    )
    assert settings.enable_chunked_prefill == ("--no-enable" not in line)
    for limit in ("max_num_seqs", "max_num_batched_tokens"):
        assert getattr(settings, limit) == report["estimates"][limit]


def test_a_gpu_by_its_figures_and_a_config_under_any_name():
    Path("my model.json").write_text("\ufeff" + json.dumps(LLAMA_3_70B, indent=1), newline="\r\n")
    described = "--gpu-memory-gib 141 --gpu-gb-per-second 4800 --gpu-tflops 989"
    line = f"'my model.json' {described} --gpu-link-gb-per-second 450 --tensor-parallel-size 8"
    Path("rates.toml").write_text("gb_per_second = 3000\ntflops = 600")
    assert figures(f"{line} --rates rates.toml") == figures(f"{EIGHT} --rates rates.toml")
    assert plan(line)["rates"]["measured_on"] is None


def test_measured_rates_replace_the_data_sheets():
    Path("rates.toml").write_text(
        'measured_on = "A card"\ngb_per_second = 2400\ntflops = 700\nhost_step_us = 0'
    )
    line = "70b --gpu h200 --prompt-tokens 1 --p99-output-tokens 1 --rates rates.toml"
    streamed_bytes = 141_107_412_992 - 2 * 128256 * 8192  # without the embedding
    assert figures(line)["decode_rate"] == pytest.approx(2400e9 / streamed_bytes, rel=1e-3)
    assert "rates that were measured (A card)" in invoke(f"plan {line}").stdout


def test_a_step_takes_the_longer_of_host_and_device_or_without_overlap_both():
    def step_ms(flags, host_us):
        rates = "gb_per_second = 3000\ntflops = 600\nhost_sequence_us = 0\nhost_operation_us = 100"
        Path("rates.toml").write_text(f"{rates}\nhost_step_us = {host_us}")
        return 1000 / figures(f"{EIGHT} --rates rates.toml {flags}")["decode_rate"]

    device_ms = step_ms("", 0)
    assert step_ms("", 2000) == device_ms > 2
    assert step_ms("", 50_000) == pytest.approx(50)
    assert step_ms("--no-async-scheduling", 2000) == pytest.approx(device_ms + 2)
    operations = len(Shard(read_config(Path("70b")), 0, 8).graph.ops)
    assert step_ms("--enforce-eager", 0) == pytest.approx(operations * 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tflops = 600", "missing required field `gb_per_second`"),
        ("gb_per_second = 0\ntflops = 600", "`$.gb_per_second`"),
        ("gb_per_second = 1\ntflops = nan", "`$.tflops`"),
        ("gb_per_second = 1\ntflops = 1\nflops = 1", "unknown field `flops`"),
        ("{", "not valid TOML"),
    ],
)
def test_broken_rates_are_explained(text, message):
    Path("rates.toml").write_text(text)
    assert message in invoke(f"plan {EIGHT} --rates rates.toml").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("70b", "Name a GPU with --gpu"),
        ("70b --gpu h300", "'h200'"),
        ("70b --gpu-memory-gib 80", "with --gpu-gb-per-second, --gpu-tflops"),
        ("absent.json --gpu l4", "There is no file absent.json"),
        ("./no/such/folder --gpu l4", "does not exist"),
        (". --gpu l4", "has no config.json"),
        (f"{EIGHT} --model other", "Two models"),
        (f"{EIGHT} --tensor-parallel-size 3", "--tensor-parallel-size"),
        (f"{EIGHT} --max-model-len 1M", "this model's context is 131,072"),
        (f"{EIGHT} --peak-qps nan", "--peak-qps"),
        (f"{EIGHT} --decode-rate 0", "--decode-rate"),
        (f"{EIGHT} --gpu-tflops inf", "--gpu-tflops"),
        (f"{EIGHT} --cache-hit-rate 80", "--cache-hit-rate"),
        (f"{EIGHT} --prompt-tokens -1", "--prompt-tokens"),
    ],
)
def test_a_mistake_is_explained(line, message):
    result = invoke(f"plan {line}")
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        (" " * 2**21, "too large for a config"),
        (json.dumps(LLAMA_3_70B | {"num_hidden_layers": 2**30}), "<= 1024"),
    ],
    ids=["cut", "huge", "deep"],
)
def test_a_broken_config_is_explained(text, message):
    Path("70b/config.json").write_text(text)
    assert message in invoke("plan 70b/config.json --gpu l4").stderr


def test_it_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kvgrove", "plan", *EIGHT.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "kvgrove.planning.costs" in imported
    assert not imported & {"torch", "huggingface_hub", "litestar"}


def test_the_settings_accept_every_serve_config():
    files = [file for file in CONFIGS.glob("*.toml") if file.stem not in ("tenants", "warmup")]
    settings = {file.stem: load_settings({}, {}, str(file)) for file in files}
    assert settings.keys() >= {"cpu", "gpu", "8xh200"}
    assert settings["8xh200"].for_engine(Path("70b")) == EngineSettings(
        model_folder="70b",
        device="cuda",
        tensor_parallel_size=8,
        kv_cache_dtype="fp8",
        gpu_memory_utilization=0.92,
        block_size=16,
        max_num_batched_tokens=8192,
        max_num_seqs=256,
    )
