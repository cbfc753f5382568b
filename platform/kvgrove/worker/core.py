"""A worker's side of the protocol, apart from how frames travel."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kvgrove.protocol import (
    Answer,
    Cancel,
    Command,
    Event,
    Pages,
    PagesQuery,
    Purged,
    PurgedQuery,
    Report,
    Submit,
    SyncPurges,
    Vacate,
)
from kvgrove.worker.purge_follower import PurgeFollower
from kvgrove_radix.tree.journal import HashJournal, journal_of

if TYPE_CHECKING:
    from kvgrove.engine.engine import Engine


class Desk:
    """Call `take` and `step` in turn, and send on what each returns."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._purges = PurgeFollower(engine)
        self._journal: HashJournal | None = None  # kept only once a router has asked
        self._prompts: dict[int, int] = {}  # the tokens of each open sequence's prompt
        self._reported_sequences = 0

    @property
    def longest_prompt_tokens(self) -> int:
        return max(self._prompts.values(), default=0)

    def take(self, commands: Iterable[Command]) -> list[Event]:
        engine, answers = self._engine, list[Event]()
        for command in commands:
            match command:
                case Submit():
                    self._prompts[command.sequence_id] = len(command.prompt)
                    self._purges.submit(command)
                case Cancel(sequence_id):
                    engine.cancel(sequence_id)
                case PagesQuery(query_id):
                    answers += self._report()
                    if self._journal is None:
                        self._journal = journal_of(engine.cache.pool)
                        engine.tiers.report_to(self._journal.note)
                        self._journal.changes()
                    answers.append(Pages(query_id, list(self._journal.copies)))
                case SyncPurges(query_id):
                    self._purges.sync(command)
                    answers.append(Answer(query_id))
                case PurgedQuery(query_id, tenant_id, session_id):
                    tokens = self._purges.take_result(tenant_id, session_id)
                    answers.append(Purged(query_id, tokens))
                case Vacate(query_id):
                    answers.append(Answer(query_id))
                case _:
                    answers.append(engine.answer(command))
        if any(isinstance(each, Report | Pages) for each in answers):
            return answers + self._report()  # reports keep their order
        return self._report() + answers

    def step(self) -> list[Event]:
        if not self._engine.has_work:
            self._engine.expire()
            return self._report()
        outputs = self._engine.step()
        for output in outputs:
            if output.finish is not None:
                del self._prompts[output.sequence_id]
        return [*outputs, *self._report()]

    def _report(self) -> list[Event]:
        if self._journal is None:
            return []
        (stored, removed), sequences = self._journal.changes(), len(self._prompts)
        if not (stored or removed) and sequences == self._reported_sequences:
            return []
        self._reported_sequences = sequences
        return [Report(sequences, stored, removed)]
