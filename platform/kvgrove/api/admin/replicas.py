"""The operator's view of the replicas, and the orders that one can be given."""

import asyncio
import time

from litestar import get, post
from msgspec import Struct

from kvgrove.api.admin.input import read_struct
from kvgrove.api.http.context import OPERATE, READ, HttpRequest, admin_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.replica import Order, Replica, Role, State
from kvgrove.cluster.router import Policy
from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove.gateway.state import ServerState
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.store import TenantStore

# A worker answers between steps. One that takes longer is shown as it last answered.
_PATIENCE_SECONDS = 0.5


class ReplicaReport(Struct, kw_only=True):
    name: str
    state: State
    role: Role
    tenant: str | None  # if it is dedicated
    device: str | None
    restarts: int
    error: str | None  # why its last worker ended or did not start
    uptime_seconds: float | None
    running_sequences: int
    waiting_sequences: int
    capacity_tokens: int
    free_tokens: int
    cached_tokens: int
    held_tokens: int
    prompt_tokens: int
    hit_tokens: int
    hit_rate: float


class NoFields(Struct, forbid_unknown_fields=True):
    """The body may be left out."""


class Replicas(Struct, kw_only=True):
    object: str = "list"
    routing_policy: Policy
    data: list[ReplicaReport]


@get("/replicas", opt=READ)
async def list_replicas(request: HttpRequest) -> Replicas:
    fleet = part(request, ServerState).fleet
    reports = await _reports(request, fleet.replicas)
    return Replicas(routing_policy=fleet.router.policy, data=reports)


@post("/replicas/{name:str}/drain", opt=OPERATE, status_code=200)
async def drain_replica(request: HttpRequest) -> ReplicaReport:
    return await _give(request, "drain", "replica.drain")


@post("/replicas/{name:str}/resume", opt=OPERATE, status_code=200)
async def resume_replica(request: HttpRequest) -> ReplicaReport:
    return await _give(request, "serve", "replica.resume")


@post("/replicas/{name:str}/restart", opt=OPERATE, status_code=200)
async def restart_replica(request: HttpRequest) -> ReplicaReport:
    return await _give(request, "restart", "replica.restart")


def replica_named(fleet: Fleet, name: str) -> Replica:
    for replica in fleet.replicas:
        if replica.name == name:
            return replica
    raise Refusal(Cause.NOT_FOUND, f"There is no replica {shown(name)}. See /admin/replicas.")


async def _give(request: HttpRequest, order: Order, action: str) -> ReplicaReport:
    await read_struct(request, NoFields)
    fleet = part(request, ServerState).fleet
    replica = replica_named(fleet, request.path_params["name"])
    _check(fleet, replica, order)
    # The log comes first: while the database is down, no admin change goes unrecorded.
    await part(request, TenantStore).audit(
        admin_of(request), action, replica.name, {"state": replica.state}
    )
    _check(fleet, replica, order)
    replica.give(order)
    return (await _reports(request, [replica]))[0]


def _check(fleet: Fleet, replica: Replica, order: Order) -> None:
    if replica.order == "retire":
        problem = f"The replica {replica.name} is ending, since its tenant no longer needs it."
        raise Refusal(Cause.CONFLICT, problem)
    others = [each for each in fleet.homes(replica.tenant_id) if each is not replica]
    if order == "drain" and replica.order != "drain" and not any(o.serving for o in others):
        raise Refusal(
            Cause.CONFLICT,
            f"No other replica serves in the place of {replica.name}. Wait for one or resume it, "
            "or restart this one: requests wait for a restart.",
        )


async def _reports(request: HttpRequest, replicas: list[Replica]) -> list[ReplicaReport]:
    asked = [asyncio.create_task(each.stats.refresh(each.connected)) for each in replicas]
    await asyncio.wait(asked, timeout=_PATIENCE_SECONDS)
    return [_report(request, replica) for replica in replicas]


def _report(request: HttpRequest, replica: Replica) -> ReplicaReport:
    parts = replica.stats.parts() or [part(request, ServerState).fleet.empty_stats()]
    tenants = [tenant for part in parts for tenant in part.tenants.values()]
    prompt_tokens = sum(tenant.prompt_tokens for tenant in tenants)
    hit_tokens = sum(tenant.hit_tokens for tenant in tenants)
    owner, pool = part(request, TenantDirectory).cache_values(replica.tenant_id), parts[0]
    uptime_seconds = round(time.monotonic() - replica.loaded_at, 3)
    return ReplicaReport(
        name=replica.name,
        state=replica.state,
        role=replica.role,
        tenant=None if owner is None else owner.name,
        device=None if replica.client is None else replica.client.info.device,
        restarts=replica.restarts,
        error=replica.error,
        uptime_seconds=uptime_seconds if replica.connected else None,
        running_sequences=pool.running_sequences,
        waiting_sequences=pool.waiting_sequences,
        capacity_tokens=pool.capacity_tokens,
        free_tokens=pool.free_tokens,
        cached_tokens=pool.cached_tokens,
        held_tokens=pool.held_tokens,
        prompt_tokens=prompt_tokens,
        hit_tokens=hit_tokens,
        hit_rate=hit_tokens / prompt_tokens if prompt_tokens else 0.0,
    )


FEATURE = Feature(
    for_admins={
        list_replicas: Operation("List the replicas, with their state, load and pool"),
        drain_replica: Operation("Send a replica no new requests; open ones finish", NoFields),
        resume_replica: Operation("Send a drained replica requests again", NoFields),
        restart_replica: Operation("Drain a replica, and give it a new worker", NoFields),
    },
)
