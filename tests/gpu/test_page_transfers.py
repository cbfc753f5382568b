"""Copies between the pool and host memory, in any order with the steps that write to the pool."""

from functools import partial
from random import Random

import pytest
import torch

from kvgrove.kernels import page_transfers
from kvgrove.kernels.page_memory import PageMemory
from kvgrove.kernels.page_transfers import StreamedTransfers
from tests.gpu.streams import SimulatedStreams
from tests.kernels.backends import DEVICE, ON_GPU

PAGES, PAGE_WORDS, ROUNDS = 24, 2**14 if ON_GPU else 16, 300
MOST_PAGES_A_COPY = 6


class RealStreams:
    def __init__(self, monkeypatch):
        self.streams = [torch.cuda.current_stream()]
        lane_type = page_transfers._Lane

        def new_lane(*arguments):
            lane = lane_type(*arguments)
            self.streams.append(lane.stream)
            return lane

        monkeypatch.setattr(page_transfers, "_Lane", new_lane)

    def launch(self, work):
        work()

    def shuffle(self, random):
        """Hold up one stream, so that another would overtake it if it could."""
        with torch.cuda.stream(random.choice(self.streams)):
            torch.cuda._sleep(random.choice([0, 0, 2_000_000]))

    def synchronize(self):
        torch.cuda.synchronize()


@pytest.fixture
def device(monkeypatch):
    streams = (RealStreams if ON_GPU else SimulatedStreams)(monkeypatch)
    yield streams
    streams.synchronize()


def open_transfers(slots):
    pool = torch.zeros(PAGES, PAGE_WORDS, dtype=torch.int32, device=DEVICE)
    host = torch.full((slots, PAGE_WORDS), -1, dtype=torch.int32)
    return pool, host, StreamedTransfers(PageMemory(pool.view(torch.uint8)), host.view(torch.uint8))


@pytest.mark.parametrize("staging_share", [0, 0.25, 4])
@pytest.mark.parametrize("least_direct_bytes", [0, 2**30], ids=["direct", "gathered"])
def test_each_copy_and_each_step_sees_what_was_launched_before_it(
    device, monkeypatch, least_direct_bytes, staging_share
):
    """Every word of a page holds the number of its last write."""
    monkeypatch.setattr(page_transfers, "LEAST_DIRECT_BYTES", least_direct_bytes)
    monkeypatch.setattr(page_transfers, "STAGING_SHARE", staging_share)
    random = Random(0)
    pool, host, transfers = open_transfers(ROUNDS * MOST_PAGES_A_COPY + 1)
    free_slots, numbers = list(range(len(host))), [0] * PAGES
    downloaded, futures, uploads, reads = [], [], {}, []

    def note(slots, expected):
        """As the download ends, and not once all is quiet."""
        return lambda _: downloaded.append((host[slots].clone(), expected))

    for number in range(1, ROUNDS + 1):
        pages = random.sample(range(PAGES), random.randint(1, MOST_PAGES_A_COPY))
        slots = [free_slots.pop(random.choice([0, 0, -1])) for _ in pages]
        expected = [numbers[page] for page in pages]
        device.shuffle(random)
        match random.choice(["download", "download", "upload", "write", "read"]):
            case "download":
                futures.append(transfers.download(pages, slots))
                futures[-1].add_done_callback(note(slots, expected))
                continue
            case "read":
                if all(uploads[page].done() for page in pages if page in uploads):
                    words = pool.new_empty(len(pages), PAGE_WORDS)
                    device.launch(partial(torch.stack, [pool[page] for page in pages], out=words))
                    reads.append((words, expected))
                continue
            case "upload":
                host[slots] = number
                futures.append(transfers.upload(pages, slots))
                uploads |= dict.fromkeys(pages, futures[-1])
            case "write":
                transfers.before_writing(pages)
                for page in pages:
                    device.launch(partial(pool[page].fill_, number))
                    uploads.pop(page, None)
        for page in pages:
            numbers[page] = number

    last = transfers.download([0], [free_slots[0]])
    device.synchronize()
    last.result()  # downloads end in order, so the others' callbacks have run
    assert all(future.result() >= 0 for future in futures)
    assert not transfers.is_busy
    assert downloaded
    for words, expected in [*downloaded, *reads, (pool, numbers)]:
        assert words.amin(1).tolist() == words.amax(1).tolist() == expected


@pytest.mark.skipif(ON_GPU, reason="it decides when each stream runs")
@pytest.mark.parametrize(("staging_share", "waits"), [(2 / PAGES, False), (1 / PAGES, True)])
def test_a_step_waits_for_no_download_while_it_has_room_to_copy_the_pages_aside(
    device, monkeypatch, staging_share, waits
):
    monkeypatch.setattr(page_transfers, "STAGING_SHARE", staging_share)
    pool, host, transfers = open_transfers(8)
    download, _ = transfers.download([0, 1, 2], [2, 1, 0]), transfers.upload([5, 6], [5, 6])
    transfers.before_writing([1, 2, 3])
    device.launch(partial(pool[1:4].fill_, 7))
    while device.streams[0].advance():
        pass
    assert pool[1:4].unique().tolist() == [0 if waits else 7]
    assert not download.done()

    device.synchronize()
    download.result()
    assert host[:3].unique().tolist() == [0]
