"""Placement on NUMA nodes, from a made-up machine's description."""

import os
import subprocess
import sys

import pytest

from kvgrove.system import numa
from kvgrove.system.numa import Node, nodes_of, read_nodes


def machine(*cores):
    return [Node(nth, frozenset(range(10 * nth, 10 * nth + n))) for nth, n in enumerate(cores)]


def test_nodes_are_read_in_order_with_only_the_allowed_cpus(tmp_path):
    for number, cpus in {10: [4, 5], 2: [0, 1, 12], 3: [], 4: [7]}.items():
        (folder := tmp_path / f"node{number}").mkdir()
        for name in ("cpulist", "cpumap", *(f"cpu{cpu}" for cpu in cpus)):
            (folder / name).touch()
    assert read_nodes({0, 4, 5, 12}, tmp_path) == [(2, {0, 12}), (10, {4, 5})]


@pytest.mark.parametrize(
    ("cores", "expected"),
    [
        ((4, 4), [[0, 1]]),
        ((4, 4), [[0], [1]]),
        ((4, 4), [[0], [0], [1], [1]]),
        ((4, 4, 4, 4), [[0, 1], [2, 3]]),
        ((4, 4), [[0, 1]] * 3),
        ((4, 1), [[0, 1]] * 2),
    ],
)
def test_processes_get_equal_shares_of_the_nodes_or_all_of_them(cores, expected):
    shares = [nodes_of(machine(*cores), index, len(expected)) for index in range(len(expected))]
    assert [[node.number for node in share] for share in shares] == expected


@pytest.mark.skipif(not os.path.exists("/sys/devices/system/node"), reason="no NUMA in this kernel")
@pytest.mark.parametrize(
    ("cores", "processes", "calls"),
    [((2,), 2, []), ((1, 1), 2, [{10}]), ((1, 1), 1, [{0, 10}, [0, 1]])],
)
def test_memory_is_interleaved_only_over_several_nodes(monkeypatch, cores, processes, calls):
    made = []
    monkeypatch.setattr(numa, "read_nodes", lambda allowed: machine(*cores))
    monkeypatch.setattr(numa, "bind_threads", made.append)
    monkeypatch.setattr(numa, "interleave_memory", made.append)
    numa.follow_nodes(processes - 1, processes)
    assert made == calls


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="no NUMA in this kernel")
def test_linux_takes_the_binding_and_the_policy():
    script = """
import os, threading
from kvgrove.system import numa
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
node = numa.read_nodes(os.sched_getaffinity(0))[0]
numa.bind_threads({min(node.cpus)})
assert os.sched_getaffinity(thread.native_id) == {min(node.cpus)}
numa.interleave_memory([node.number])
print(node.number, open("/proc/self/numa_maps").read().split()[1])
"""
    node, policy = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    if policy == "default":
        pytest.skip("this container forbids memory policies")
    assert policy == f"interleave:{node}"
