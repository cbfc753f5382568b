"""Turns a model's name into a local folder, with as little downloaded as serving needs.

Files are fetched one by one: `snapshot_download` needs a listing route that some mirrors lack.
"""

import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from kvgrove.models.folder.identity import (
    CONFIG,
    OPTIONAL_FILES,
    QUANT_CONFIGS,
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
        with _hub_errors(model):
            folder = _snapshot_folder(model)
            if _has_tokenizer_and_weights(folder):
                _complete(model, folder, _OPTIONAL_FILES)
            else:
                _download(model, folder, tensor_parallel_size)
    _report_adapter(model, folder)
    return folder


def fetch_config(model: str) -> Path:
    """A hub model's config file, with its quantisation configs beside it. Raises StartError."""
    with _hub_errors(model):
        folder = _snapshot_folder(model)
        _complete(model, folder, QUANT_CONFIGS)
    return folder / CONFIG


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


def _snapshot_folder(model: str) -> Path:
    """The cache's folder that has the model's config. It is named for its commit."""
    if isinstance(cached := try_to_load_from_cache(model, CONFIG), str):
        return Path(cached).parent
    offered = _offered_files(model)
    if CONFIG not in offered:
        raise _only_an_adapter(model) if _ADAPTER_CONFIG in offered else _lacks(model, CONFIG)
    return Path(hf_hub_download(model, CONFIG)).parent


def _has_tokenizer_and_weights(folder: Path) -> bool:
    present = {file.name for file in folder.iterdir() if file.is_file()}
    return present >= {TOKENIZER, *weight_files(folder, present)}


def _complete(model: str, folder: Path, names: Iterable[str]) -> None:
    """Fetch the optional files of which the cache knows nothing, if the hub can be reached."""
    commit = folder.name
    unknown = [name for name in names if not try_to_load_from_cache(model, name, revision=commit)]
    if not unknown:
        return
    try:
        offered = _offered_files(model, commit)
    except Exception as error:  # the cached copy must serve without a network
        _say(
            f"Using the cached copy of {model} as it is. {constants.ENDPOINT} could not be asked "
            f"({type(error).__name__}) whether the model also has {', '.join(unknown)}."
        )
        return
    _fetch(model, folder, unknown, offered)


def _download(model: str, folder: Path, tensor_parallel_size: int) -> None:
    offered = _offered_files(model, folder.name)
    _fetch(model, folder, QUANT_CONFIGS, offered)
    check_size(read_config(folder), tensor_parallel_size)
    _fetch(model, folder, (TOKENIZER, WEIGHT_INDEX, *_OPTIONAL_FILES), offered)
    weights = weight_files(folder, offered)
    for name in (TOKENIZER, *weights):
        if name not in offered:
            raise _lacks(model, name)
    for number, name in enumerate(weights, start=1):
        _say(f"Downloading {name} ({number} of {len(weights)}) to {folder.parent.parent}")
        _fetch(model, folder, [name], offered)


def _offered_files(model: str, commit: str | None = None) -> set[str]:
    """The names of the model's files, at `commit` or else at the newest one."""
    # Unlike a download, this call is not retried, so a wrong name or no network fails at once.
    listing = HfApi().model_info(model, timeout=_ANSWER_SECONDS)
    if commit is not None and listing.sha != commit:
        listing = HfApi().model_info(model, revision=commit, timeout=_ANSWER_SECONDS)
    return {file.rfilename for file in listing.siblings or ()}


def _fetch(model: str, folder: Path, names: Iterable[str], offered: Container[str]) -> None:
    """Download the files that the model has. Note the others, so that no later start asks."""
    for name in names:
        if name not in offered:
            note = folder.parent.parent / ".no_exist" / folder.name / name
            with suppress(OSError):  # the cache may be read-only
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            continue
        blob = Path(hf_hub_download(model, name, revision=folder.name)).resolve()
        # A killed download leaves its part of the file behind, and nothing else would remove it.
        for part in blob.parent.glob(f"{blob.name}.*.incomplete"):
            part.unlink(missing_ok=True)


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
