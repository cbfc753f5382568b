"""The features that bring their own routes."""

from kvgrove.api import cache, messages, responses, sessions, simulation, warmups

FEATURES = (
    cache.FEATURE,
    sessions.FEATURE,
    warmups.FEATURE,
    simulation.FEATURE,
    messages.FEATURE,
    responses.FEATURE,
)
