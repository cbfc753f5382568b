import re
from pathlib import Path

import pytest

from kvgrove.errors import StartError
from kvgrove.protocol import EngineSettings
from kvgrove.settings import (
    Settings,
    flag_name,
    load_settings,
    misspelt_variables,
    read_admin_key,
    variable_name,
)
from kvgrove.system.tomlfile import MAX_FILE_BYTES

ROOT = Path(__file__).parent.parent
CLEAN = '# Café\nport = 9000\nserved_model_name = ["modèle", "b"]\nenable_prefix_caching = false\n'


@pytest.fixture
def load_file(tmp_path):
    def load(content, flags=None, environ=None):
        path = tmp_path / "site.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(flags or {}, environ or {}, str(path))

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load_file):
    settings = load_file(
        "port = 1\nblock_size = 1\nmax_num_seqs = 1\nmax_model_len = 1",
        {"port": "3", "max_model_len": "auto"},
        {"KVGROVE_PORT": "2", "KVGROVE_BLOCK_SIZE": "2"},
    )
    assert settings == Settings(port=3, block_size=2, max_num_seqs=1, max_model_len=None)


def test_defaults_are_the_engines_own():
    assert load_settings({}, {}).for_engine(Path("/m")) == EngineSettings(model_folder="/m")


def test_engine_gets_what_was_set():
    settings = load_settings({"dtype": "half", "enable_chunked_prefill": False}, {})
    expected = EngineSettings(model_folder="/m", dtype="float16", enable_chunked_prefill=False)
    assert settings.for_engine(Path("/m")) == expected


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_model_len", "8k", 8000),
        ("max_model_len", "8K", 8192),
        ("max_model_len", "25.6k", 25600),
        ("max_model_len", "-1", None),
        ("kv_cache_tokens", "1M", 2**20),
        ("kv_cache_tokens", " 100_000 ", 100000),
        ("dtype", "half", "float16"),
        ("dtype", "float", "float32"),
        ("dtype", "BFloat16", "bfloat16"),
        ("device", "CUDA:1", "cuda:1"),
        ("port", "0", 0),
        ("allowed_origins", "*", ("*",)),
        ("allowed_origins", "[]", ()),
        (
            "allowed_origins",
            "https://A.example:443/, http://b:81",
            ("https://a.example", "http://b:81"),
        ),
        ("gpu_memory_utilization", "1", 1.0),
        ("enable_prefix_caching", "0", False),
        ("enable_prefix_caching", "False", False),
        ("data_dir", "~/kv", Path.home() / "kv"),
        ("chat_template", " {{ messages }} ", " {{ messages }} "),
        ("chat_template", " chat.jinja ", "chat.jinja"),
    ],
)
def test_every_source_reads_a_value_alike(load_file, name, text, value):
    expected = Settings(**{name: value})
    assert load_settings({name: text}, {}) == expected
    assert load_settings({}, {variable_name(name): text}) == expected
    assert load_file(f'{name} = "{text}"') == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("port", "65536"),
        ("port", "http"),
        ("block_size", "0"),
        ("max_model_len", "0"),
        ("max_model_len", "1.5"),
        ("max_model_len", "8,192"),
        ("kv_cache_tokens", "9" * 30),
        ("gpu_memory_utilization", "0"),
        ("gpu_memory_utilization", "90"),
        ("gpu_memory_utilization", "nan"),
        ("drain_seconds", "inf"),
        ("dtype", "int8"),
        ("device", "gpu"),
        ("preemption_mode", "swap"),
        ("eviction_policy", "fifo"),
        ("enable_chunked_prefill", "maybe"),
    ],
)
def test_a_bad_value_is_refused_with_its_source(load_file, name, text):
    complaint = f" is not valid: '?{re.escape(text)}(\\.0)?'? is not "
    with pytest.raises(StartError, match=flag_name(name) + complaint):
        load_settings({name: text}, {})
    with pytest.raises(StartError, match=variable_name(name) + complaint):
        load_settings({}, {variable_name(name): text})
    with pytest.raises(StartError, match=rf"{name} in .*site\.toml" + complaint):
        load_file(f'{name} = "{text}"')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port = true", "port in .* does not take true or false"),
        ("port = 80.5", "port in .* '80.5' is not a valid int"),
        ("port = [80]", "port in .* takes one number"),
        ("model = false", "model in .* does not take true or false"),
        ('host = ""', "host in .* is empty"),
        ('enforce_eager = ""', "enforce_eager in .* is empty"),
        ('served_model_name = ["a", ""]', "served_model_name in .* is empty"),
        ("max_modle_len = 1", "'max_modle_len'. Did you mean max_model_len?"),
        ("max-model-len = 1", "Did you mean max_model_len?"),
        ("PORT = 1", "Did you mean port?"),
        ("zzz = 1", "unknown setting 'zzz'. See"),
        ("[server]\nport = 1", r"section \[server\]"),
        ('admin_key = "x"', "Set KVGROVE_ADMIN_KEY"),
        ("port = 1\ndevice = cpu", "not valid TOML.*line 2, column 10"),
        ("device = \u201ccpu\u201d\n", r"not valid TOML.*\\u201c"),
        ("port\xa0= 1", r"not valid TOML.*\\xa0"),
        ("port = 1".encode("utf-16-le"), r"site\.toml is not UTF-8 text: it has NUL"),
        pytest.param("a = {" + "b . '.'." * 5000 + "c = 1}", "more than 32 parts", id="dotted"),
        ('model = "modèle"'.encode("cp1252"), r"site\.toml is not UTF-8 text.*byte 12"),
        pytest.param("a = " + "[" * 5000, "nested", id="deep"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than the limit", id="huge"),
    ],
)
def test_a_mistake_in_the_file_is_named(load_file, content, message):
    with pytest.raises(StartError, match=message):
        load_file(content)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n  "),
        CLEAN.replace('"b"', '" b "').rstrip(),
    ],
    ids=lambda saved: "",
)
def test_a_file_reads_the_same_however_it_was_saved(load_file, saved):
    expected = Settings(port=9000, served_model_name=("modèle", "b"), enable_prefix_caching=False)
    assert load_file(saved) == expected


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_a_string_may_look_like_a_long_dotted_key(load_file, quote):
    text = "{{ a }}\xa0" + "a." * 100
    assert load_file(f"chat_template = {quote}{text}{quote}").chat_template == text


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartError, match=r"Cannot read .*absent\.toml: No such file"):
        load_settings({}, {"KVGROVE_CONFIG": str(tmp_path / "absent.toml")})


