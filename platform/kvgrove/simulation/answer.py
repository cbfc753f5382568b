"""A what-if's question and its answer.

A hit rate is the share of prompt tokens found cached. Prefill amplification is the tokens that were
prefilled, over those that an unbounded cache would leave.
"""

from msgspec import UNSET, Struct, UnsetType

from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.setting import Setting

CPU_SECONDS = 600  # that a server gives one question


class Question(Struct, frozen=True, kw_only=True):
    """`setting` changes the rules of the trace."""

    capacity_tokens: int
    setting: Setting = Setting()
    server: Server | None = None  # in place of the trace's
    optimal: bool = False  # in place of the policy
    ceiling: bool = False
    curve: bool = False
    recommendation: bool = False


class HitRates(Struct, frozen=True, kw_only=True):
    requests: int
    prompt_tokens: int
    hit_rate: float  # under the setting in question
    refused_requests: int  # under it, as too long for the pool or their tenant's limit
    prefill_amplification: float  # under it
    hit_rate_now: float | UnsetType = UNSET  # replayed under the setting in force
    hit_rate_observed: float | UnsetType = UNSET  # what the requests really found
    hit_rate_optimal: float | UnsetType = UNSET
    prefill_amplification_now: float | UnsetType = UNSET
    prefill_amplification_observed: float | UnsetType = UNSET


class CurvePoint(Struct, frozen=True):
    capacity_tokens: int
    hit_rate: float
    tenants: dict[str, float]
    prefill_amplification: float


class Recommendation(Struct, frozen=True):
    aim: str
    setting: Setting  # empty if nothing better was found
    hit_rate: float
    tenants: dict[str, float]
    prefill_amplification: float


class Simulation(HitRates, frozen=True, kw_only=True):
    policy: str
    capacity_tokens: int
    replicas: int
    host_cache_tokens: int
    disk_cache_tokens: int
    span_seconds: float
    tenants: dict[str, HitRates]
    curve: list[CurvePoint] | UnsetType = UNSET
    recommendation: Recommendation | UnsetType = UNSET
    notes: list[str] = []
