"""Checks a step's drafts against the model.

    rows:    t  d1  d2  d3      t is the sequence's last token, and d its draft
    draws:   x1 x2  x3  x4      x2 holds if x1 = d1, and x3 if x2 = d2 as well

Each row is drawn just as a step of its own would draw it. Randomness depends on seed and position
alone, so the tokens are those that the sequence would have had anyway.
"""

from collections.abc import Iterator
from itertools import islice

from kvgrove.engine.generation import Generation
from kvgrove.engine.grammar.client import Grammars
from kvgrove.engine.sampling.inputs import IGNORED, Draw, Sampled


class Verifier:
    """For each step: `add` its drafts in the order of the plan, then `draws`, then `accepted`."""

    def __init__(self, grammars: Grammars) -> None:
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._grammars = grammars
        self._drafts: dict[Generation, tuple[int, ...]] = {}
        self._drawn_rows: dict[Generation, int] = {}

    def add(self, generation: Generation, draft: tuple[int, ...]) -> None:
        """Before the forward pass, so that a grammar's masks are computed meanwhile."""
        self._drafts[generation] = draft
        self.drafted_tokens += len(draft)
        if generation.has_grammar:
            self._grammars.explore(generation.sequence.id, draft)

    def draws(self) -> list[Draw]:
        """One for each drafted token. Under a grammar, a row that has no mask is wasted."""
        draws = []
        for generation, draft in self._drafts.items():
            masks = [b""] * len(draft)
            if generation.has_grammar:
                masks = self._grammars.draft_masks(generation.sequence.id, draft)
            self._drawn_rows[generation] = len(masks)
            draws += [generation.draw(mask, draft[:n]) for n, mask in enumerate(masks, 1)]
            draws += [IGNORED] * (len(draft) - len(masks))
        return draws

    def accepted(self, rows: Iterator[Sampled]) -> Iterator[tuple[Generation, Sampled]]:
        """The results of `draws` that hold.

        The caller has added the step's other tokens, and adds each of these before taking the next.
        """
        drafts, self._drafts = self._drafts, {}
        for generation, draft in drafts.items():
            sequence = generation.sequence
            drawn = list(islice(rows, len(draft)))[: self._drawn_rows.pop(generation)]
            for token_id, sampled in zip(draft, drawn, strict=False):
                if sequence.ended or sequence.tokens[-1] != token_id:
                    break
                if generation.next_token_is_forced:
                    break
                self.accepted_tokens += 1
                yield generation, sampled
