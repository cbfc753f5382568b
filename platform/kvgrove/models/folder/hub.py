"""Turns a model's name into a local folder, with as little downloaded as serving needs."""

import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from kvgrove.models.folder.identity import (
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
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_ADVICE = (
    "kvgrove does not apply adapters. Merge the adapter into its base model with PEFT's "
    "merge_and_unload(), and serve the result."
)
# The adapter's config is fetched only so that every start can tell of the adapter.
_OPTIONAL_FILES = (*OPTIONAL_FILES, _ADAPTER_CONFIG)


def locate_model(model: str, tensor_parallel_size: int = 1) -> Path:
    """An existing folder wins over a hub name. Blocks while it downloads; raises StartError."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        folder = Path(path).absolute()
    elif os.path.exists(path):
        raise StartError(
            f"{model} is a file. Give the folder that holds {CONFIG} and the safetensors weights."
        )
    else:
        with _asking_the_hub(model):
            folder = _cached_copy(model) or _download(model, tensor_parallel_size)
    _report_adapter(model, folder)
    return folder


def fetch_config(model: str) -> Path:
    """A hub model's config file, from the cache if it is there. Nothing else is downloaded."""
    with _asking_the_hub(model):
        if isinstance(cached := try_to_load_from_cache(model, CONFIG), str):
            return Path(cached)
        api = HfApi(library_name="kvgrove")
        _require_config(model, _offered_files(api, model))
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


def _report_adapter(model: str, folder: Path) -> None:
    """Merged models often keep their adapter's files, so those alone do not stop the start."""
    names = [name for name in _ADAPTER_FILES if (folder / name).is_file()]
    if not names:
        return
    if not (folder / CONFIG).is_file():
        raise _only_an_adapter(model)
    _say(
        f"{model} holds an adapter ({', '.join(names)}), and only the weights beside it are "
        f"served. {_ADAPTER_ADVICE}"
    )


def _cached_copy(model: str) -> Path | None:
    """The cache's copy with its optional files completed, if it has the tokenizer and weights."""
    config = try_to_load_from_cache(model, CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    present = {file.name for file in folder.iterdir() if file.is_file()}
    if not present >= {TOKENIZER, *weight_files(folder, present)}:
        return None
    _complete(model, folder)
    return folder


def _complete(model: str, folder: Path) -> None:
    """Fetch the optional files that another program left out when it filled the cache."""
    unknown = [
        name
        for name in _OPTIONAL_FILES
        if try_to_load_from_cache(model, name, revision=folder.name) is None
    ]
    if not unknown:
        return
    api = HfApi(library_name="kvgrove")
    try:
        offered = _offered_files(api, model, folder.name)
    except Exception as error:  # the cached copy must serve without a network
        _say(
            f"Serving the cached copy of {model} as it is. {constants.ENDPOINT} could not be asked "
            f"({type(error).__name__}) whether the model also has {', '.join(unknown)}."
        )
        return
    _fetch_optional_files(api, model, folder, offered)


def _offered_files(api: HfApi, model: str, commit: str | None = None) -> set[str]:
    """The names of the model's files, at `commit` or else at the newest one."""
    # Unlike a download, this call is not retried, so a wrong name or no network fails at once.
    listing = api.model_info(model, timeout=_ANSWER_SECONDS)
    if commit is not None and listing.sha != commit:
        listing = api.model_info(model, revision=commit, timeout=_ANSWER_SECONDS)
    return {file.rfilename for file in listing.siblings or ()}


def _download(model: str, tensor_parallel_size: int) -> Path:
    api = HfApi(library_name="kvgrove")
    offered = _offered_files(api, model)
    _require_config(model, offered)
    folder = Path(api.hf_hub_download(model, CONFIG, tqdm_class=_Progress)).parent
    check_size(read_config(folder), tensor_parallel_size)
    _require(model, offered, TOKENIZER)
    _require(model, offered, WEIGHTS, WEIGHT_INDEX)
    _say(f"Downloading {model} to {folder.parent.parent}")
    _fetch_optional_files(api, model, folder, offered)
    for name in (TOKENIZER, WEIGHT_INDEX):
        if name in offered:
            _fetch(api, model, folder, name)
    weights = weight_files(folder, offered)
    for name in weights:
        _require(model, offered, name)
    for name in weights:
        _fetch(api, model, folder, name)
    return folder


def _fetch_optional_files(api: HfApi, model: str, folder: Path, offered: Container[str]) -> None:
    """Those that the model lacks are noted as the hub's client does, so no later start asks."""
    for name in _OPTIONAL_FILES:
        if name in offered:
            _fetch(api, model, folder, name)
            continue
        note = folder.parent.parent / ".no_exist" / folder.name / name
        with suppress(OSError):  # the cache may be read-only
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def _fetch(api: HfApi, model: str, folder: Path, name: str) -> None:
    if (folder / name).is_file():
        return
    # A snapshot's folder is named for its commit, which keeps all files to one revision.
    file = api.hf_hub_download(model, name, revision=folder.name, tqdm_class=_Progress)
    # A killed download leaves its part of the file behind, and nothing else would remove it.
    blob = Path(file).resolve()
    for part in blob.parent.glob(f"{blob.name}.*.incomplete"):
        part.unlink(missing_ok=True)


def _require_config(model: str, offered: Container[str]) -> None:
    if CONFIG not in offered and _ADAPTER_CONFIG in offered:
        raise _only_an_adapter(model)
    _require(model, offered, CONFIG)


def _only_an_adapter(model: str) -> StartError:
    return StartError(f"{model} holds an adapter and no base model. {_ADAPTER_ADVICE}")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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
