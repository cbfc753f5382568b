"""Makes the tiers that the settings ask for."""

import time
from pathlib import Path

from kvgrove.engine.tiers.budgets import GIB, host_slots
from kvgrove.engine.tiers.disk import DiskTier
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove.engine.tiers.pool_storage import PoolStorage, Ranks, RankStorage
from kvgrove.engine.tiers.tier import Tier
from kvgrove.engine.tiers.tiers import Tiers
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.protocol import EngineSettings, ModelInfo
from kvgrove.system.cache_folders import lock_folder
from kvgrove.system.machine import usable_cores
from kvgrove_radix.cache import PrefixCache

# Threads that read and decrypt files. On a CPU they take their cores from the steps.
_LEAST_READERS, _MOST_READERS = 2, 8


def open_storage(settings: EngineSettings, pool: KVCache, ranks: Ranks) -> PoolStorage | None:
    """None if no page will leave the pool. Raises StartError if the host memory cannot be had."""
    slots = host_slots(settings, pool.page_bytes * ranks.size)
    return PoolStorage(pool, slots, ranks) if slots else None


def open_follower_storage(
    settings: EngineSettings, pool: KVCache, ranks: Ranks, rank: int
) -> RankStorage | None:
    """A follower's side of `open_storage`."""
    slots = host_slots(settings, pool.page_bytes * ranks.size)
    return RankStorage(pool, slots, ranks, rank) if slots else None


def open_tiers(
    settings: EngineSettings, info: ModelInfo, cache: PrefixCache, storage: PoolStorage | None
) -> NoTiers:
    """Raises StartError if the folder cannot be used."""
    if storage is None or not (settings.host_cache_gb or settings.disk_cache_gb):
        return NoTiers(storage)
    host = disk = None
    if settings.host_cache_gb:
        host = Tier(int(settings.host_cache_gb * GIB), storage.page_bytes, cache.accounts)
    if settings.disk_cache_gb:
        origin = ascii((info.checkpoint, info.dtype, info.quantization, storage.page_format))
        folder = Path(settings.disk_cache_folder, settings.replica)
        lock_folder(folder)
        disk_bytes = int(settings.disk_cache_gb * GIB)
        disk = DiskTier(folder, origin, disk_bytes, storage.page_bytes, cache.accounts)
    spare_cores = 0 if info.device == "cpu" else usable_cores() // 2 // settings.replicas
    readers = min(max(spare_cores, _LEAST_READERS), _MOST_READERS)
    wall_offset_seconds = time.time() - time.monotonic()
    return Tiers(cache, storage, host, disk, wall_offset_seconds, readers)
