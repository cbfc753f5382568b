"""The server's settings as options of a command."""

from collections.abc import Container
from typing import Any

import click

from kvgrove.settings import LISTS, SETTING_FIELDS, flag_name


def setting_options(names: Container[str] | None = None) -> list[click.Parameter]:
    """Options that only collect text: kvgrove.settings parses it and applies the defaults."""
    options: list[click.Parameter] = []
    for setting in SETTING_FIELDS:
        if names is not None and setting.name not in names:
            continue
        kind, text = setting.metadata["kind"], setting.metadata["help"]
        flag = flag_name(setting.name)
        if kind is click.BOOL:
            if setting.default is not None:
                text += f" Default: {'on' if setting.default else 'off'}."
            options.append(click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text))
            continue
        if setting.default not in (None, ()):
            text += f" Default: {setting.default}."
        multiple = kind in LISTS
        options.append(click.Option([flag], metavar=_metavar(kind), multiple=multiple, help=text))
    return options


def _metavar(kind: "click.ParamType[Any]") -> str:
    if isinstance(kind, click.Choice):
        return "|".join(kind.choices)
    return {"integer range": "N", "float range": "X"}.get(kind.name, kind.name)
