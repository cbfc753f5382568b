"""Turns a model's name into a local folder, with as little downloaded as serving needs."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from kvgrove.models.folder.identity import (
    CONFIG,
    OPTIONAL_FILES,
    TOKENIZER,
    WEIGHT_INDEX,
    weight_files,
)
from kvgrove.models.sharding import check_size

_ANSWER_SECONDS = 10
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_ADVICE = (
    "kvgrove does not apply adapters. Merge the adapter into its base model with PEFT's "
    "merge_and_unload(), and serve the result."
)
# The adapter's config is fetched only so that every start can tell of the adapter.
_OPTIONAL_FILES = (*OPTIONAL_FILES, _ADAPTER_CONFIG)


def locate_model(model: str, tensor_parallel_size: int = 1) -> Path:
    """The model's folder, downloaded if there is none of that name. Raises StartError."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        folder = Path(path).absolute()
    elif os.path.exists(path):
        raise StartError(
            f"{model} is a file. Give the folder that holds {CONFIG} and the safetensors weights."
        )
    else:
        folder = fetch_config(model).parent
        if _has_tokenizer_and_weights(folder):
            _fetch_optional_files(model, folder)
        else:
            check_size(read_config(folder), tensor_parallel_size)
            with _hub_errors(model):
                _download(model, folder)
    _report_adapter(model, folder)
    return folder


def fetch_config(model: str) -> Path:
    """A hub model's config file, from the cache if it is there. No weights are downloaded."""
    with _hub_errors(model):
        if isinstance(cached := try_to_load_from_cache(model, CONFIG), str):
            return Path(cached)
        folder = _fetch(model, None, [CONFIG, _ADAPTER_CONFIG])
    if (folder / CONFIG).is_file():
        return folder / CONFIG
    if (folder / _ADAPTER_CONFIG).is_file():
        raise _only_an_adapter(model)
    raise _lacks(model, CONFIG)


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    """Turn the hub client's errors into StartError."""
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise StartError(f"The model folder {model} does not exist.") from None
    try:
        yield
    except StartError:
        raise
    except Exception as error:
        # The hub's client lets the errors of its HTTP library through.
        raise StartError(_explain(model, error)) from error


def _report_adapter(model: str, folder: Path) -> None:
    """Warn of an adapter beside the weights. It is no error: merged models often keep theirs."""
    names = [name for name in _ADAPTER_FILES if (folder / name).is_file()]
    if not names:
        return
    if not (folder / CONFIG).is_file():
        raise _only_an_adapter(model)
    _say(
        f"{model} holds an adapter ({', '.join(names)}), and only the weights beside it are "
        f"served. {_ADAPTER_ADVICE}"
    )


def _has_tokenizer_and_weights(folder: Path) -> bool:
    present = {file.name for file in folder.iterdir() if file.is_file()}
    return present >= {TOKENIZER, *weight_files(folder, present)}


def _fetch_optional_files(model: str, folder: Path) -> None:
    """Fetch the small files that another program left out when it filled the cache."""
    try:
        _fetch(model, folder.name, [CONFIG, *_OPTIONAL_FILES])
    except Exception as error:  # the cached copy must serve without a network
        absent = [name for name in _OPTIONAL_FILES if not (folder / name).is_file()]
        _say(
            f"Serving the cached copy of {model} as it is. {constants.ENDPOINT} could not be asked "
            f"({type(error).__name__}) whether the model also has {', '.join(absent)}."
        )


def _download(model: str, folder: Path) -> None:
    commit = folder.name  # a snapshot's folder is named for it
    _say(f"Downloading {model} to {folder.parent.parent}")
    _fetch(model, commit, [CONFIG, TOKENIZER, WEIGHT_INDEX, *_OPTIONAL_FILES])
    offered = {file.path for file in get_cached_repo_tree(model, revision=commit)}
    weights = weight_files(folder, offered)
    for name in (TOKENIZER, *weights):
        if name not in offered:
            raise _lacks(model, name)
    _fetch(model, commit, weights)
    # A killed download leaves its part of a file behind, and nothing else would remove it.
    for name in offered:
        blob = (folder / name).resolve()
        for part in blob.parent.glob(f"{glob.escape(blob.name)}.*.incomplete"):
            part.unlink(missing_ok=True)


def _fetch(model: str, commit: str | None, names: Iterable[str]) -> Path:
    """Download those of the files that the model has, and return their folder.

    The client caches a commit's listing, so files that are all there need no network.
    """
    try:
        get_cached_repo_tree(model, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        # The client would wait for the listing without a time limit.
        HfApi(library_name="kvgrove").model_info(model, timeout=_ANSWER_SECONDS)
    patterns = [glob.escape(name) for name in names]
    return Path(
        snapshot_download(model, revision=commit, allow_patterns=patterns, library_name="kvgrove")
    )


def _only_an_adapter(model: str) -> StartError:
    return StartError(f"{model} holds an adapter and no base model. {_ADAPTER_ADVICE}")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _lacks(model: str, name: str) -> StartError:
    return StartError(
        f"{model} has no {name}. kvgrove needs a model as transformers saves it, "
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
