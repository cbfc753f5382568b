"""The CUDA streams and events of `page_transfers` on a CPU, where a test decides their order."""

import threading
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from kvgrove.kernels import page_transfers
from kvgrove.kernels.page_memory import PageMemory


class Event:
    def __init__(self, **options):
        self._reached = threading.Event()
        self.query = self._reached.is_set

    def record(self, stream):
        stream.queue.append(self._reached.set)

    def synchronize(self):
        self._reached.wait()

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return 0.0


class Stream:
    device = None

    def __init__(self):
        self.queue = deque()  # functions to run, and events to wait for

    def wait_event(self, event):
        self.queue.append(event)

    def wait_stream(self, other):
        event = Event()
        event.record(other)
        self.wait_event(event)

    def advance(self):
        """Do the next thing in the queue. False if there is none, or it has to wait."""
        if not self.queue or (isinstance(self.queue[0], Event) and not self.queue[0].query()):
            return False
        if not isinstance(work := self.queue.popleft(), Event):
            with torch.inference_mode():
                work()
        return True


class SimulatedStreams:
    """Launches only queue their work. The first stream is the one that steps run on."""

    def __init__(self, monkeypatch):
        self.streams = [Stream()]
        self._current = self.streams[0]
        cuda = SimpleNamespace(
            Event=Event,
            Stream=self._new_stream,
            stream=self._using,
            current_stream=lambda device: self._current,
            set_device=lambda device: None,
        )
        monkeypatch.setattr(page_transfers, "torch", SimpleNamespace(cuda=cuda))
        monkeypatch.setattr(page_transfers, "_pin", lambda host, device: None)
        monkeypatch.setattr(page_transfers, "_unpin", lambda host: None)
        monkeypatch.setattr(
            page_transfers, "_launch_rows", self._queued(page_transfers._launch_rows)
        )
        monkeypatch.setattr(PageMemory, "scatter", self._queued(PageMemory.scatter))
        gather = PageMemory.gather

        def gather_later(memory, pages):
            result = torch.full_like(gather(memory, pages), 0xFF)
            self.launch(lambda: result.copy_(gather(memory, pages)))
            return result

        monkeypatch.setattr(PageMemory, "gather", gather_later)

    def launch(self, work):
        self._current.queue.append(work)

    def shuffle(self, random):
        """Let one stream get ahead of the others."""
        stream = random.choice(self.streams)
        for _ in range(random.randrange(30)):
            stream.advance()

    def synchronize(self):
        while any(stream.advance() for stream in self.streams):
            pass

    def _queued(self, function):
        return lambda *arguments: self.launch(lambda: function(*arguments))

    def _new_stream(self, device):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextmanager
    def _using(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before
