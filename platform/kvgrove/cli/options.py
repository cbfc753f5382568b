"""The server's settings as options of a command."""

from collections.abc import Container

import click

from kvgrove.settings import SETTING_FIELDS, SWITCH, flag_name


def setting_options(names: Container[str] | None = None) -> list[click.Parameter]:
    """Options that only collect text: kvgrove.settings parses it and applies the defaults."""
    options: list[click.Parameter] = []
    for setting in SETTING_FIELDS:
        if names is not None and setting.name not in names:
            continue
        kind, text = setting.metadata["kind"], setting.metadata["help"]
        flag = flag_name(setting.name)
        if kind is SWITCH:
            if setting.default is not None:
                text += f" Default: {'on' if setting.default else 'off'}."
            options.append(click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text))
            continue
        if setting.default not in (None, ()):
            text += f" Default: {setting.default}."
        options.append(click.Option([flag], metavar=kind.metavar, multiple=kind.repeats, help=text))
    return options
