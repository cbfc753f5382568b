import itertools
import random

import pytest

from kvgrove.reply_parser.stops import StopMatcher


def every_split(text):
    for cuts in itertools.product([False, True], repeat=len(text) - 1):
        edges = [0, *(index + 1 for index, cut in enumerate(cuts) if cut), len(text)]
        yield [text[start:end] for start, end in itertools.pairwise(edges)]


def run(stops, pieces):
    matcher = StopMatcher(stops)
    return "".join(map(matcher.push, pieces)) + matcher.flush(), matcher.stopped


@pytest.mark.parametrize(
    ("stops", "text", "expected"),
    [
        (("END!",), "the END", ("the END", False)),
        (("END!",), "ENEND! more", ("EN", True)),
        (("\n",), "ok?\nnext", ("ok?", True)),
        (("abcd", "bc"), "xabcd", ("xa", True)),
        (("bc", "abc"), "xabcd", ("x", True)),
        (("aab",), "aaaab", ("aa", True)),
        (("日本",), "日日本語", ("日", True)),
        (("",), "text", ("text", False)),
        ((), "text", ("text", False)),
    ],
)
def test_every_split_gives_the_same_reply(stops, text, expected):
    assert {run(stops, pieces) for pieces in every_split(text)} == {expected}


def test_only_a_possible_start_of_a_stop_is_held_back():
    matcher = StopMatcher(("END!",))
    assert [matcher.push(piece) for piece in ("the E", "N", "D", "?")] == ["the ", "", "", "END?"]


def test_hidden_text_can_match_and_is_never_passed_on():
    matcher = StopMatcher(("\n<s>user",))
    pieces = [("a\n", False), ("<s>", True), ("us", False), ("!\n", False), ("<s>", True)]
    passed = [matcher.push(text, is_hidden=is_hidden) for text, is_hidden in pieces]
    assert passed == ["a", "", "", "\nus!", ""]
    assert (matcher.push("user"), matcher.match) == ("", "\n<s>user")


def test_random_stops_cut_where_a_reader_of_single_letters_would():
    rng = random.Random(0)
    for _ in range(300):
        stops = tuple("".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(2))
        text = "".join(rng.choices("ab", k=7))
        expected = (text, False)
        for end in range(len(text), 0, -1):
            if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = (text[: end - max(ending)], True)
        assert {run(stops, pieces) for pieces in every_split(text)} == {expected}
