"""Results as text for people, or as JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
from rich.cells import cell_len, set_cell_size


def show(as_json: bool, result: object, text: str) -> None:
    output = json.dumps(result) if as_json else text
    try:
        click.echo(output)
    except (OSError, UnicodeError):
        # A closed pipe or a full disk must not swallow the only copy of a key.
        click.echo(output, err=True)
        raise


def new_key_line(api_key: str) -> str:
    return f"Key (shown once): {api_key}"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Rows as aligned text. Nothing is cut or wrapped, so that it can be searched and copied."""
    lines = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)


def literal(value: object) -> str:
    """A value as JSON, with nothing that a terminal would act on."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return text if text.isprintable() else json.dumps(value, sort_keys=True)


def moment(unix_seconds: int | None) -> str:
    if unix_seconds is None:
        return "-"
    return datetime.fromtimestamp(unix_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
