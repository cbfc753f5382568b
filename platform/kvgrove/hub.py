"""Turns a model's name into a local folder, with as little downloaded as serving needs."""

import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from kvgrove.models.identity import (
    CONFIG,
    OPTIONAL_FILES,
    TOKENIZER,
    WEIGHT_INDEX,
    WEIGHTS,
    weight_files,
)
from kvgrove.models.sharding import check_size

_ANSWER_SECONDS = 10
_LOG_LINE_SECONDS = 5
_QUIET_SECONDS = 0.5  # a file that arrives sooner shows no progress


def locate_model(model: str, tensor_parallel_size: int = 1) -> Path:
    """An existing folder wins over a hub name. Blocks while it downloads; raises StartError."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path).absolute()
    if os.path.exists(path):
        raise StartError(
            f"{model} is a file. Give the folder that holds {CONFIG} and the safetensors weights."
        )
    with _asking_the_hub(model):
        return _complete_copy(model) or _download(model, tensor_parallel_size)


def fetch_config(model: str) -> Path:
    """A hub model's config file, from the cache if it is there. Nothing else is downloaded."""
    with _asking_the_hub(model):
        if isinstance(cached := try_to_load_from_cache(model, CONFIG), str):
            return Path(cached)
        api = HfApi(library_name="kvgrove")
        _require(model, _offered_files(api, model), CONFIG)
        return Path(api.hf_hub_download(model, CONFIG, tqdm_class=_Progress))


@contextmanager
def _asking_the_hub(model: str) -> Iterator[None]:
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise StartError(f"The model folder {model} does not exist.") from None
    try:
        yield
    except StartError:
        raise
    except Exception as error:
        # The hub's client lets through the errors of its HTTP library, which differs by version.
        raise StartError(_explain(model, error)) from error


def _complete_copy(model: str) -> Path | None:
    """Weights are fetched last, so a copy that has them all lacks no optional file either."""
    config = try_to_load_from_cache(model, CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    present = {file.name for file in folder.iterdir() if file.is_file()}
    return folder if present >= {TOKENIZER, *weight_files(folder, present)} else None


def _offered_files(api: HfApi, model: str) -> set[str]:
    # Unlike a download, this call is not retried, so a wrong name or no network fails at once.
    listing = api.model_info(model, timeout=_ANSWER_SECONDS)
    return {file.rfilename for file in listing.siblings or ()}


def _download(model: str, tensor_parallel_size: int) -> Path:
    api = HfApi(library_name="kvgrove")
    offered = _offered_files(api, model)
    _require(model, offered, CONFIG)
    folder = Path(api.hf_hub_download(model, CONFIG, tqdm_class=_Progress)).parent
    check_size(read_config(folder), tensor_parallel_size)
    _require(model, offered, TOKENIZER)
    _require(model, offered, WEIGHTS, WEIGHT_INDEX)
    print(f"Downloading {model} to {folder.parent.parent}", file=sys.stderr, flush=True)

    def fetch(name: str) -> None:
        # A snapshot's folder is named for its commit, which keeps all files to one revision.
        file = api.hf_hub_download(model, name, revision=folder.name, tqdm_class=_Progress)
        # A killed download leaves its part of the file behind, and nothing else would remove it.
        blob = Path(file).resolve()
        for part in blob.parent.glob(f"{blob.name}.*.incomplete"):
            part.unlink(missing_ok=True)

    for name in (*OPTIONAL_FILES, TOKENIZER, WEIGHT_INDEX):
        if name in offered:
            fetch(name)
    weights = weight_files(folder, offered)
    for name in weights:
        _require(model, offered, name)
    for name in weights:
        fetch(name)
    return folder


def _require(model: str, offered: Container[str], *alternatives: str) -> None:
    if not any(name in offered for name in alternatives):
        raise StartError(
            f"{model} has no {alternatives[0]}. kvgrove needs a model as transformers saves it, "
            f"with {CONFIG}, {TOKENIZER} and safetensors weights."
        )


def _explain(model: str, error: Exception) -> str:
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Ask for access at {constants.ENDPOINT}/{model}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{model} is neither a folder here nor a model on {constants.ENDPOINT}. "
            f"Check the name; for a private model, {log_in}."
        )
    start = f"{model} is not a folder here and the cache has no complete copy of it"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{start}, and HF_HUB_OFFLINE forbids a download."
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        return f"{start}, and {constants.ENDPOINT} answered HTTP {error.response.status_code}."
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        return (
            f"Cannot save {model} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "HF_HOME chooses another place."
        )
    return (
        f"{start}, and the download from {constants.ENDPOINT} failed ({error}). "
        "Check the network and start again; finished files are kept."
    )


class _Progress(tqdm):
    """A bar on a terminal. In a log, where the hub's own bar is silent, a line now and then."""

    def __init__(self, *args: Any, **options: Any) -> None:
        name = options.get("desc", "").rpartition("/")[2]
        options.update(desc=name, disable=False, delay=_QUIET_SECONDS)
        if not sys.stderr.isatty():
            line = "{desc}: {n_fmt}B of {total_fmt}B, {remaining} left"
            options.update(bar_format=line, mininterval=_LOG_LINE_SECONDS)
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if sys.stderr.isatty():
            return bool(super().display(msg, pos))
        print(self, file=sys.stderr, flush=True)
        return False
