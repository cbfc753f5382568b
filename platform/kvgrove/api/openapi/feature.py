"""The routes of one feature, with their entries in the OpenAPI document."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from litestar.handlers import HTTPRouteHandler

from kvgrove.api.openapi.operation import Operation


@dataclass(frozen=True, slots=True)
class Feature:
    for_tenants: Mapping[HTTPRouteHandler, Operation] = field(default_factory=dict)  # under /v1
    for_admins: Mapping[HTTPRouteHandler, Operation] = field(default_factory=dict)  # under /admin
