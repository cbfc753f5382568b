"""The `kvgrove` command. Whatever is slow to import waits until its command runs."""

import importlib
import os
from typing import Any

import click

from kvgrove.cli.options import setting_options
from kvgrove.errors import StartError
from kvgrove.settings import (
    CONFIG_VARIABLE,
    DEFAULT_MODEL,
    NAMES,
    SETTING_FIELDS,
    flag_name,
    load_settings,
    misspelt_variables,
    read_secrets,
)

_OTHER_COMMANDS = {
    "demo": ("kvgrove.cli.demo", "Serve example tenants, to see the console at work."),
    "tenant": ("kvgrove.cli.tenant", "Manage the tenants of a running server."),
    "key": ("kvgrove.cli.key", "Manage tenants' keys and admin keys."),
    "warmup": ("kvgrove.cli.warmup", "Compute a file's prompts on a running server."),
    "simulate": ("kvgrove.cli.simulate", "Replay a trace under other cache settings."),
    "plan": ("kvgrove.cli.plan", "Estimate memory and limits for a model on GPUs."),
    "db": ("kvgrove.cli.db", "Migrate, back up and restore the database."),
    "ray": ("kvgrove.cli.ray", "Stop the workers that run on a Ray cluster."),
    "bench": ("kvgrove.bench.cli", "Measure any OpenAI-compatible server."),
}
_NAME_LISTS = frozenset(
    flag_name(each.name) for each in SETTING_FIELDS if each.metadata["kind"] is NAMES
)


class _ServeCommand(click.Command):
    """Reads `--served-model-name a b`, as vLLM does, as that flag given once for each name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        repeated: list[str] = []
        list_flag = None
        for word in args:
            if word.startswith("-"):
                list_flag = word if word.replace("_", "-") in _NAME_LISTS else None
            elif list_flag and repeated[-1] != list_flag:
                repeated.append(list_flag)
                ctx.meta["last_listed_name"] = word
            repeated.append(word)
        try:
            return super().parse_args(ctx, repeated)
        except click.NoSuchOption as error:
            hint = "If it is one of vLLM's, docs/reference/vllm.md says what takes its place."
            raise click.UsageError(f"{error.format_message()} {hint}", ctx) from None


@click.command(cls=_ServeCommand, params=setting_options())
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option(
    "--config", metavar="FILE", help=f"A TOML file of settings. Default: ${CONFIG_VARIABLE}."
)
@click.pass_context
def serve(
    ctx: click.Context, /, model_argument: str | None, config: str | None, **given: Any
) -> None:
    """Serve a model over an OpenAI-compatible API.

    Each option is also a variable (KVGROVE_MAX_MODEL_LEN) and a key of the config file
    (max_model_len). An option beats a variable, which beats the file. KVGROVE_ADMIN_KEY sets the
    admin's key; without it the first start makes one.
    """
    flags = {name: value for name, value in given.items() if value not in (None, ())}
    if model_argument is not None and flags.setdefault("model", model_argument) != model_argument:
        raise click.UsageError(f"Two models were given: {model_argument} and {flags['model']}.")
    try:
        settings = load_settings(flags, os.environ, config)
        last_name = ctx.meta.get("last_listed_name", "")
        if "model" not in flags and settings.model == DEFAULT_MODEL and _names_a_model(last_name):
            raise click.UsageError(
                f"{last_name} follows --served-model-name, so it would only be another name for "
                "the default model. Give the model first, or with --model."
            )
        secrets = read_secrets(os.environ)
        for warning in misspelt_variables(os.environ):
            click.echo(f"Warning: {warning}", err=True)

        from kvgrove.server.process import run

        run(settings, secrets)
    except StartError as error:
        raise click.ClickException(str(error)) from None


def _names_a_model(word: str) -> bool:
    return "/" in word or os.path.isfile(os.path.join(word or os.devnull, "config.json"))


class _Commands(click.Group):
    """Lists the other commands without importing them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["serve", *_OTHER_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _OTHER_COMMANDS:
            return super().get_command(ctx, cmd_name)
        module, _ = _OTHER_COMMANDS[cmd_name]
        command: click.Command = getattr(importlib.import_module(module), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [("serve", serve.get_short_help_str(limit=80))]
        rows += [(name, summary) for name, (_, summary) in _OTHER_COMMANDS.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


@click.group(
    "kvgrove",
    cls=_Commands,
    commands=[serve],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        # vLLM takes --max_model_len as well as --max-model-len.
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@click.version_option(package_name="kvgrove", message="%(prog)s %(version)s")
def main() -> None:
    """An LLM server built around a prompt cache that tenants share fairly and safely."""
