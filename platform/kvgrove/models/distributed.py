"""Several ranks on one machine, over torch.distributed: NCCL on GPUs and gloo on a CPU."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from kvgrove.errors import RankLost, StartError
from kvgrove.models.group import Group

# The longest wait is for the slowest rank's weights. An idle rank waits in no collective, and a
# dead one is noticed by its socket.
_TIMEOUT = timedelta(minutes=30)
# Left to themselves, both libraries listen on an address that other hosts can reach, and neither
# checks who connects.
_LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",  # in place of InfiniBand and plug-ins; NVLink and PCIe are not affected
    "NCCL_RAS_ENABLE": "0",
}


class DistributedGroup(Group):
    """A process has at most one. Only `least` makes the host wait for a GPU."""

    def __init__(self, rank: int, size: int, meeting_file: str, device: torch.device) -> None:
        """Returns once all ranks have joined through `meeting_file`, which starts empty."""
        self.rank = rank
        self.size = size
        self._device = device
        library = "nccl" if device.type == "cuda" else "gloo"
        if not (distributed.is_available() and distributed.is_backend_available(library)):
            raise StartError(
                f"--tensor-parallel-size needs {library}, which torch {torch.__version__} lacks."
            )
        # Its name until torch 2.13 is deprecated from then on.
        self._all_gather = getattr(
            distributed, "all_gather_single", distributed.all_gather_into_tensor
        )
        os.environ.update(_LOOPBACK_ONLY)
        os.environ.pop("NCCL_COMM_ID", None)  # an address to listen on
        # NCCL would map a graph's buffers into the other ranks, but sizing frees its trial graphs.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        _together(
            distributed.init_process_group,
            library,
            store=distributed.FileStore(meeting_file, size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
            # NCCL then connects at once, and not in the first collective.
            device_id=device if device.type == "cuda" else None,
        )

    def all_reduce(self, partial: Tensor) -> Tensor:
        _together(distributed.all_reduce, partial)
        return partial

    def gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty((self.size, *part.shape))
        _together(self._all_gather, parts.view(-1), part.reshape(-1))
        return parts

    def share(self, values: Tensor) -> Tensor:
        _together(distributed.broadcast, values, 0)
        return values

    def least(self, value: int) -> int:
        values = torch.tensor([value], device=self._device)
        _together(distributed.all_reduce, values, distributed.ReduceOp.MIN)
        return int(values.item())


def _together(collective: Callable[..., object], *args: Any, **options: Any) -> None:
    try:
        collective(*args, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no narrower type for a closed connection
        raise RankLost(str(error)) from error
