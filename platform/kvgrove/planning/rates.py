"""The speeds that the engine reaches on a GPU and its host: measured, or else assumed."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvgrove.errors import StartError
from kvgrove.planning.gpus import GPU
from kvgrove.system.tomlfile import read_toml

# Of a data sheet's figures. docs/reference/commands.md lists the assumptions.
BANDWIDTH_SHARE = 0.75
FLOPS_SHARE = 0.5

_Rate = Annotated[float, Meta(ge=0.001, le=10**6)]
_Microseconds = Annotated[float, Meta(ge=0, le=10**6)]


class Rates(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    measured_on: str | None = None  # the card's name
    gb_per_second: _Rate  # at which a decode step streams the weights
    tflops: _Rate  # of a long prompt in 16 bits
    host_step_us: _Microseconds = 300
    host_sequence_us: _Microseconds = 6  # more, for each sequence in the step
    host_operation_us: _Microseconds = 22  # to launch one operation, in a step with no CUDA graph


def assumed_rates(gpu: GPU) -> Rates:
    return Rates(gb_per_second=gpu.gb_per_second * BANDWIDTH_SHARE, tflops=gpu.tflops * FLOPS_SHARE)


def read_rates(name: str) -> Rates:
    """From a TOML file, such as `make gpu-check` writes."""
    try:
        return msgspec.convert({"measured_on": name} | read_toml(name), Rates)
    except msgspec.ValidationError as error:
        raise StartError(f"{name} is not a file of rates: {error}.") from None
