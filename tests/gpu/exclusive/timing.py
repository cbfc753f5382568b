"""How the benchmarks time the device and an engine."""

import time
from statistics import median

import torch

from tests.kernels.backends import ON_GPU


def seconds(work, repeats=20):
    """The median time of the device's part. A graph leaves out Python's, as it does in service."""
    if not ON_GPU:
        return wall_seconds(work)
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    for _ in range(repeats // 2):
        graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return median(marks[n].elapsed_time(marks[n + 1]) for n in range(repeats)) / 1000


def wall_seconds(work):
    """By the host's clock, from an idle device until `work` returns."""
    if ON_GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
