import json
import shutil

import httpx
import pytest

from kvgrove.errors import StartError
from kvgrove.gateway.preparation.validation import sampling_for
from kvgrove.models.folder.sampling_defaults import read_sampling_defaults
from kvgrove.protocol import SamplingDefaults
from kvgrove.settings import load_settings
from kvgrove.worker.loading import load_engine
from tests.api.calls import bearer, ok
from tests.api.dialects import PATHS, post, translated
from tests.serving import serve

SAVED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.05}


def save(folder, **values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


def info_of(folder, **flags):
    settings = load_settings({"kv_cache_tokens": "256", **flags}, {})
    return load_engine(settings.for_engine(folder)).info


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_the_models_values_fill_in_what_a_request_leaves_out(model):
    info = info_of(save(model, do_sample=True, **SAVED))

    def sampling(dialect, **fields):
        chosen = sampling_for(translated(dialect, **fields).options, 0, 16, info)
        return {name: getattr(chosen, name) for name in SAVED}

    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    for dialect in PATHS:
        assert sampling(dialect) == sampling(dialect, temperature=None) == SAVED
        for name, value in neutral.items():
            assert sampling(dialect, **{name: value}) == SAVED | {name: value}


def test_suppressed_tokens_get_the_lowest_bias_unless_the_request_gives_one(model):
    info = info_of(save(model, suppress_tokens=[5, 6, 10**6]))
    options = translated("chat", logit_bias={"6": 2}).options
    assert sampling_for(options, 0, 16, info).logit_bias == {5: -100, 6: 2}
    with pytest.raises(StartError, match=r"suppress_tokens in .*generation_config\.json"):
        read_sampling_defaults(save(model, suppress_tokens=["<image>"]))


@pytest.mark.parametrize("setting", ["none", "vllm"])
def test_the_operator_can_ignore_the_file(model, setting):
    info = info_of(save(model, top_k=5, temperature="hot"), generation_config=setting)
    assert info.sampling_defaults == SamplingDefaults()


def test_nulls_whole_floats_and_a_missing_file_are_fine(tmp_path):
    assert read_sampling_defaults(tmp_path) == SamplingDefaults()
    found = read_sampling_defaults(save(tmp_path, top_k=50.0, top_p=None, temperature=0))
    assert repr(found) == repr(SamplingDefaults(top_k=50, temperature=0.0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "0.7"),
        ("temperature", float("nan")),
        ("temperature", -1),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("top_k", True),
        ("repetition_penalty", 0),
    ],
)
def test_a_bad_value_is_named_with_its_file_and_the_way_out(tmp_path, name, value):
    expected = rf"{name} in .*generation_config\.json must be .*--generation-config none"
    with pytest.raises(StartError, match=expected):
        read_sampling_defaults(save(tmp_path, **{name: value}))


def test_a_server_samples_with_them_and_says_so(model, tmp_path):
    save(model, top_k=1, temperature=0.6)
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", "1024", "--dtype", "float32"]
    with (
        serve(model, tmp_path, *flags) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=120) as http,
    ):

        def texts(**fields):
            reply = ok(post(http, "completions", n=4, seed=1, **fields))
            return {choice["text"] for choice in reply["choices"]}

        assert texts() == texts(temperature=0, top_k=0)
        assert len(texts(top_k=0)) > 1
        assert ok(post(http, "responses", max_output_tokens=1))["temperature"] == 0.6
        assert "generation_config.json: temperature 0.6, top_k 1." in server.log()
