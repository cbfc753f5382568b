"""Keeps a CPU worker's threads and memory on the same NUMA nodes."""

import ctypes
import os
import platform
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NODES = Path("/sys/devices/system/node")
# From Linux's headers. libc has no function for these calls.
_GET_AND_SET_MEMPOLICY = {"x86_64": (239, 238), "aarch64": (236, 237)}
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_MASK_BITS = 1024


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]


def follow_nodes(index: int, processes: int) -> None:
    """Place this process, one of several that share the machine. Call it before loading weights.

    On one node, Linux gives it that node's memory. Over several, its memory is interleaved: every
    thread reads all the weights, and one node's memory would have to serve them all.
    """
    if not _NODES.exists() or len(nodes := read_nodes(os.sched_getaffinity(0))) < 2:
        return
    own = nodes_of(nodes, index, processes)
    bind_threads({cpu for node in own for cpu in node.cpus})
    if len(own) > 1:
        interleave_memory([node.number for node in own])


def read_nodes(allowed_cpus: Collection[int], folder: Path = _NODES) -> list[Node]:
    """The nodes that have any of the allowed CPUs, with only those."""
    nodes = []
    for path in folder.glob("node[0-9]*"):
        cpus = {int(link.name.removeprefix("cpu")) for link in path.glob("cpu[0-9]*")}
        if usable := frozenset(cpus.intersection(allowed_cpus)):
            nodes.append(Node(int(path.name.removeprefix("node")), usable))
    return sorted(nodes)


def nodes_of(nodes: Sequence[Node], index: int, processes: int) -> Sequence[Node]:
    """Processes have equal numbers of threads, so they get equal shares of the nodes, or all."""
    divides = processes % len(nodes) == 0 or len(nodes) % processes == 0
    if not divides or len({len(node.cpus) for node in nodes}) > 1:
        return nodes
    first = index * len(nodes) // processes
    return nodes[first : first + max(len(nodes) // processes, 1)]


def bind_threads(cpus: Collection[int]) -> None:
    """All of this process's threads, and so all that they start."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # it has ended
            os.sched_setaffinity(int(thread), cpus)


def interleave_memory(numbers: Collection[int]) -> None:
    """For this thread and those that it starts.

    A policy that the operator has set stays, and so does the default if a container forbids this.
    """
    if (calls := _GET_AND_SET_MEMPOLICY.get(platform.machine())) is None:
        return
    get_policy, set_policy = map(ctypes.c_long, calls)
    syscall = ctypes.CDLL(None).syscall
    mode = ctypes.c_int(_MPOL_DEFAULT)
    syscall(get_policy, ctypes.byref(mode), None, None, None, None)
    if mode.value == _MPOL_DEFAULT:
        mask = sum(1 << number for number in numbers).to_bytes(_MASK_BITS // 8, "little")
        syscall(set_policy, ctypes.c_long(_MPOL_INTERLEAVE), mask, ctypes.c_ulong(_MASK_BITS))
