"""Predicts that a sequence will go on as it did the last time that it ended this way.

    ... A B C D E ........ A B C      `source` is where the latest of the longest matches ends,
        match ^ source     match      so D E are predicted

After a match of n tokens, the prediction is taken to be right n times in n + `doubt`. The doubt is
fitted to the sequence's own record. Predictions are judged whether they were drafted or not, so a
sequence that has stopped drafting needs no trial to begin again.
"""

from collections.abc import Iterator
from math import exp

from kvgrove_radix.tree.tokens import Tokens

SHORTEST_MATCH_TOKENS = 2
LONGEST_MATCH_TOKENS = 32  # a longer one is no better a sign
_FIRST_DOUBT = 3.0
_LEAST_DOUBT = 0.5
_LEARNING_RATE = 0.4


class NgramMatch:
    """It follows one sequence, whose tokens only grow, and does nothing until it is asked."""

    __slots__ = ("_doubt", "_matched_tokens", "_source", "_text")

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._source = self._matched_tokens = 0
        self._doubt = _FIRST_DOUBT

    def predict(self, tokens: Tokens, most_tokens: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the probability that it and all before it are right."""
        self._follow(tokens)
        if not self._matched_tokens:
            return
        probability = 1.0
        predicted = tokens[self._source : self._source + most_tokens]
        for matched_tokens, token_id in enumerate(predicted, self._matched_tokens):
            probability *= matched_tokens / (matched_tokens + self._doubt)
            yield token_id, probability

    def _follow(self, tokens: Tokens) -> None:
        """A match that goes on is still the longest, so only a miss leads to a search."""
        new_tokens = tokens[len(self._text) :]
        self._text += "".join(map(chr, new_tokens))
        for token_id in new_tokens:
            if not self._matched_tokens:
                break
            missed = token_id != tokens[self._source]
            # A step of logistic regression on the logarithm of the doubt.
            surprise = missed - self._doubt / (self._matched_tokens + self._doubt)
            self._doubt = max(self._doubt * exp(_LEARNING_RATE * surprise), _LEAST_DOUBT)
            self._source += 1
            self._matched_tokens = (
                0 if missed else min(self._matched_tokens + 1, LONGEST_MATCH_TOKENS)
            )
        if not self._matched_tokens:
            self._search()

    def _search(self) -> None:
        """One pass from the end: a longer match can lie only before the latest shorter one."""
        text = self._text
        stop = len(text) - 1
        for size in range(SHORTEST_MATCH_TOKENS, LONGEST_MATCH_TOKENS + 1):
            if (start := text.rfind(text[-size:], 0, stop)) < 0:
                return
            self._source = stop = start + size
            self._matched_tokens = size
