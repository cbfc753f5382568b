"""Which sequences get a draft in a step of decodes, and how long it is.

A draft stays inside the page that its sequence is filling. So it takes no memory, and can neither
evict, preempt nor pass a cap.
"""

from collections.abc import Collection
from operator import itemgetter

from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence

LONGEST_DRAFT_TOKENS = 15
# Probabilities and costs are estimates, so a token less likely than this is never drafted.
LEAST_CHANCE = 0.2


def choose_drafts(
    decoding: Collection[Sequence],
    most_tokens: int,
    page_tokens: int,
    pacer: Pacer,
    refeeds: bool = False,
) -> dict[Sequence, tuple[int, ...]]:
    """The likeliest tokens, as long as each raises the step's expected tokens a second.

    With `refeeds`, a token that is accepted takes a second row, in the next step.
    """
    if most_tokens <= 0 or not all(sequence.output_tokens for sequence in decoding):
        return {}  # a first token is not kept waiting
    context_tokens = sum([len(sequence.tokens) for sequence in decoding])
    rows = len(decoding)
    seconds = pacer.decode_seconds(rows, context_tokens)
    # The dearer rows are, the sooner a prediction can stop.
    least_chance = max(LEAST_CHANCE, rows * pacer.chunk_seconds(0, 1) / seconds if seconds else 0)
    guesses = []
    for sequence in decoding:
        room_tokens = min(
            -len(sequence.tokens) % page_tokens,
            sequence.max_output_tokens - sequence.output_tokens - 1,
            LONGEST_DRAFT_TOKENS,
        )
        for token_id, probability in sequence.ngrams.predict(sequence.tokens, room_tokens):
            if probability < least_chance:
                break
            guesses.append((probability, sequence, token_id))

    expected_tokens = float(len(decoding))
    drafts: dict[Sequence, tuple[int, ...]] = {}
    stopped: set[Sequence] = set()
    for probability, sequence, token_id in sorted(guesses, key=itemgetter(0), reverse=True):
        if sequence in stopped:
            continue
        row_seconds = pacer.draft_seconds(rows, len(sequence.tokens))
        if refeeds:
            row_seconds *= 1 + probability
        pays = probability * seconds >= expected_tokens * row_seconds
        if not pays or seconds + row_seconds > pacer.target_seconds:
            stopped.add(sequence)
            continue
        drafts[sequence] = (*drafts.get(sequence, ()), token_id)
        rows += 1
        seconds += row_seconds
        expected_tokens += probability
        most_tokens -= 1
        if not most_tokens:
            break
    return drafts
