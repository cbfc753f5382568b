"""Prints how far one prompt raises a fresh process's resident memory above weights and pool.

python -m tests.engine.peak_memory FOLDER KERNELS PROMPT_TOKENS chunked|whole
"""

import re
import sys
from pathlib import Path

from tests.engine.driving import Driver

POOL_PAGES = 640


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def main(folder, kernels, prompt_tokens, mode):
    driver = Driver(
        folder,
        kernels=kernels,
        kv_cache_tokens=POOL_PAGES * 16,
        max_num_batched_tokens=512,
        enable_chunked_prefill=mode == "chunked",
    )
    driver.one([3, 4, 5])  # pages the code in
    for page in range(1, POOL_PAGES):  # the pool becomes resident as it is written
        driver.engine.runner.pool.copy_pages([0], [page])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    reply = driver.one([6 + index % 300 for index in range(int(prompt_tokens))], max_tokens=2)
    assert reply.finish.computed_tokens == int(prompt_tokens)
    print(status_bytes("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