def test_a_variable_lists_names_with_spaces():
    assert load_settings({}, {"KVGROVE_SERVED_MODEL_NAME": "a gpt-*"}).model_names == ("a", "gpt-*")


def test_empty_variables_and_those_from_kubernetes_are_ignored():
    environ = {
        "KVGROVE_HOST": "",
        "KVGROVE_PORT": "tcp://192.0.2.1:8000",
        "KVGROVE_PORT_8000_TCP": "tcp://192.0.2.1:8000",
        "KVGROVE_PORT_8000_TCP_PORT": "8000",
        "KVGROVE_SERVICE_HOST": "192.0.2.1",
        "KVGROVE_SERVICE_PORT": "8000",
        "KVGROVE_SERVICE_PORT_HTTP": "8000",
    }
    assert load_settings({}, environ) == Settings()
    assert misspelt_variables(environ) == []


def test_a_misspelt_variable_gets_a_warning():
    assert misspelt_variables({"KVGROVE_MAX_MODEL_LENGTH": "1", "KVGROVE_PORT": "1"}) == [
        "KVGROVE_MAX_MODEL_LENGTH is ignored. Did you mean KVGROVE_MAX_MODEL_LEN?"
    ]


def test_admin_key_is_trimmed_and_never_echoed():
    assert read_admin_key({"KVGROVE_ADMIN_KEY": "secret\n"}) == "secret"
    assert read_admin_key({"KVGROVE_ADMIN_KEY": ""}) is None
    with pytest.raises(StartError, match="printable ASCII") as refusal:
        read_admin_key({"KVGROVE_ADMIN_KEY": "top sécret"})
    assert "sécret" not in str(refusal.value)


def test_the_example_file_loads():
    settings = load_settings({}, {}, str(ROOT / "configs" / "cpu.toml"))
    assert (settings.kv_cache_tokens, settings.model_names) == (65536, ("smollm2", "gpt-*"))


@pytest.mark.parametrize(
    "line",
    [
        "database_url = postgresql://user:hunter2@host/name",
        "database_url = user:hunter2@host/name",
        "database_url = 'user:hunter2@host/name'",
        "database_url = ['postgresql://user:hunter2@host/name']",
        "databse_url = 'postgresql://user:hunter2@host/name",
        "master_key = 'hunter2'",
        "master_key = hunter2",
        "admin_key: hunter2",
        "export KVGROVE_ADMIN_KEY=hunter2",
        "KVGROVE_DATABASE_URL=user:hunter2@host/name",
        "PGPASSWORD=hunter2",
        "hunter2".ljust(43, "A") + "=",  # master.key, given as the config file
    ],
)
def test_a_mistake_beside_a_secret_does_not_show_it(tmp_path, line):
    (tmp_path / "site.toml").write_text(line)
    with pytest.raises(StartError, match=r"site\.toml") as caught:
        load_settings({}, {}, str(tmp_path / "site.toml"))
    assert "hunter2" not in str(caught.value)


def test_origins_may_be_a_json_list_or_a_list_in_the_file(load_file):
    listed = '["https://*.example", "http://b:81"]'
    expected = Settings(allowed_origins=("https://*.example", "http://b:81"))
    assert load_settings({"allowed_origins": (listed,)}, {}) == expected
    assert load_settings({}, {"KVGROVE_ALLOWED_ORIGINS": listed}) == expected
    assert load_file(f"allowed_origins = {listed}") == expected


@pytest.mark.parametrize("text", ["app.example", "https://a.example/chat", "[1]", '["*"', "null"])
def test_an_origin_that_no_browser_would_send_is_refused(text):
    with pytest.raises(StartError, match=r"--allowed-origins is not valid.*without a path"):
        load_settings({"allowed_origins": text}, {})
