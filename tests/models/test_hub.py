import json
import socket

import pytest
from huggingface_hub import constants, hf_hub_download

from kvgrove.errors import StartError
from kvgrove.models.folder.hub import fetch_config, locate_model
from tests.models.mock_hub import REPO, mock_hub

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
NEEDED = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    INDEX: json.dumps({"weight_map": {"a": SHARDS[0], "b": SHARDS[1], "c": SHARDS[1]}}).encode(),
    **{name: name.encode() * 100 for name in SHARDS},
}
UNNEEDED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "README.md"]


def point_at(monkeypatch, url):
    """HF_ENDPOINT is read at import, into two constants."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def checked(host, *args, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the hub's client tried to reach {host}")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(NEEDED | dict.fromkeys(UNNEEDED, b"large")) as hub:
        monkeypatch.chdir(tmp_path)
        point_at(monkeypatch, hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def cache_json_and_weights(hub):
    for name in NEEDED:
        if not name.endswith(".jinja"):
            hf_hub_download(REPO, name)
    hub.downloads.clear()


def test_only_what_serving_needs_is_downloaded_and_the_config_first(hub):
    assert contents(locate_model(REPO)) == NEEDED
    assert hub.downloads[0] == "config.json"
    assert hub.downloads[-2:] == SHARDS


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
)
def test_a_quantisation_config_is_fetched(hub, name, is_cached):
    hub.files[name] = b'{"bits": 4}'
    if is_cached:
        cache_json_and_weights(hub)
    assert contents(locate_model(REPO)) == NEEDED | {name: b'{"bits": 4}'}


@pytest.mark.parametrize("keep_index", [False, True])
def test_weights_in_one_file_are_all_that_is_needed(hub, keep_index):
    if not keep_index:
        del hub.files[INDEX]
    hub.files["model.safetensors"] = b"weights"
    assert [file.name for file in locate_model(REPO).glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_complete_copy_needs_no_network(hub, monkeypatch, capsys, is_offline):
    folder = locate_model(REPO)
    hub.requests = 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert locate_model(REPO) == folder
    assert "could not be asked" not in capsys.readouterr().err
    assert hub.requests == 0


@pytest.mark.parametrize("missing", [SHARDS[1], INDEX, "tokenizer.json"])
def test_an_interrupted_download_fetches_only_the_rest_and_tidies_up(hub, missing):
    folder = locate_model(REPO)
    blob = (folder / missing).resolve()
    part = blob.rename(blob.with_name(f"{blob.name}.1.incomplete"))
    (folder / missing).unlink()
    hub.downloads.clear()
    assert contents(locate_model(REPO)) == NEEDED
    assert hub.downloads == [missing]
    assert not part.exists()


@pytest.mark.parametrize("newer_files", [None, ["config.json"]])
def test_a_cache_of_only_json_and_weights_is_completed_once(hub, newer_files):
    cache_json_and_weights(hub)
    hub.newer_files = newer_files
    assert contents(locate_model(REPO)) == NEEDED
    assert set(hub.downloads) == {name for name in NEEDED if name.endswith(".jinja")}
    hub.requests = 0
    locate_model(REPO)
    assert hub.requests == 0


def test_a_cached_copy_that_cannot_be_completed_is_served_with_a_message(hub, monkeypatch, capsys):
    cache_json_and_weights(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (locate_model(REPO) / SHARDS[0]).is_file()
    assert "chat_template.jinja" in capsys.readouterr().err


def test_every_start_tells_of_an_adapter_beside_a_model(hub, capsys):
    folder = locate_model(REPO)
    assert "adapter" not in capsys.readouterr().err.replace(str(folder.parent.parent), "")
    (folder / "adapter_model.safetensors").touch()
    locate_model(str(folder))
    assert "holds an adapter (adapter_model.safetensors)" in capsys.readouterr().err


def test_an_adapter_on_the_hub_is_told_of_from_the_cache_too(hub, capsys):
    hub.files["adapter_config.json"] = b"{}"
    for _ in range(2):
        locate_model(REPO)
        assert "holds an adapter (adapter_config.json)" in capsys.readouterr().err


def test_an_adapter_without_a_base_model_is_refused(hub, tmp_path):
    hub.files = {"adapter_config.json": b"{}"}
    (tmp_path / "adapter_config.json").touch()
    for model in (REPO, str(tmp_path)):
        with pytest.raises(StartError, match="an adapter and no base model"):
            locate_model(model)


def test_a_download_shows_progress_in_a_log(hub, capsys):
    locate_model(REPO)
    assert (
        f"Downloading {SHARDS[1]} (2 of 2) to {constants.HF_HUB_CACHE}" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": b'{"architectures": ["GPT2LMHeadModel"]}'}, "GPT2LMHeadModel"),
        ({"config.json": None}, "has no config.json"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({INDEX: None}, "has no model.safetensors"),
        ({INDEX: b"[]"}, "is damaged"),
        ({SHARDS[1]: None}, f"has no {SHARDS[1]}"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_any_weights(hub, changes, message):
    hub.files = {name: data for name, data in (hub.files | changes).items() if data}
    with pytest.raises(StartError, match=message):
        locate_model(REPO)
    assert not set(hub.downloads) & set(SHARDS)


def test_a_model_that_the_ranks_cannot_share_is_refused_before_any_weights(hub):
    with pytest.raises(StartError, match="--tensor-parallel-size is 3"):
        locate_model(REPO, 3)
    assert hub.downloads == ["config.json"]


def test_an_unknown_model_is_named(hub):
    with pytest.raises(StartError, match="org/typo is neither a folder here nor a model on"):
        locate_model("org/typo")


def test_a_gated_model_says_how_to_get_access(hub):
    hub.gated = True
    with pytest.raises(StartError, match=r"is gated.*HF_TOKEN"):
        locate_model(REPO)


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(StartError, match="Check the network"):
            locate_model(REPO)


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartError, match="HF_HUB_OFFLINE"):
        locate_model(REPO)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(StartError, match=r"Cannot save .* HF_HOME"):
        locate_model(REPO)


def test_a_folder_wins_over_a_hub_name(hub, tmp_path):
    (tmp_path / REPO).mkdir(parents=True)
    assert locate_model(REPO) == tmp_path / REPO
    assert hub.requests == 0


@pytest.mark.parametrize("name", ["/no/such/model", "./model", "../model", "~/no-model", "a/b/c"])
def test_a_missing_folder_is_not_looked_up(hub, name):
    with pytest.raises(StartError, match=f"The model folder {name} does not exist"):
        locate_model(name)
    assert hub.requests == 0


def test_a_file_is_not_a_model(hub, tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartError, match="is a file"):
        locate_model("model.gguf")


def test_a_config_comes_with_its_quantisation_config(hub):
    hub.files["hf_quant_config.json"] = b"{}"
    assert set(contents(fetch_config(REPO).parent)) == {"config.json", "hf_quant_config.json"}


def test_a_config_is_fetched_alone_and_once_and_serving_then_fetches_the_rest(hub):
    assert fetch_config(REPO).read_bytes() == NEEDED["config.json"]
    requests = hub.requests
    assert fetch_config(REPO).is_file()
    assert (hub.downloads, hub.requests) == (["config.json"], requests)
    assert contents(locate_model(REPO)) == NEEDED
    with pytest.raises(StartError, match="neither a folder here nor a model"):
        fetch_config("org/absent")
