from random import Random

from kvgrove.engine.speculation.ngrams import (
    LONGEST_MATCH_TOKENS,
    SHORTEST_MATCH_TOKENS,
    NgramMatch,
)
from kvgrove_radix.tree.tokens import as_tokens


def predicted(tokens, match=None, most_tokens=4):
    return [token for token, _ in (match or NgramMatch()).predict(as_tokens(tokens), most_tokens)]


def after_the_latest_longest_match(tokens):
    for size in range(min(LONGEST_MATCH_TOKENS, len(tokens)), SHORTEST_MATCH_TOKENS - 1, -1):
        for stop in range(len(tokens) - 1, size - 1, -1):
            if tokens[stop - size : stop] == tokens[-size:]:
                return tokens[stop : stop + 4]
    return []


def test_the_latest_of_the_longest_matches_is_continued():
    rng = Random(0)
    vocabulary = [0, 256, 0xD800, 0xDC00, 200_000]  # as text: wide characters and surrogates
    for _ in range(40):
        match, tokens = NgramMatch(), []
        kinds = rng.sample(vocabulary, rng.randint(2, 4))
        while len(tokens) < 60:
            tokens += rng.choices(kinds, k=rng.randint(1, 3))
            assert predicted(tokens, match) == after_the_latest_longest_match(tokens)


def test_a_copy_is_followed_through_an_edit():
    record, match = list(range(100, 200)), NgramMatch()
    tokens = [*record, 5, *record[:60]]
    assert predicted(tokens, match) == record[60:64]
    assert predicted(tokens := [*tokens, 7, 8], match) == []
    assert predicted([*tokens, *record[63:65]], match) == record[65:69]


def test_chances_follow_the_sequences_own_record():
    match, tokens = NgramMatch(), as_tokens(range(100, 400))

    def chance_after(*token_ids):
        for token_id in token_ids:
            tokens.append(token_id)
            chances = [chance for _, chance in match.predict(tokens, 1)]
        return chances[0]

    at_first = chance_after(100, 101)
    assert chance_after(*(t for n in range(30) for t in (1000 + n, 100, 101))) < at_first / 2
    assert chance_after(*range(200, 400), 5, 150, 151) > at_first
