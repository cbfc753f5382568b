"""Reads warmup scripts, and the files that they name, from disk. No request can call this."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvgrove.errors import StartError
from kvgrove.gateway.jobs.warmup.script import (
    MAX_OPERATOR_BYTES,
    MAX_PROMPTS,
    WarmupScript,
    checked_script,
)
from kvgrove.gateway.refusal import Refusal
from kvgrove.system.tomlfile import as_text, parse_toml, read_bytes


def read_scripts(names: Sequence[str]) -> list[WarmupScript]:
    """The scripts in these files, each named for its file by default. Raises StartError."""
    scripts: dict[str, WarmupScript] = {}
    for name in dict.fromkeys(names):
        fields = parse_toml(read_bytes(name, MAX_OPERATOR_BYTES), name)
        fields.setdefault("name", Path(name).stem)
        try:
            _Inliner(Path(os.path.expanduser(name)).parent).inline(fields)
            script = checked_script(fields, by_operator=True)
        except (Refusal, StartError) as error:
            raise StartError(f"In {name}: {error}") from None
        if scripts.setdefault(script.name, script) is not script:
            raise StartError(f"Two warmup scripts are named {script.name!r}. Give {name} a `name`.")
    return list(scripts.values())


class _Inliner:
    """Puts each file's content in place of its name. Other faults are left to `checked_script`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_bytes = 0

    def inline(self, fields: dict[str, Any]) -> None:
        for index, prompt in _tables(fields.get("prompts"))[:MAX_PROMPTS]:
            path = f"prompts[{index}]"
            for at, message in _tables(prompt.get("messages")):
                self._replace(message, f"{path}.messages[{at}]", "content", str)
            self._replace(prompt, path, "system", str)
            self._replace(prompt, path, "tools", json.loads)
            self._replace(prompt, path, "messages", json.loads)

    def _replace(
        self, table: dict[str, Any], path: str, field: str, parse: Callable[[str], object]
    ) -> None:
        if (name := table.pop(f"{field}_file", None)) is None:
            return
        if field in table:
            raise StartError(f"`{path}` has both `{field}` and `{field}_file`. Keep one.")
        if not isinstance(name, str) or not name.isprintable():
            raise StartError(f"`{path}.{field}_file` must be a file's name, not {name!r:.80}.")
        file = str(self._folder / os.path.expanduser(name))
        data = read_bytes(file, MAX_OPERATOR_BYTES)
        self._read_bytes += len(data)
        if self._read_bytes > MAX_OPERATOR_BYTES:
            raise StartError(f"Its files come to more than {MAX_OPERATOR_BYTES} bytes, the limit.")
        try:
            table[field] = parse(as_text(data, file))
        except (ValueError, RecursionError) as error:
            raise StartError(f"{file} is not valid JSON: {error}.") from None


def _tables(value: object) -> list[tuple[int, dict[str, Any]]]:
    items = value if isinstance(value, list) else []
    return [(index, item) for index, item in enumerate(items) if isinstance(item, dict)]
