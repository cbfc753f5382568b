"""The routes of one feature, with their entries in the OpenAPI document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from litestar.handlers import HTTPRouteHandler

from kvgrove.api.operation import Operation


@dataclass(frozen=True, slots=True)
class Feature:
    for_tenants: Sequence[HTTPRouteHandler] = ()  # under /v1
    for_admins: Sequence[HTTPRouteHandler] = ()  # under /admin
    operations: Mapping[str, Operation] = field(default_factory=dict)  # by the handler's name
