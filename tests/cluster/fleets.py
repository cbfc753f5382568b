"""A fleet for tests that need no server."""

from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.local import LocalLauncher
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.protocol import EngineSettings


async def start_fleet(model, launcher=None, policy="cache_aware", **settings):
    """It is loaded, and serves once a gateway is attached or `supervise` is called."""
    settings = EngineSettings(model_folder=str(model), hash_key=b"tests", **settings)
    fleet = Fleet(launcher or LocalLauncher(), settings, CheckpointHash(model).result, policy)
    await fleet.start()
    return fleet
