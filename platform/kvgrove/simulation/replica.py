"""A worker in simulated time: the real scheduler, with a trace's outputs in place of a model.

One simulated step may stand for several real ones. Each sequence that decodes in it then *jumps*
over the tokens of the later ones, without a plan for each.
"""

import math
from dataclasses import dataclass

from kvgrove.engine import cache_queries
from kvgrove.engine.plan import Chunk
from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes
from kvgrove.engine.sessions.returns import ReplyEnd
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove.protocol import AnyQuery, Purge, Report, SessionQuery
from kvgrove.simulation.speed import Speed
from kvgrove.simulation.traces.server import Server
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.placement import TAIL_GAP_TOKENS
from kvgrove_radix.stateful import StatefulCache, state_of
from kvgrove_radix.tree.journal import HashJournal, journal_of
from kvgrove_radix.tree.tokens import Tokens

# The most steps of decodes alone that are run as one, unless the stride is longer.
_LONGEST_JUMP_STEPS = 64


@dataclass(slots=True, eq=False)
class Replayed:
    """A sequence, with the symbols that it is going to have."""

    sequence: Sequence
    symbols: Tokens  # its prompt and its output, less the last token, which never gets KV
    end: ReplyEnd
    first_token_at_seconds: float | None = None

    @property
    def left_tokens(self) -> int:
        return len(self.symbols) - self.sequence.computed_tokens


