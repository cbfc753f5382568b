"""The times that overlap goes by: the device's for a step, and the host's to plan the next."""

from collections import deque
from collections.abc import Callable

import torch

# The host rests for at most this much of a step's forecast time, less its own to launch the next.
_TRUSTED_FRACTION = 0.9
_LAUNCH_MARGIN = 1.5
_WAKE_SECONDS = 3e-4  # how late a sleep may end
_POLL_SECONDS = 2e-3  # a step that ends long before its forecast is noticed within this
_LAUNCH_DECAY = 0.8  # of the longest recent launch, at each new one
_WEIGHT = 0.25  # of each new time in an average


class StepTimer:
    """For a device that has computed a step by the time that its launch returns."""

    def begin(self) -> None:
        """Call it before a step's first launch."""

    def end(self) -> None:
        """Call it after a step's last launch. The next step may have begun already."""

    @property
    def is_running(self) -> bool:
        """Whether the device has yet to finish the step that `wait` would wait for."""
        return False

    def wait(self) -> float | None:
        """Wait for the oldest step, and return its seconds if only the device knows them."""
        return None


class CudaStepTimer(StepTimer):
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._begins: deque[torch.cuda.Event] = deque()
        self._ends: deque[torch.cuda.Event] = deque()

    def begin(self) -> None:
        self._begins.append(self._mark())

    def end(self) -> None:
        self._ends.append(self._mark())

    @property
    def is_running(self) -> bool:
        return bool(self._ends) and not self._ends[0].query()  # type: ignore[no-untyped-call]

    def wait(self) -> float | None:
        begin, end = self._begins.popleft(), self._ends.popleft()
        end.synchronize()
        return float(begin.elapsed_time(end)) / 1000

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event


def timer_for(device_name: str) -> StepTimer:
    device = torch.device(device_name)
    return CudaStepTimer(device) if device.type == "cuda" else StepTimer()


class OverlapTiming:
    """The engine tells it of each launch, wait and commit, by the host's clock."""

    def __init__(self, timer: StepTimer) -> None:
        self.timer = timer
        self._launch_seconds = {False: 0.0, True: 0.0}  # with planning, by whether it had a prompt
        self._forward_seconds: deque[float] = deque()  # the host's, of each step in flight
        self._plan_seconds = 0.0  # of a step of decodes
        self._commit_seconds = 0.0
        self._commit_began_at: float | None = None  # None if the device never runs beside the host
        self._began_at = 0.0  # when the device began the last step, or will at the earliest
        self._forecast_seconds = 0.0  # of that step

    @property
    def idle_seconds(self) -> float:
        """How long the device is idle if the host commits a step before it plans the next."""
        if self._commit_began_at is None:
            return 0.0
        return self._commit_seconds + self._plan_seconds

    def launched(
        self, began_at: float, planned_at: float, now: float, seconds: float, has_prompt: bool
    ) -> None:
        """A step's planning began and ended at these times. `seconds` is its forecast."""
        earlier_seconds = _LAUNCH_DECAY * self._launch_seconds[has_prompt]
        self._launch_seconds[has_prompt] = max(now - began_at, earlier_seconds)
        if not has_prompt:
            self._plan_seconds = _averaged(self._plan_seconds, planned_at - began_at)
        self._forward_seconds.append(now - planned_at)
        self._began_at = planned_at
        self._forecast_seconds = seconds

    def wait(self, clock: Callable[[], float]) -> float:
        """Wait for the oldest step, and return its seconds."""
        forward_seconds = self._forward_seconds.popleft()
        was_running = self.timer.is_running
        if (seconds := self.timer.wait()) is None:
            return forward_seconds
        self._commit_began_at = clock()
        if was_running:
            self._began_at = self._commit_began_at
        return seconds

    def committed(self, now: float) -> None:
        if self._commit_began_at is not None:
            self._commit_seconds = _averaged(self._commit_seconds, now - self._commit_began_at)

    def rest_seconds(self, now: float, expects_prompt: bool) -> float:
        """How long the host may rest before it asks again. At 0 the next plan is due."""
        lead_seconds = _LAUNCH_MARGIN * self._launch_seconds[expects_prompt] + _WAKE_SECONDS
        due_at = self._began_at + _TRUSTED_FRACTION * self._forecast_seconds - lead_seconds
        if due_at <= now or not self.timer.is_running:
            return 0.0
        return min(due_at - now, _POLL_SECONDS)


def _averaged(average: float, seconds: float) -> float:
    """A stall counts as twice the average."""
    if not average:
        return seconds
    return average + _WEIGHT * (min(seconds, 2 * average) - average)
