import random

import pytest
from tokenizers import decoders

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.errors import StartError
from tests.vocabularies import STYLES, save_tokenizer


def pieces(detokenizer, token_ids, continues_prompt=False):
    stream = detokenizer.stream(continues_prompt)
    return [*map(stream.push, token_ids), stream.flush()]


def plain_ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("style", STYLES)
def test_pieces_are_whole_characters_and_join_to_the_tokenizers_decoding(tmp_path, style):
    tokenizer, detokenizer = save_tokenizer(tmp_path, style), Detokenizer(tmp_path)
    words = [" ", "  ", "hello", "é", "🙂", "日本", "\n", "</s>", "<think>", "<日 本>", "<0x41>x"]
    rng = random.Random(0)
    for _ in range(300):
        token_ids = plain_ids(tokenizer, "".join(rng.choices(words, k=rng.randint(0, 8))))
        text = "".join(pieces(detokenizer, token_ids))
        assert text == tokenizer.decode(token_ids)
        assert "\ufffd" not in text


def test_any_byte_level_tokens_join_to_the_tokenizers_decoding(tmp_path):
    tokenizer, detokenizer = save_tokenizer(tmp_path), Detokenizer(tmp_path)
    rng = random.Random(0)
    for _ in range(1000):
        token_ids = rng.choices(range(tokenizer.get_vocab_size() + 20), k=12)
        assert "".join(pieces(detokenizer, token_ids)) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("style", STYLES)
def test_a_character_comes_with_its_last_byte_or_is_replaced_at_the_end(tmp_path, style):
    tokenizer, detokenizer = save_tokenizer(tmp_path, style), Detokenizer(tmp_path)
    token_ids = plain_ids(tokenizer, "🙂")[-4:]
    assert pieces(detokenizer, token_ids) == ["", "", "", "🙂", ""]
    assert pieces(detokenizer, token_ids[:3]) == ["", "", "", tokenizer.decode(token_ids[:3])]
    assert b"".join(map(detokenizer.token_bytes, token_ids)) == "🙂".encode()


def test_a_stray_byte_leaves_its_neighbours_intact(tmp_path):
    tokenizer = save_tokenizer(tmp_path, "sentencepiece")
    token_ids = [tokenizer.token_to_id(token) for token in ("<0x0A>", "<0xFF>", "<0x0A>")]
    assert pieces(Detokenizer(tmp_path), token_ids) == ["\n", "\ufffd", "\n", ""]


@pytest.mark.parametrize("style", ["sentencepiece", "unigram"])
def test_only_a_continuation_keeps_its_leading_space(tmp_path, style):
    tokenizer, detokenizer = save_tokenizer(tmp_path, style), Detokenizer(tmp_path)
    token_ids = tokenizer.encode("hello hello").ids
    assert "".join(pieces(detokenizer, token_ids, continues_prompt=False)) == "hello hello"
    assert "".join(pieces(detokenizer, token_ids, continues_prompt=True)) == " hello hello"


def test_special_and_padding_tokens_give_no_text(tmp_path):
    tokenizer = save_tokenizer(tmp_path, eos_token="<日 本>")
    detokenizer = Detokenizer(tmp_path)
    token_ids = [*plain_ids(tokenizer, "</s><日 本>"), 100_000]
    assert pieces(detokenizer, token_ids) == [""] * 4
    assert list(map(detokenizer.token_bytes, token_ids)) == [b"</s>", "<日 本>".encode(), b""]


def test_an_unknown_decoder_is_refused_by_name(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(StartError, match="WordPiece"):
        Detokenizer(tmp_path)