class SimulatedReplica:
    """Call `begin_step`, and then `end_step` at the time that it returns."""

    def __init__(
        self, cache: PrefixCache, tiers: NoTiers, server: Server, speed: Speed, stride: int
    ) -> None:
        """Each simulated step stands for `stride` real ones at least."""
        self.cache = cache
        itl_seconds = math.inf if server.target_itl_ms is None else server.target_itl_ms / 1000
        limits = Limits(
            step_tokens=server.max_num_batched_tokens * stride,
            running_sequences=server.max_num_seqs,
            chunked_prefill=server.enable_chunked_prefill,
            target_itl_seconds=itl_seconds * stride,
            policy=server.scheduling_policy,
            session_wait_seconds=server.max_session_wait_seconds,
        )
        self.scheduler = _JumpingScheduler(cache, limits, tiers)
        costs = StepFeatures(token=speed.token_seconds, step=speed.step_seconds * stride)
        self.scheduler.pacer.times = _KnownTimes(costs)
        self.is_stepping = False
        self._speed, self._stride = speed, stride
        self._step_tokens = server.max_num_batched_tokens
        self._open: dict[int, Replayed] = {}  # by sequence id
        self._chunks: list[Chunk] = []  # of the step that is running
        self._jumps: dict[Replayed, int] = {}  # likewise, in tokens
        self._journal: HashJournal | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._open)

    @property
    def rests_until(self) -> float:
        """The time before which a step has nothing to do, unless a sequence or a query comes."""
        sessions = self.scheduler.sessions
        return sessions.wakes_at if 0 < len(self._open) == sessions.parked_sequences else 0.0

    def submit(self, replayed: Replayed, now: float) -> bool:
        """Returns false if its prompt has no room. An output is cut short where the room ends."""
        self.cache.advance(now)
        sequence, symbols = replayed.sequence, replayed.symbols
        room_tokens = self.cache.room_tokens(sequence.namespace, sequence.tokens)
        if room_tokens < sequence.prompt_tokens:
            return False
        del symbols[room_tokens:]
        sequence.max_output_tokens = min(len(symbols) + 1, room_tokens) - sequence.prompt_tokens
        self._open[sequence.id] = replayed
        self.scheduler.add(sequence)
        return True

    def obey(self, query: AnyQuery, now: float) -> None:
        self.cache.advance(now)
        if isinstance(query, Purge):
            self.scheduler.sessions.forget(query.tenant_id)
        elif isinstance(query, SessionQuery) and query.action == "close":
            self.scheduler.sessions.forget(query.tenant_id, query.session_id)
        cache_queries.answer(self.cache, query)
        self.scheduler.tiers.follow(query)

    def begin_step(self, now: float, quiet_until: float) -> float:
        """Plan a step, and return the time of its end. Nothing arrives before `quiet_until`."""
        tiers = self.scheduler.tiers
        self.is_stepping = True
        self.cache.advance(now)
        tiers.work()
        while tiers.has_work:
            tiers.work()
        self._chunks = self.scheduler.plan().chunks
        decoding = []
        prompt_tokens = 0
        for chunk in self._chunks:
            replayed = self._open[chunk.sequence_id]
            if chunk.samples and chunk.start >= replayed.sequence.prompt_tokens:
                decoding.append(replayed)
            if len(chunk.token_ids) > 1 or chunk.start < replayed.sequence.prompt_tokens:
                prompt_tokens += len(chunk.token_ids)
        steps = self._stride
        if decoding and not prompt_tokens:
            quiet_seconds = min(quiet_until, self.scheduler.sessions.wakes_at) - now
            steps = max(steps, self._quiet_steps(decoding, max(quiet_seconds, 0.0)))
        tokens = {
            each: min(steps, len(each.symbols) - each.sequence.scheduled_tokens + 1)
            for each in decoding
        }
        self._jumps = {each: count - 1 for each, count in tokens.items() if count > 1}
        steps = max(-(-prompt_tokens // self._step_tokens), max(tokens.values(), default=0))
        return now + self._speed.seconds(steps, prompt_tokens + sum(tokens.values()))

    def end_step(self, now: float) -> tuple[list[Replayed], list[Replayed]]:
        """Returns the sequences that have got their first token, and those that have ended."""
        self.is_stepping = False
        self.cache.advance(now)
        if self._chunks:
            stepped = [self._open[chunk.sequence_id] for chunk in self._chunks]
            self.scheduler.commit(self._sampled())
        else:  # a trace of blocks may hit a whole prompt, which then needs no step
            stepped = [self._open[each.id] for each in self.scheduler.running if not each.restoring]
        for replayed, tokens in self._jumps.items():
            self.scheduler.jump(replayed.sequence, replayed.symbols, tokens)
        started = [
            each
            for each in stepped
            if each.first_token_at_seconds is None
            and each.sequence.computed_tokens >= each.sequence.prompt_tokens
        ]
        for replayed in started:
            replayed.first_token_at_seconds = now
        ended = [each for each in stepped if each.left_tokens <= 0]
        ended += [self._open[each.id] for each in self.scheduler.stranded]
        for replayed in ended:
            del self._open[replayed.sequence.id]
            self.scheduler.end(replayed.sequence, replayed.end)
            self.scheduler.tiers.ended(replayed.sequence)
        return started, ended

    def report(self) -> Report:
        """What its worker would tell a router now."""
        if self._journal is None:
            self._journal = journal_of(self.cache.pool)
            self.scheduler.tiers.report_to(self._journal.note)
        stored, removed = self._journal.changes()
        return Report(len(self._open), stored, removed, self.scheduler.sessions.resident_sessions)

    def _quiet_steps(self, decoding: list[Replayed], seconds: float) -> int:
        """How many steps of these decodes run before one of them ends or the seconds are over."""
        left_tokens = min(each.left_tokens for each in decoding)
        steps = min(_LONGEST_JUMP_STEPS, self._step_tokens, left_tokens)
        step_seconds = self._speed.seconds(1, len(decoding))
        return steps if steps * step_seconds <= seconds else math.ceil(seconds / step_seconds)

    def _sampled(self) -> dict[int, list[int]]:
        return {
            chunk.sequence_id: [_symbol_at(self._open[chunk.sequence_id].symbols, chunk.stop)]
            for chunk in self._chunks
            if chunk.samples
        }


class _JumpingScheduler(Scheduler):
    def jump(self, sequence: Sequence, symbols: Tokens, tokens: int) -> None:
        """Decode so many more of `symbols` between two steps, as far as it can get pages."""
        handle, start = sequence.handle, sequence.computed_tokens
        assert handle is not None
        held_pages = len(handle.pages)
        overrides = self.page_rules.overrides_shares(sequence)
        self.cache.grow(handle, start + tokens, overrides_shares=overrides)
        stop = min(start + tokens, len(handle.pages) * self.cache.page_tokens)
        if stop == start:
            return
        if isinstance(self.cache, StatefulCache):
            _move_state(self.cache, handle, stop)
        sequence.update_page_table(handle.pages, held_pages)
        sequence.tokens += symbols[start + 1 : stop]
        sequence.forward_tokens += stop - start
        sequence.accept_draft_token(_symbol_at(symbols, stop))
        self._publish(sequence, handle)
        self._order.drafted(sequence, stop - start)


def _move_state(cache: StatefulCache, handle: Handle, stop: int) -> None:
    """Take the snapshots on the way where single decodes would."""
    state = state_of(handle)
    while state.position < stop:
        position = min(max(state.last_position + TAIL_GAP_TOKENS, state.position + 1), stop)
        cache.begin_chunk(handle, position - 1, position)


class _KnownTimes(StepTimes):
    """The costs of a step, which the pacer need not learn."""

    def __init__(self, costs: StepFeatures) -> None:
        super().__init__()
        self._costs = costs


def _symbol_at(symbols: Tokens, position: int) -> int:
    """A trace does not have a reply's last token. Any will do, since it never gets KV."""
    return symbols[position] if position < len(symbols) else 0
