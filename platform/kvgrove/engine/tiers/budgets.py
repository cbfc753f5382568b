"""How much the tiers move and hold at once, given the size of a page."""

from kvgrove.protocol import EngineSettings

GIB = 2**30

# An entry costs a file and some of a step's host time, so it has several pages even if those are
# large. It is read whole, and entries beyond the first size are read no faster.
ENTRY_BYTES, MOST_ENTRY_BYTES = 2**23, 2**25
LEAST_ENTRY_PAGES, MOST_ENTRY_PAGES = 8, 64

# Of all restores together: what is being read or copied into the pool. A step starts no more.
READ_AHEAD_TOKENS = 4096
LEAST_READ_AHEAD_BYTES, MOST_READ_AHEAD_BYTES = 2**27, 2**30

# Once this much KV waits in memory for the disk's writer, tenants are held to their shares of it.
BACKLOG_BYTES = 2**29
# What is on its way between a prefill replica and a decode replica.
TRANSIT_BYTES = 2**30


def entry_pages(page_bytes: int) -> int:
    pages = max(ENTRY_BYTES // page_bytes, LEAST_ENTRY_PAGES)
    return max(min(pages, MOST_ENTRY_BYTES // page_bytes, MOST_ENTRY_PAGES), 1)


def read_ahead_pages(page_bytes: int, page_tokens: int) -> int:
    pages = max(READ_AHEAD_TOKENS // page_tokens, LEAST_READ_AHEAD_BYTES // page_bytes)
    return max(min(pages, MOST_READ_AHEAD_BYTES // page_bytes), 1)


def transit_pages(settings: EngineSettings, page_bytes: int) -> int:
    if not settings.prefill_replicas:
        return 0
    pages = TRANSIT_BYTES // page_bytes
    if settings.kv_cache_tokens is not None:
        pages = min(pages, settings.kv_cache_tokens // settings.block_size)
    return max(pages, 2 * MOST_ENTRY_PAGES)


def host_slots(settings: EngineSettings, page_bytes: int) -> int:
    """How many pages of host memory a worker needs for all that leaves its pool."""
    return _tier_pages(settings, page_bytes) + transit_pages(settings, page_bytes)


def _tier_pages(settings: EngineSettings, page_bytes: int) -> int:
    """The host tier's, and those that are being read or wait to be written."""
    host_pages = int(settings.host_cache_gb * GIB) // page_bytes
    disk_pages = int(settings.disk_cache_gb * GIB) // page_bytes
    if not (settings.host_cache_gb or settings.disk_cache_gb):
        return 0
    read_pages = min(read_ahead_pages(page_bytes, settings.block_size), host_pages + disk_pages)
    backlog_pages = min(2 * BACKLOG_BYTES // page_bytes, disk_pages)
    # Each of the two limits can be passed by an entry.
    return host_pages + read_pages + backlog_pages + 2 * MOST_ENTRY_PAGES
