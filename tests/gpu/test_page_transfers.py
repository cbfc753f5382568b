"""Copies between the pool and host memory, in any order with the steps that write to the pool."""

from random import Random

import pytest
import torch

from kvgrove.kernels import page_transfers
from kvgrove.kernels.page_memory import PageMemory
from kvgrove.kernels.page_transfers import PageTransfers, StreamedTransfers
from tests.kernels.backends import DEVICE, ON_GPU

PAGES, PAGE_WORDS, ROUNDS = 24, 2**14 if ON_GPU else 16, 300
MOST_PAGES_A_COPY = 6


def delay(random, transfers):
    """Hold up one of the three streams, so that another would overtake it if it could."""
    if ON_GPU:
        lanes = (transfers._down, transfers._up)
        streams = [torch.cuda.current_stream(), *(lane.stream for lane in lanes)]
        with torch.cuda.stream(random.choice(streams)):
            torch.cuda._sleep(2_000_000)


@pytest.mark.parametrize("staging_share", [0, 0.25, 4])
@pytest.mark.parametrize("least_direct_bytes", [0, 2**30], ids=["direct", "gathered"])
def test_each_copy_and_each_step_sees_what_was_launched_before_it(
    monkeypatch, least_direct_bytes, staging_share
):
    """Every word of a page holds the number of its last write."""
    monkeypatch.setattr(page_transfers, "LEAST_DIRECT_BYTES", least_direct_bytes)
    monkeypatch.setattr(page_transfers, "STAGING_SHARE", staging_share)
    random = Random(0)
    pool = torch.zeros(PAGES, PAGE_WORDS, dtype=torch.int32, device=DEVICE)
    host = torch.full((ROUNDS * MOST_PAGES_A_COPY, PAGE_WORDS), -1, dtype=torch.int32)
    kind = StreamedTransfers if ON_GPU else PageTransfers
    transfers = kind(PageMemory(pool.view(torch.uint8)), host.view(torch.uint8))
    free_slots, numbers = list(range(len(host))), [0] * PAGES
    downloaded, futures, uploads, reads = [], [], {}, []

    def note(slots, expected):
        """As the download ends, and not once all is quiet."""
        return lambda _: downloaded.append((host[slots].clone(), expected))

    for number in range(1, ROUNDS + 1):
        pages = random.sample(range(PAGES), random.randint(1, MOST_PAGES_A_COPY))
        slots = [free_slots.pop(random.choice([0, 0, -1])) for _ in pages]
        expected = [numbers[page] for page in pages]
        if random.random() < 0.3:
            delay(random, transfers)
        match random.choice(["download", "download", "upload", "write", "read"]):
            case "download":
                futures.append(transfers.download(pages, slots))
                futures[-1].add_done_callback(note(slots, expected))
                continue
            case "read":
                if all(uploads[page].done() for page in pages if page in uploads):
                    reads.append((torch.stack([pool[page] for page in pages]), expected))
                continue
            case "upload":
                host[slots] = number
                futures.append(transfers.upload(pages, slots))
                uploads |= dict.fromkeys(pages, futures[-1])
            case "write":
                transfers.before_writing(pages)
                for page in pages:
                    pool[page].fill_(number)
                    uploads.pop(page, None)
        for page in pages:
            numbers[page] = number

    # Each direction ends in order, so these come after all the others and their callbacks.
    transfers.download([0], [free_slots[0]]).result()
    assert all(future.result() >= 0 for future in futures)
    assert not transfers.is_busy
    assert downloaded
    assert reads
    for words, expected in [*downloaded, *reads, (pool, numbers)]:
        assert words.amin(1).tolist() == words.amax(1).tolist() == expected
