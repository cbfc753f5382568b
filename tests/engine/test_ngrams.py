from random import Random

import numpy as np

from kvgrove.engine.speculation.history import BOUNDARY
from kvgrove.engine.speculation.ngrams import (
    LONGEST_MATCH_TOKENS,
    VOTERS,
    NgramMatch,
    longest_matches,
)
from kvgrove_radix.tree.tokens import as_tokens


def predicted(tokens, match=None, most_tokens=4):
    return [token for token, _ in (match or NgramMatch()).predict(as_tokens(tokens), most_tokens)]


def after(*replies):
    text = as_tokens(token for reply in replies for token in (*reply, BOUNDARY))
    return NgramMatch(lambda: text)


def matches_by_hand(text, ending):
    def length(stop):
        sizes = range(min(stop, len(ending)) + 1)
        return max(n for n in sizes if text[stop - n : stop] == ending[len(ending) - n :])

    found = sorted(((length(stop), stop) for stop in range(2, len(text))), reverse=True)
    shortest = 2 if found and found[0][0] > 1 else 1
    return [(stop, size) for size, stop in found[:VOTERS] if size >= shortest]


def test_the_latest_of_the_longest_matches_are_found():
    rng = Random(0)
    for _ in range(300):
        kinds = rng.sample([0, 1, 256, 0xD800, 200_000], rng.randint(1, 4))
        text = rng.choices(kinds, k=rng.randrange(80))
        ending = rng.choices(kinds, k=rng.randint(2, LONGEST_MATCH_TOKENS))
        found = longest_matches(as_tokens(text), np.array(ending[::-1], np.uint32))
        assert found == matches_by_hand(text, ending)


def test_a_long_match_is_found_behind_many_short_ones():
    assert predicted([1, 2, 3, 4, 5, *[9, 3, 4, 7] * 500, 1, 2, 3, 4], most_tokens=1) == [5]


def test_a_copy_is_followed_through_an_edit():
    record, match = list(range(100, 200)), NgramMatch()
    tokens = [*record, 5, *record[:60]]
    assert predicted(tokens, match) == record[60:64]
    assert predicted(tokens := [*tokens, 7, 8], match) == []
    assert predicted([*tokens, *record[63:65]], match) == record[65:69]


def test_the_commonest_continuation_wins_and_ends_with_its_reply():
    assert predicted([9, 1, 2], after([1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 5, 6])) == [3, 4]


def test_a_longer_match_outvotes_shorter_ones():
    assert predicted([9, 7, 8, 1, 2], after([7, 8, 1, 2, 5], *[[1, 2, 3]] * 4)) == [5]


def test_the_own_context_outvotes_an_earlier_reply():
    assert predicted([1, 2, 3, 9, 1, 2], after([1, 2, 5], [1, 2, 5]), most_tokens=1) == [3]


def test_forced_tokens_are_certain_and_a_guess_continues_them():
    match = after([3, 4, 5, 6])
    match.forced = (3, 4)
    first, second, (token_id, probability) = match.predict(as_tokens([9, 1]), 3)
    assert (first, second, token_id) == ((3, 1.0), (4, 1.0), 5)
    assert probability < 1
    assert predicted([9, 1], match, most_tokens=1) == [3]


def test_chances_follow_the_sequences_own_record():
    def chance_after(earlier):
        """Of the token after two that have come once before."""
        match, tokens = NgramMatch(), as_tokens(range(100, 400))
        for token_id in (*earlier, 5, 150, 151):
            tokens.append(token_id)
            chances = [chance for _, chance in match.predict(tokens, 1)]
        return chances[0]

    misleading = [token for n in range(200, 380, 3) for token in (1000 + n, n, n + 1)]
    assert 2 * chance_after(misleading) < chance_after([]) < chance_after(range(200, 400))
