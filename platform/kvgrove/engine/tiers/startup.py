"""Makes the tiers that the settings ask for."""

import time
from pathlib import Path

from kvgrove.engine.tiers.disk import DiskTier
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove.engine.tiers.tier import Tier
from kvgrove.engine.tiers.tiers import PageStorage, Tiers
from kvgrove.protocol import EngineSettings, ModelInfo
from kvgrove.system.cache_folders import lock_folder
from kvgrove_radix.cache import PrefixCache

GIB = 2**30


def open_tiers(
    settings: EngineSettings, info: ModelInfo, cache: PrefixCache, pages: PageStorage
) -> NoTiers:
    """Raises StartError if the folder cannot be used."""
    host = disk = None
    if host_bytes := int(settings.host_cache_gb * GIB):
        host = Tier(host_bytes, pages.page_bytes, cache.accounts)
    if disk_bytes := int(settings.disk_cache_gb * GIB):
        origin = ascii((info.checkpoint, info.dtype, info.quantization, pages.page_format))
        folder = Path(settings.disk_cache_folder, settings.replica)
        lock_folder(folder)
        disk = DiskTier(folder, origin, disk_bytes, pages.page_bytes, cache.accounts)
    if host is None and disk is None:
        return NoTiers()
    wall_offset_seconds = time.time() - time.monotonic()
    return Tiers(cache, pages, host, disk, wall_offset_seconds)
