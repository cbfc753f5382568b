"""Reads a model folder's tokenizer, so that the gateway and the worker agree on it."""

import json
import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from kvgrove.errors import StartError
from kvgrove.models.folder.files import read_optional_object, read_text

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_optional_object(folder / "tokenizer_config.json")
    older = read_optional_object(folder / "special_tokens_map.json")
    older = {key: entry for key, entry in older.items() if key.endswith(("_token", "_tokens"))}
    # As in transformers, the older file wins unless the config lists its own added tokens.
    return older | config if "added_tokens_decoder" in config else config | older


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The spellings of `bos_token`, `eos_token` and their like."""
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    return {
        name: spelling
        for name, entry in entries.items()
        if name.endswith("_token") and (spelling := _spelling(entry))
    }


def load_tokenizer(folder: Path) -> Tokenizer:
    """The folder's tokenizer, which never pads or truncates. Raises StartError."""
    # The library's own thread pool would compete with the engine for its cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise StartError(
            f"{folder} has no tokenizer.json. To make one, load the tokenizer with transformers "
            "and call save_pretrained()."
        )
    source = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise StartError(f"{path} is not a valid tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE | models.Unigram):
        # All tenants would share its cache of words, and could time which words others have sent.
        tokenizer.model._resize_cache(0)
    config = read_tokenizer_config(folder)
    _follow_legacy_flag(tokenizer, config)
    _add_configured_tokens(tokenizer, config)
    return tokenizer


def pipeline_steps(stage: Any) -> list[dict[str, Any]]:
    """The settings of each step in a tokenizer's normaliser or decoder."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        inner = step.get("decoders") or step.get("normalizers") or []
        return [leaf for child in inner for leaf in flatten(child)]

    return [] if stage is None else flatten(json.loads(stage.__getstate__()))


def _spelling(entry: object) -> str | None:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else None


def _follow_legacy_flag(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Old Llama files put a space after every special token; transformers asks `legacy` first."""
    if config.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return
    if any(step["type"] == "Prepend" for step in pipeline_steps(tokenizer.normalizer)):
        scheme = "always" if config.get("legacy") else "first"
        if config.get("add_prefix_space") is False:
            scheme = "never"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_configured_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Fine-tunes often declare their tokens in the config and leave tokenizer.json as it was."""
    declared = config.get("added_tokens_decoder") or {}
    try:
        for token_id in sorted(declared, key=int):
            entry = declared[token_id]
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            token = AddedToken(entry["content"], **flags)
            known = tokenizer.token_to_id(token.content)
            if int(token_id) == (tokenizer.get_vocab_size() if known is None else known):
                tokenizer.add_tokens([token])
    except (KeyError, TypeError, ValueError) as error:
        raise StartError(
            f"added_tokens_decoder in tokenizer_config.json is malformed: {error!r}"
        ) from error

    spellings = list(named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            spellings += filter(None, map(_spelling, config[key]))
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for spelling in spellings:
        if tokenizer.token_to_id(spelling) is not None:
            token = added.get(spelling) or AddedToken(spelling, normalized=False)
            if not token.special:
                tokenizer.add_special_tokens([token])
