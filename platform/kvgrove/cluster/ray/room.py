"""How many workers fit on a cluster's nodes. Resources have Ray's names and units."""

from collections.abc import Iterable, Mapping, Sequence

Resources = Mapping[str, float]


def places(nodes: Iterable[Resources], worker: Resources) -> int:
    """A worker lies on one node, with all its ranks."""
    needs = [(name, amount) for name, amount in worker.items() if amount]
    return sum(max(int(min(node.get(n, 0) // amount for n, amount in needs)), 0) for node in nodes)


def bundle_of(nodes: Sequence[Resources], replicas: int, gpus: int, cpus: int) -> dict[str, float]:
    """With `cpus` at 0: two for each GPU, or the most that leave room for one more replica."""
    if gpus:
        return {"CPU": cpus or 2 * gpus, "GPU": gpus}
    if not cpus:
        most = int(max((node.get("CPU", 0) for node in nodes), default=0))
        cpus = next((n for n in range(most, 0, -1) if places(nodes, {"CPU": n}) > replicas), 1)
    return {"CPU": cpus}


def described(worker: Resources) -> str:
    words = [
        f"{amount / 2**30:.2f} GiB of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in worker.items()
    ]
    return " and ".join(words)
