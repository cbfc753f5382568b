"""One hash for a checkpoint: its weights, config and tokenizer, wherever its folder is.

Every byte is read, since neither a size nor a time proves that a file is unchanged. Imports no
torch.
"""

import hashlib
import json
import os
import threading
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kvgrove.errors import StartError
from kvgrove.models.folder.files import read_text

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
QUANT_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    *QUANT_CONFIGS,
)

# Threads share out pieces, so one large file hashes as fast as many. Clients pin the hash, so
# this size and the way that pieces are joined never change.
_PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_MAX_THREADS = 16


def weight_files(folder: Path, names: Container[str]) -> list[str]:
    """The files that the loader will read. Like transformers, it prefers the single file."""
    if WEIGHTS in names or WEIGHT_INDEX not in names:
        return [WEIGHTS]
    index = folder / WEIGHT_INDEX
    try:
        return sorted({os.fspath(n) for n in json.loads(read_text(index))["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise StartError(f"{index} is damaged: it has no readable weight_map.") from None


class CheckpointHash:
    """A checkpoint's hash, computed in the background. Make it before loading the model.

    Gateway and worker then read the files at about the same time as the loader, so the page cache
    serves most of their reads.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outcome: Future[str] = Future()
        self._stamps: dict[str, tuple[int, int, int]] = {}
        try:
            self._stamps = _stamps(folder)
        except (OSError, ValueError, StartError) as error:
            # The loader explains a broken folder better, and its turn comes first.
            self._outcome.set_exception(error)
        else:
            threading.Thread(target=self._run, name="checkpoint-hash", daemon=True).start()

    def result(self) -> str:
        """The hash. Blocks, and raises StartError if a file changed while it was read."""
        try:
            digest = self._outcome.result()
            changes = self._stamps.items() ^ _stamps(self._folder).items()
        except (OSError, ValueError) as error:
            raise StartError(f"Cannot read the model in {self._folder}: {error}.") from error
        if changes:
            raise StartError(
                f"{self._folder / min(changes)[0]} changed while the model was loading. "
                "Start again when the files are complete."
            )
        return digest

    def _run(self) -> None:
        try:
            self._outcome.set_result(self._digest())
        except Exception as error:
            self._outcome.set_exception(error)

    def _digest(self) -> str:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            pieces = {
                name: [
                    threads.submit(_hash_piece, self._folder / name, start)
                    for start in range(0, size_bytes, _PIECE_BYTES)
                ]
                for name, (size_bytes, _, _) in self._stamps.items()
            }
        listing = {name: [piece.result() for piece in each] for name, each in pieces.items()}
        digest = hashlib.sha256(json.dumps(listing, sort_keys=True).encode())
        return f"fp_{digest.hexdigest()[:32]}"


def _stamps(folder: Path) -> dict[str, tuple[int, int, int]]:
    present = {file.name for file in folder.iterdir() if file.is_file()}
    names = [name for name in (CONFIG, TOKENIZER, *OPTIONAL_FILES) if (folder / name).is_file()]
    if WEIGHTS not in present:
        names.append(WEIGHT_INDEX)
    found = {name: (folder / name).stat() for name in (*names, *weight_files(folder, present))}
    return {
        name: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found.items()
    }


def _hash_piece(path: Path, start: int) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            if not (read_bytes := file.readinto(buffer)):
                break
            digest.update(buffer[:read_bytes])
    return digest.hexdigest()
