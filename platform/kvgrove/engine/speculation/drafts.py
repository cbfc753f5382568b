"""Which sequences get a draft in a step of decodes, and how long it is.

A draft stays inside the page that its sequence is filling. So it takes no memory, and can neither
evict, preempt nor pass a cap.
"""

from collections.abc import Collection
from operator import itemgetter

from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.step_times import Terms

LONGEST_DRAFT_TOKENS = 15
# Both chances and costs are estimates, so a token that is less likely than this is never drafted.
LEAST_CHANCE = 0.2


def choose_drafts(
    decoding: Collection[Sequence], most_tokens: int, page_tokens: int, pacer: Pacer
) -> dict[Sequence, tuple[int, ...]]:
    """The likeliest tokens, as long as each raises the step's expected tokens a second."""
    if most_tokens <= 0 or not all(sequence.output_tokens for sequence in decoding):
        return {}  # a first token is not kept waiting
    guesses = []
    for sequence in decoding:
        room_tokens = min(
            -len(sequence.tokens) % page_tokens,
            sequence.max_output_tokens - sequence.output_tokens - 1,
            LONGEST_DRAFT_TOKENS,
        )
        for token_id, chance in sequence.ngrams.predict(sequence.tokens, room_tokens):
            if chance < LEAST_CHANCE:
                break
            guesses.append((chance, sequence, token_id))
    if not guesses:
        return {}

    context_tokens = sum(len(sequence.tokens) for sequence in decoding)
    seconds = pacer.times.seconds(Terms(len(decoding), 1, 0, context_tokens))
    expected_tokens = float(len(decoding))
    drafts: dict[Sequence, tuple[int, ...]] = {}
    cut: set[Sequence] = set()
    for chance, sequence, token_id in sorted(guesses, key=itemgetter(0), reverse=True):
        row_seconds = pacer.chunk_seconds(len(sequence.tokens), 1)
        pays = chance * seconds >= expected_tokens * row_seconds
        if sequence in cut or not pays or seconds + row_seconds > pacer.target_seconds:
            cut.add(sequence)
            continue
        drafts[sequence] = (*drafts.get(sequence, ()), token_id)
        seconds += row_seconds
        expected_tokens += chance
        if not (most_tokens := most_tokens - 1):
            break
    return drafts
