"""Which sequences are searched for a draft in a step, within a budget of host time.

A search reads a sequence's whole context and its tenant's earlier replies. Searching for hundreds
of sequences would take longer than a GPU's step, so they take turns. Those whose last search found
a likely token have a budget of their own.
"""

from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter

from kvgrove.engine.scheduling.sequence import Sequence

_PROMISING_CHANCE = 0.5
# What a search is charged. It is a model, so that a plan does not depend on the machine's load.
_SEARCH_SECONDS = 30e-6
_SCANNED_TOKEN_SECONDS = 0.5e-9
_GUESS_SECONDS = 2e-6

# The probability that it and the sequence's guesses before it are right, the sequence, and a token.
Guess = tuple[float, Sequence, int]


class _Budget:
    """Time that is not used lapses. A search that overdraws it is made up for in the next steps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def turns(self, sequences: Iterable[Sequence], step_seconds: float) -> Iterator[Sequence]:
        """The first of the sequences, for as long as there is time."""
        self.seconds = min(self.seconds, 0.0) + step_seconds
        for sequence in sequences:
            if self.seconds <= 0:
                return
            yield sequence


class Searches:
    def __init__(self, page_tokens: int, most_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._most_tokens = most_tokens
        self._promising = _Budget()
        self._others = _Budget()
        self._searches = 0

    def guesses(
        self,
        decoding: Collection[Sequence],
        least_chance: float,
        promising_seconds: float,
        other_seconds: float,
    ) -> list[Guess]:
        """The guesses of the sequences whose turn it is. Each sequence's are in their order."""
        in_turn = sorted(decoding, key=attrgetter("searched_at"))
        promising = [each for each in in_turn if each.is_promising]
        others = (each for each in in_turn if not each.is_promising)
        guesses = []
        for sequence in self._others.turns(others, other_seconds):
            guesses += self._search(sequence, least_chance, self._others)
        for sequence in self._promising.turns(promising, promising_seconds):
            guesses += self._search(sequence, least_chance, self._promising)
        return guesses

    def _search(self, sequence: Sequence, least_chance: float, budget: _Budget) -> list[Guess]:
        """A token that the step in flight is still sampling is guessed too, and then left out."""
        awaited_tokens = int(sequence.awaited_row is not None)
        room_tokens = min(
            -(len(sequence.tokens) + awaited_tokens) % self._page_tokens,
            sequence.max_output_tokens - sequence.output_tokens - awaited_tokens - 1,
            self._most_tokens,
        )
        if room_tokens <= 0:
            return []
        guesses = []
        predicted = sequence.ngrams.predict(sequence.tokens, awaited_tokens + room_tokens)
        for token_id, probability in predicted:
            if probability < least_chance:
                break
            guesses.append((probability, sequence, token_id))
        self._searches += 1
        sequence.searched_at = self._searches
        sequence.is_promising = bool(guesses) and guesses[0][0] >= _PROMISING_CHANCE
        scanned_tokens = len(sequence.tokens) + sequence.ngrams.earlier_tokens
        budget.seconds -= _SEARCH_SECONDS + _SCANNED_TOKEN_SECONDS * scanned_tokens
        budget.seconds -= _GUESS_SECONDS * len(guesses)
        return guesses[awaited_tokens:]
