"""Gives each rank its device or its share of the CPU, and joins it to the others."""

import sys
from pathlib import Path

import torch
from msgspec.structs import replace

from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from kvgrove.models.group import Group
from kvgrove.models.sharding import check_size
from kvgrove.protocol import EngineSettings
from kvgrove.system import numa


def check_ranks(settings: EngineSettings) -> None:
    """Raises StartError for a size that the model or the machine cannot have. Loads nothing."""
    size = settings.tensor_parallel_size
    check_size(read_config(Path(settings.model_folder)), size)
    if sys.platform != "linux":
        raise StartError("A --tensor-parallel-size above 1 needs Linux.")
    first = _first_gpu(settings)
    if first is not None and first + size > torch.cuda.device_count():
        raise StartError(
            f"--tensor-parallel-size is {size}, which needs cuda:{first} to "
            f"cuda:{first + size - 1}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices."
        )


def replica_device(settings: EngineSettings) -> EngineSettings:
    """The settings with this replica's first GPU. Replicas take GPUs in turn."""
    if settings.replicas == 1 or (first := _first_gpu(settings)) is None:
        return settings
    size, index = settings.tensor_parallel_size, settings.replica_index
    places = max((torch.cuda.device_count() - first) // size, 1)
    if index >= places and settings.kv_cache_tokens is None:
        raise StartError(
            f"--replicas is {settings.replicas}, and torch sees GPUs for {places} from "
            f"cuda:{first} on. Replicas can share a GPU if --kv-cache-tokens limits their pools."
        )
    return replace(settings, device=f"cuda:{first + index % places * size}")


def place_rank(settings: EngineSettings, rank: int) -> EngineSettings:
    """The settings with this rank's device. Call it once, before choosing a back end."""
    size = settings.tensor_parallel_size
    if (processes := size * settings.replicas) > 1:
        torch.set_num_threads(max(torch.get_num_threads() // processes, 1))
    if is_on_cpu(settings):
        is_shared = settings.replica.startswith("shared-")  # dedicated workers come and go
        index, count = (settings.replica_index * size + rank, processes) if is_shared else (0, 1)
        numa.follow_nodes(index, count)
    if size == 1:
        return settings
    first = _first_gpu(settings)
    return replace(settings, device="cpu" if first is None else f"cuda:{first + rank}")


def join(rank: int, size: int, meeting_file: str, device: torch.device) -> Group:
    if size == 1:
        return Group()
    if not meeting_file:
        raise ValueError("Only a worker process can start several ranks.")
    from kvgrove.models.distributed import DistributedGroup

    return DistributedGroup(rank, size, meeting_file, device)


def is_on_cpu(settings: EngineSettings) -> bool:
    return settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available())


def _first_gpu(settings: EngineSettings) -> int | None:
    if is_on_cpu(settings):
        return None
    return int(settings.device.partition(":")[2] or 0)
