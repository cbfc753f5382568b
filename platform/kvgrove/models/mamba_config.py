"""Reads the keys of config.json that the families with Mamba-2 layers share."""

import math
from typing import Any

from kvgrove.models.unsupported import Unsupported

_TAGGED_INFINITY = {"__float__": "Infinity"}  # transformers saves it so, since JSON has none


def read_dt_limits(key: str, value: list[Any] | None) -> tuple[float, float]:
    match [math.inf if each == _TAGGED_INFINITY else each for each in value or (0, math.inf)]:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    raise Unsupported(key, value, "It must be a lower and an upper limit, neither below 0.")


def check_groups(key: str, groups: int, heads: int) -> None:
    if heads % groups:
        raise Unsupported(key, groups, f"It must divide the {heads} Mamba heads.")
