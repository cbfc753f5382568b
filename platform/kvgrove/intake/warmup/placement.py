"""One script in this server's workers: its state and its pins, and how another takes its place."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.standing import Standing
from kvgrove.intake.warmup.runner import Run, Runner
from kvgrove.intake.warmup.script import WarmupPrompt
from kvgrove.intake.warmup.state import PromptState, ScriptState
from kvgrove_tenants.warmups import ScriptKey

Progress = Callable[[PromptState], object]

# How long a tenant's prompt waits for rate limits that the ones before it have used up.
_RATE_WAIT_SECONDS = 120


class Task(NamedTuple):
    state: PromptState
    tenant_id: str  # empty publishes
    prompt: WarmupPrompt


@dataclass
class Placement:
    runner: Runner
    key: ScriptKey
    state: ScriptState
    # What it was made from. It is out of date once that has changed.
    version: str = ""
    modes: dict[str, object] = field(default_factory=dict)  # by tenant id
    pinned: dict[tuple[str, str], Run] = field(default_factory=dict)
    unpinned: list[Run] = field(default_factory=list)  # its other prompts that are warm

    @property
    def warm(self) -> list[Run]:
        return [*self.pinned.values(), *self.unpinned]

    async def replace(
        self, old: "Placement", tasks: Sequence[Task], payer: Standing | None, progress: Progress
    ) -> None:
        """Run all of it, or raise at the first fault. `give_back` then undoes it."""
        self.pinned = dict(old.pinned)
        runs = []
        for state, tenant_id, prompt in tasks:
            with naming(state):
                runs.append(await self.runner.prepare(self.key, tenant_id, prompt, state))
        await self.keep_pins(run.pin for run in runs)
        for run in runs:
            progress(run.state)
        for run in runs:
            with naming(run.state):
                await self._compute(run, payer, progress, may_wait=run is not runs[0])
        self.state.conclude()

    async def give_back(self, old: "Placement") -> None:
        """Leave the pins as `old` had them."""
        await self.keep_pins(old.pinned)
        for pin in old.pinned.keys() - self.pinned.keys():
            with suppress(Refusal), naming((run := old.pinned.pop(pin)).state):
                await old._compute(run, None, lambda _: None)
        old.state.conclude()

    async def rerun(self, tasks: Sequence[Task], progress: Progress) -> None:
        """Run what can be run. Faults stay in the state."""
        runs = []
        for state, tenant_id, prompt in tasks:
            with suppress(Refusal), naming(state):
                runs.append(await self.runner.prepare(self.key, tenant_id, prompt, state))
        await self.keep_pins(run.pin for run in runs)
        for run in runs:
            with suppress(Refusal), naming(run.state):
                await self._compute(run, None, progress)
        self.state.conclude()

    async def keep_pins(self, wanted: Iterable[tuple[str, str]]) -> None:
        """End the others. Their pages stay cached."""
        for pin in self.pinned.keys() - set(wanted):
            del self.pinned[pin]
            await self.runner.unpin(pin)

    async def _compute(
        self, run: Run, payer: Standing | None, progress: Progress, may_wait: bool = False
    ) -> None:
        run.state.state = "running"
        progress(run.state)
        give_up_at = time.monotonic() + _RATE_WAIT_SECONDS * may_wait
        while True:
            try:
                await self.runner.compute(run, payer)
                break
            except Refusal as refusal:
                seconds = refusal.retry_seconds if refusal.cause is Cause.RATE_LIMITED else None
                if seconds is None or time.monotonic() + seconds >= give_up_at:
                    if run.state.pin and run.pin not in self.pinned:
                        await self.runner.unpin(run.pin)  # some replicas may have had room
                    raise
                await asyncio.sleep(max(seconds, 0.1))
        if run.state.pin:
            self.pinned[run.pin] = run
        else:
            self.unpinned.append(run)
        run.state.state = "warm"
        progress(run.state)


@contextmanager
def naming(state: PromptState) -> Iterator[None]:
    """Notes a refusal in the prompt's state, and raises it with the prompt's place."""
    try:
        yield
    except Refusal as refusal:
        state.state, state.error = "failed", refusal.message
        raise Refusal(
            refusal.cause,
            f"{state.label()}: {refusal.message}",
            f"prompts[{state.index}]",
            retry_seconds=refusal.retry_seconds,
            rates=refusal.rates,
        ) from None
