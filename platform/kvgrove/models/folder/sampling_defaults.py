"""The sampling values that a model's makers give in its generation_config.json."""

import math
from pathlib import Path
from typing import Any

from msgspec import structs

from kvgrove.errors import StartError
from kvgrove.models.folder.files import convert, read_optional_object
from kvgrove.protocol import SamplingDefaults

# The ranges that a request may ask for.
_RANGES = {
    "temperature": (0, 2, "a number from 0 to 2"),
    "top_p": (0, 1, "a number from 0 to 1"),
    "top_k": (-1, 2**31, "a positive whole number, or 0 or -1 for off"),
    "min_p": (0, 1, "a number from 0 to 1"),
    "repetition_penalty": (0.01, 100, "a number from 0.01 to 100"),
}


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    """The model's sampling defaults.

    A value that is missing or null stays OpenAI's. Raises StartError for a bad one.
    """
    path = folder / "generation_config.json"
    saved = read_optional_object(path)
    values: dict[str, Any] = {}
    for name, (lowest, highest, expected) in _RANGES.items():
        if (value := saved.get(name)) is None:
            continue
        in_range = type(value) in (int, float) and lowest <= value <= highest
        if not in_range or (name == "top_k" and value != math.floor(value)):
            raise StartError(
                f"{name} in {path} must be {expected}, not {value!r:.80}. Correct it, or start "
                "with --generation-config none to ignore the file's sampling values."
            )
        values[name] = int(value) if name == "top_k" else float(value)
    source = f"suppress_tokens in {path}"
    suppressed = convert(saved.get("suppress_tokens") or (), tuple[int, ...], source)
    return SamplingDefaults(**values, suppress_tokens=suppressed)


def sampling_notes(defaults: SamplingDefaults) -> list[str]:
    """What the operator reads at the start, if the model's values are not OpenAI's."""
    usual = SamplingDefaults()
    changed = [
        f"{name} {list(value)}" if isinstance(value, tuple) else f"{name} {value:g}"
        for name, value in structs.asdict(defaults).items()
        if value != getattr(usual, name)
    ]
    if not changed:
        return []
    return [f"Sampling defaults from generation_config.json: {', '.join(changed)}."]
