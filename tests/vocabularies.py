"""Small tokenizers of each style, saved as model folders hold them."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
CORPUS = ["hello there, the user and the assistant say hello", "café naïve the end is near"] * 4
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STYLES = ["byte_level", "sentencepiece", "stripping", "prepending", "unigram"]


def make_tokenizer(style):
    tokenizer = _byte_level() if style == "byte_level" else _sentencepiece(style)
    strips = style == "stripping"
    tokenizer.add_special_tokens(
        [AddedToken(s, lstrip=strips, rstrip=strips, normalized=False) for s in SPECIALS]
    )
    tokenizer.add_tokens([AddedToken(s, normalized=False) for s in ("<think>", "<日 本>")])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


def save_tokenizer(folder, style="byte_level", **config):
    tokenizer = make_tokenizer(style)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHATML,
    }
    config = {key: value for key, value in (defaults | config).items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def _sentencepiece(style):
    # The last two merges spell a special token, so the model alone can reach it.
    merges = [("▁", "h"), ("▁h", "e"), ("l", "l"), ("▁", "▁"), ("s", ">"), ("<", "s>")]
    letters = [*"▁é", *map(chr, range(33, 127))]
    pieces = SPECIALS[:3] + [f"<0x{byte:02X}>" for byte in range(256)] + letters
    pieces = list(dict.fromkeys(pieces + [left + right for left, right in merges]))
    if style == "unigram":
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    else:
        vocab = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    if style == "prepending":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer
