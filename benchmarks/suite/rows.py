"""The suite's rows. Each is one run of all its contestants, so that its ratios hold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.suite.contestants import (
    FIRST_COME,
    INT4,
    INT4_INT8_KV,
    INT8,
    OURS,
    SMALL_POOL,
    SPECULATING,
    UNCACHED,
    UNCHUNKED,
    Peer,
)
from benchmarks.suite.servers import Server, Servers
from kvgrove.bench import fair, mixed
from kvgrove.bench.admin import AdminClient
from kvgrove.bench.driver import Run, alternate
from kvgrove.bench.workloads import WORKLOADS, Request, Scenario, Script, question, warm_up
from kvgrove.models.config import read_config
from kvgrove.models.sharding import Shard

_FILL_PROMPT_TOKENS = 1000
_MB = 10**6

Measure = Callable[[Servers, Sequence[str], Sequence[Script]], Iterator[Run]]


@dataclass(frozen=True)
class Row:
    measure: Measure
    own: tuple[str, ...]  # the kvgrove servers that it needs
    has_peers: bool = False
    repeats: int = 1

    def contestants(self, name: str, peers: Mapping[str, Peer]) -> list[str]:
        entered = [each for each, peer in peers.items() if peer.rows is None or name in peer.rows]
        return [*self.own, *(entered if self.has_peers else ())]


def _ready(servers: Servers, names: Sequence[str], script: Script) -> list[Server]:
    """With new tenants, since an earlier row may have deleted its own."""
    ready = [servers.get(name) for name in names]
    for server in ready:
        server.target.prepare((), server.admin_key, None)
        server.target.chat(warm_up(script))
    servers.settle()
    return ready


def _admin(server: Server) -> AdminClient:
    return AdminClient(server.target, server.admin_key or "")


def _side_by_side(*workloads: str) -> Measure:
    def measure(servers: Servers, names: Sequence[str], scripts: Sequence[Script]) -> Iterator[Run]:
        plan = [[each for name in workloads for each in WORKLOADS[name](s)] for s in scripts]
        return alternate(plan, [server.target for server in _ready(servers, names, scripts[0])])

    return measure


def _stall(servers: Servers, names: Sequence[str], scripts: Sequence[Script]) -> Iterator[Run]:
    pacing = {"target_itl_ms": 1000 * _admin(servers.get(OURS)).target_itl_seconds()}
    for run in _side_by_side("stall")(servers, names, scripts):
        yield Run(run.scenario, run.target, run.seconds, run.replies, pacing)


def _mixed(servers: Servers, names: Sequence[str], scripts: Sequence[Script]) -> Iterator[Run]:
    ready = _ready(servers, names, scripts[0])
    itl_seconds = _admin(ready[0]).target_itl_seconds()
    return mixed.measure([server.target for server in ready], scripts, itl_seconds)


def _fair(servers: Servers, names: Sequence[str], scripts: Sequence[Script]) -> Iterator[Run]:
    (server,) = _ready(servers, names, scripts[0])
    return fair.measure(server.target, _admin(server), None, scripts)


def _start(servers: Servers, names: Sequence[str], scripts: Sequence[Script]) -> Iterator[Run]:
    for _ in scripts:
        servers.stop(OURS)
        seconds = servers.get(OURS).start_seconds
        yield Run(Scenario("start", (), []), OURS, seconds, [], {"start_seconds": seconds})


def _memory(servers: Servers, names: Sequence[str], scripts: Sequence[Script]) -> Iterator[Run]:
    """The pool is filled first: its untouched pages are not resident, and would hide the rest."""
    (server,) = _ready(servers, names, scripts[0])
    config, pool_tokens = read_config(servers.model), _admin(server).pool().capacity_tokens
    value_mb = (4 if config.dtype == "float32" else 2) / _MB
    shard = Shard(config)
    weights_mb = shard.parameters * value_mb
    pool_mb = pool_tokens * shard.kv_values_per_token * value_mb
    for script in scripts:
        count = pool_tokens // _FILL_PROMPT_TOKENS + 2
        systems = [script.system(f"memory {each}", _FILL_PROMPT_TOKENS) for each in range(count)]
        requests = [[Request([system, question("fees")], 16)] for system in systems]
        scenario = Scenario("memory", (), requests, concurrency=count)
        (run,) = alternate([[scenario]], [server.target])
        resident_mb = server.resident_bytes() / _MB
        sizes = {"resident_mb": resident_mb, "weights_mb": weights_mb, "pool_mb": pool_mb}
        sizes["other_mb"] = resident_mb - weights_mb - pool_mb
        yield Run(scenario, run.target, run.seconds, [], sizes)


# Those with peers are together, so that a peer is started once.
ROWS = {
    "start": Row(_start, (OURS,), repeats=3),
    "memory": Row(_memory, (SMALL_POOL,)),
    "agents": Row(_side_by_side("agents"), (OURS, INT8, INT4, INT4_INT8_KV), has_peers=True),
    "fanout": Row(
        _side_by_side("fanout"), (OURS, INT8, INT4, INT4_INT8_KV), has_peers=True, repeats=3
    ),
    "cold": Row(_side_by_side("cold"), (OURS, INT8, INT4), has_peers=True, repeats=3),
    "chat": Row(_side_by_side("chat"), (OURS, UNCACHED), has_peers=True),
    "stall": Row(_stall, (OURS, UNCHUNKED), repeats=2),
    "mixed": Row(_mixed, (OURS, FIRST_COME)),
    "fair": Row(_fair, (OURS,)),
    "speculation": Row(_side_by_side("copy", "prose"), (SPECULATING, OURS), repeats=2),
}
