"""One script in this server's workers: its state and its pins, and how another takes its place."""

import dataclasses
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvgrove.gateway.jobs.warmup.runner import Run, Runner
from kvgrove.gateway.jobs.warmup.script import WarmupPrompt
from kvgrove.gateway.jobs.warmup.state import PromptState, ScriptState
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.stored.warmups import ScriptKey

Progress = Callable[[PromptState], object]
Compute = Callable[[Run], Awaitable[object]]  # raises `Refusal`
Members = dict[str, dict[str, str]]  # by plan, its tenants' names by id

# The mode of a tenant whose prompts do not run.
SUSPENDED = "suspended"
_SHORTENED = (
    "Its pin was shortened, by a lowered limit or for another tenant's share. "
    "Run the script again to restore it."
)


class PromptTask(NamedTuple):
    state: PromptState
    tenant_id: str  # empty publishes
    prompt: WarmupPrompt


@dataclass
class Placement:
    """One script's prompts and pins in this server's workers.

    With `strict`, a method raises at the first fault. Without, faults stay in the state.
    """

    runner: Runner
    key: ScriptKey
    state: ScriptState
    # What it was made from. It is out of date once that has changed.
    version: str = ""
    modes: dict[str, object] = field(default_factory=dict)  # by tenant id
    members: Members = field(default_factory=dict)
    lost_pages: bool = False  # with a published prefix that was removed, so it must run again
    runs: list[Run] = field(default_factory=list)  # all its prompts, warm or not
    pinned: dict[tuple[str, str], Run] = field(default_factory=dict)
    unpinned: list[Run] = field(default_factory=list)  # its other prompts that are warm

    @property
    def warm(self) -> list[Run]:
        return [*self.pinned.values(), *self.unpinned]

    def state_with(self, shortened_pins: Collection[tuple[str, str]]) -> ScriptState:
        """Its state, given the pins that the workers have shortened since it ran."""
        warm = [run for run in self.runs if run.state.state == "warm"]
        shortened = {id(run.state) for run in warm if run.pin in shortened_pins}
        prompts = [
            replace(each, state="shortened", error=_SHORTENED) if id(each) in shortened else each
            for each in self.state.prompts
        ]
        state = replace(self.state, prompts=prompts)
        if shortened and state.state == "warm":
            state.state = "shortened"
        return state

    def unchanged_runs(self, successor: "Placement") -> list[Run]:
        """Its warm prompts for plans' tenants that `successor` need not run again."""
        if self.lost_pages or self.version != successor.version:
            return []
        return [
            run
            for run in self.runs
            if run.state.plan is not None
            and run.state.state == "warm"
            and self.modes[run.caller.tenant_id] == successor.modes.get(run.caller.tenant_id)
        ]

    async def prepare(
        self, tasks: Sequence[PromptTask], *, strict: bool, unchanged: Iterable[Run] = ()
    ) -> None:
        """Render the prompts, except the `unchanged`, and end the pins that are not among them."""
        runs = []
        warm = self._take_over(tasks, unchanged)
        for state, tenant_id, prompt in tasks:
            if (run := warm.get((tenant_id, state.index))) is not None:
                runs.append(run)
                continue
            with self._noting_faults(state, tenant_id, strict):
                runs.append(await self.runner.prepare(self.key, tenant_id, prompt, state))
        self.runs = runs
        await self.keep_pins(run.pin for run in runs)

    def _take_over(
        self, tasks: Sequence[PromptTask], unchanged: Iterable[Run]
    ) -> dict[tuple[str, int | None], Run]:
        """Count a predecessor's runs as warm. Returns them by tenant id and index."""
        states = {(task.tenant_id, task.state.index): task.state for task in tasks}
        taken = {}
        for run in unchanged:
            place = (run.caller.tenant_id, run.state.index)
            if (state := states.get(place)) is not None:
                state.tokens = run.state.tokens
                state.computed_tokens = run.state.computed_tokens
                taken[place] = dataclasses.replace(run, state=state)
                self._note_warm(taken[place])
        return taken

    async def compute(self, compute: Compute, progress: Progress, *, strict: bool) -> None:
        self.lost_pages = False
        for run in self.runs:
            progress(run.state)
        for run in self.runs:
            if run.state.state == "warm":
                continue
            with self._noting_faults(run.state, run.caller.tenant_id, strict):
                await self._compute(run, compute, progress)
        self.state.conclude()

    async def restore(self, failed: "Placement", compute: Compute) -> None:
        """Pin and publish again what made way for a replacement that failed."""
        unpinned = [self.pinned.pop(pin) for pin in list(self.pinned) if pin not in failed.pinned]
        published = [run for run in self.unpinned if run.is_published]
        self.unpinned = [run for run in self.unpinned if not run.is_published]
        for run in [*published, *unpinned]:
            with self._noting_faults(run.state, run.caller.tenant_id, strict=False):
                await self._compute(run, compute, lambda _: None)
        self.state.conclude()

    async def keep_pins(self, wanted: Iterable[tuple[str, str]]) -> None:
        """End the others. Their pages stay cached."""
        for pin in self.pinned.keys() - set(wanted):
            del self.pinned[pin]
            await self.runner.unpin(pin)

    async def _compute(self, run: Run, compute: Compute, progress: Progress) -> None:
        run.state.state = "running"
        progress(run.state)
        try:
            await compute(run)
        except Refusal:
            if run.state.pin and run.pin not in self.pinned:
                await self.runner.unpin(run.pin)  # some replicas may have had room
            raise
        self._note_warm(run)
        progress(run.state)

    def _note_warm(self, run: Run) -> None:
        if run.state.pin:
            self.pinned[run.pin] = run
        else:
            self.unpinned.append(run)
        run.state.state = "warm"

    @contextmanager
    def _noting_faults(self, state: PromptState, tenant_id: str, strict: bool) -> Iterator[None]:
        """A suspended tenant's prompt waits, and a deleted one's is skipped.

        Either fails only a script that the tenant sends.
        """
        with nullcontext() if strict else suppress(Refusal), naming(state):
            try:
                yield
            except Refusal as refusal:
                if strict and self.key.owner_id:
                    raise
                if refusal.cause is Cause.SUSPENDED:
                    state.state, state.error = "waiting", refusal.message
                    self.modes[tenant_id] = SUSPENDED
                elif tenant_id and not self.runner.directory.has_tenant(tenant_id):
                    state.state, state.error = "skipped", "The tenant was deleted."
                else:
                    raise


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
