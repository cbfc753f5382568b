"""Models that the whole suite shares. Imports are lazy: the GPU check has few packages."""

from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama. Tests must not change it."""
    from tests.tiny import make_model

    return make_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def real_model():
    """The folder of the quickstart model, for tests marked `acceptance`."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            REAL_MODEL,
            allow_patterns=["*.json", "*.jinja", "*.safetensors"],
            ignore_patterns=["*/*"],
        )
    except Exception as error:  # the hub's client raises its own errors and its transport's
        pytest.skip(f"NOT CHECKED: {REAL_MODEL} could not be downloaded: {error}")
    return Path(folder)
