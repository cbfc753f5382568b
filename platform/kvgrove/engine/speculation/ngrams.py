"""Predicts that a sequence will go on as text that ended the same way went on before.

    ... A B C D E ...   in its own context     The longest few matches of each source vote on each
    ..... B C D F ...   in an earlier reply    next token, and a longer match has more votes. Those
    ... A B C           the sequence's end     that were outvoted drop out.

A token's probability is its share of the votes, times n / (n + `doubt`), where n grows with the
length and the number of the matches behind it. The doubt is fitted to the sequence's own record.
Predictions are judged whether they were drafted or not, so a sequence that has stopped drafting
needs no trial to begin again.

Drafting from earlier replies by frequency is the idea of SuffixDecoding. Here a vectorised scan
takes the place of its suffix tree: a token costs four bytes, and removing a reply leaves no trace.
"""

from collections.abc import Callable, Iterator
from math import exp

import numpy as np
from numpy.typing import NDArray

from kvgrove.engine.speculation.history import BOUNDARY
from kvgrove_radix.tree.tokens import Tokens, as_tokens

LONGEST_MATCH_TOKENS = 16  # a longer one is no better a sign
VOTERS = 8  # from each source
_MEASURED_MATCHES = 256  # the latest, among which the longest are looked for
_CONTEXT_WEIGHT = 3.0  # against an earlier reply, whose names and numbers are another's
_FIRST_DOUBT = 4.0
_LEAST_DOUBT = 1.0
_LEARNING_RATE = 0.2
_BACK = np.arange(LONGEST_MATCH_TOKENS)

# How many tokens match, the weight of its source, and the tokens that followed.
_Match = tuple[int, float, Tokens]


class NgramMatch:
    """It follows one sequence, whose tokens only grow, and does nothing until it is asked."""

    __slots__ = ("_doubt", "_earlier_replies", "_guessed_at", "_guesses", "forced")

    def __init__(self, earlier_replies: Callable[[], Tokens] = as_tokens) -> None:
        self.forced: tuple[int, ...] = ()  # the next tokens, as far as a grammar leaves no choice
        self._earlier_replies = earlier_replies
        self._doubt = _FIRST_DOUBT
        self._guesses: list[tuple[int, float]] = []  # each with its own probability
        self._guessed_at = 0

    @property
    def earlier_tokens(self) -> int:
        """How many tokens of earlier replies a prediction scans."""
        return len(self._earlier_replies())

    def predict(self, tokens: Tokens, most_tokens: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the probability that it and all before it are right."""
        self._judge_guesses(tokens)
        forced = self.forced[:most_tokens]
        for token_id in forced:
            yield token_id, 1.0
        if (most_tokens := most_tokens - len(forced)) <= 0:
            return
        self._guessed_at = len(tokens) + len(forced)
        ending = tokens[-LONGEST_MATCH_TOKENS:] + as_tokens(forced)
        matches = self._matches(tokens, ending, most_tokens)
        probability = 1.0
        for token_id, support, evidence in _elect(matches):
            chance = support * evidence / (evidence + self._doubt)
            self._guesses.append((token_id, chance))
            probability *= chance
            yield token_id, probability

    def _matches(self, tokens: Tokens, ending: Tokens, most_tokens: int) -> list[_Match]:
        """The likeliest come first, and so win a tie."""
        backwards = np.array(ending[: -LONGEST_MATCH_TOKENS - 1 : -1], np.uint32)
        sources = ((tokens, _CONTEXT_WEIGHT), (self._earlier_replies(), 1.0))
        # One token is a weak sign, and worth a draft only in a reply that has proved predictable.
        fewest_tokens = 1 if self._doubt < _FIRST_DOUBT else 2
        return [
            (length, weight, text[stop : stop + most_tokens])
            for text, weight in sources
            for stop, length in longest_matches(text, backwards)
            if length >= fewest_tokens
        ]

    def _judge_guesses(self, tokens: Tokens) -> None:
        """Each guess up to the first miss is a step of descent on the logarithm of the doubt."""
        outcomes = tokens[self._guessed_at : self._guessed_at + len(self._guesses)]
        for (token_id, chance), outcome in zip(self._guesses, outcomes, strict=False):
            surprise = chance - (token_id == outcome)
            self._doubt = max(self._doubt * exp(_LEARNING_RATE * surprise), _LEAST_DOUBT)
            if token_id != outcome:
                break
        self._guesses.clear()


def _elect(matches: list[_Match]) -> Iterator[tuple[int, float, float]]:
    """The next tokens, each with its share of the votes and the evidence behind it."""
    ahead = 0
    while any(following != matches[0][2] for _, _, following in matches):
        votes: dict[int, float] = {}
        for length, weight, following in matches:
            if ahead < len(following) and (token_id := following[ahead]) != BOUNDARY:
                votes[token_id] = votes.get(token_id, 0.0) + weight * (length + ahead) ** 3
        if not votes:
            return
        token_id = max(votes, key=votes.__getitem__)
        matches = [m for m in matches if ahead < len(m[2]) and m[2][ahead] == token_id]
        evidence = sum([weight * (length + ahead) for length, weight, _ in matches])
        yield token_id, votes[token_id] / sum(votes.values()), evidence
        ahead += 1
    # Those that are left agree on all the rest.
    evidence = sum([weight * (length + ahead) for length, weight, _ in matches])
    weights = sum([weight for _, weight, _ in matches])
    for token_id in matches[0][2][ahead:] if matches else ():
        if token_id == BOUNDARY:
            return
        yield token_id, 1.0, evidence
        evidence += weights


def longest_matches(text: Tokens, backwards: NDArray[np.uint32]) -> list[tuple[int, int]]:
    """Where the text has an ending's last tokens, after its own first token, and goes on.

    `backwards` is the ending from its last token. Each match is its stop and its length. The
    longest come first, and of those the latest. A single token counts only if no two match.
    """
    if len(text) < 3 or len(backwards) < 2:
        return []
    view = np.frombuffer(text, np.uint32)  # the text cannot grow while this exists
    starts = (view[1:-1] == backwards[0]).nonzero()[0]
    lasts = starts[view[starts] == backwards[1]] + 1
    if not len(lasts):
        return [(start + 2, 1) for start in starts[: -VOTERS - 1 : -1].tolist()]
    if len(lasts) > _MEASURED_MATCHES and len(backwards) > 2:
        longer = lasts[view[lasts - 2] == backwards[2]]
        lasts = longer if len(longer) else lasts
    lasts = lasts[-_MEASURED_MATCHES:]
    equal = view.take(lasts[:, None] - _BACK[: len(backwards)], mode="clip") == backwards
    lengths = np.minimum(np.logical_and.accumulate(equal, axis=1).sum(axis=1), lasts + 1)
    best = lengths.argsort(kind="stable")[: -VOTERS - 1 : -1]
    return list(zip((lasts[best] + 1).tolist(), lengths[best].tolist(), strict=True))
