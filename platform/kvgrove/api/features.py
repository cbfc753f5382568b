"""The features that bring their own routes."""

from kvgrove.api import (
    cache,
    messages,
    overview,
    replicas,
    responses,
    sessions,
    simulation,
    warmups,
)

FEATURES = (
    cache.FEATURE,
    overview.FEATURE,
    sessions.FEATURE,
    warmups.FEATURE,
    simulation.FEATURE,
    replicas.FEATURE,
    messages.FEATURE,
    responses.FEATURE,
)
