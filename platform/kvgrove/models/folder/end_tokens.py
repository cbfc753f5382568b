"""Which tokens end a reply. Publishers name them in up to three files, which often disagree."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from tokenizers import Tokenizer

from kvgrove.errors import StartError
from kvgrove.models.folder.files import convert, read_optional_object, read_text


class _Ids(Struct):
    eos_token_id: int | list[int] | None = None


class _Token(Struct):
    content: str


class _TokenizerConfig(Struct):
    eos_token: str | _Token | None = None
    added_tokens_decoder: dict[str, _Token] = {}


def read_end_tokens(folder: Path, config: dict[str, Any]) -> set[int]:
    """The union over `config` (config.json), generation_config.json and the tokenizer."""
    generation = folder / "generation_config.json"
    return (
        _listed_ids(config, folder / "config.json")
        | _listed_ids(read_optional_object(generation), generation)
        | _tokenizer_ids(folder)
    )


def _listed_ids(settings: dict[str, Any], path: Path) -> set[int]:
    ids = convert(settings, _Ids, path).eos_token_id
    return {ids} if isinstance(ids, int) else set(ids or ())


def _tokenizer_ids(folder: Path) -> set[int]:
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        settings = convert(read_optional_object(path), _TokenizerConfig, path)
        if settings.eos_token is not None:
            break
    else:
        return set()
    token = settings.eos_token
    text = token if isinstance(token, str) else token.content
    for token_id, added in settings.added_tokens_decoder.items():
        if added.content == text and token_id.isdecimal():
            return {int(token_id)}

    path = folder / "tokenizer.json"
    if not path.exists():
        return set()
    source = read_text(path)
    try:
        found = Tokenizer.from_str(source).token_to_id(text)
    except Exception as error:  # tokenizers has no error class of its own
        raise StartError(f"{path} is not a valid tokenizer: {error}") from error
    return set() if found is None else {found}
