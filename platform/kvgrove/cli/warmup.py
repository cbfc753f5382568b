"""`kvgrove warmup`."""

import click
import msgspec

from kvgrove.cli.display import literal, moment, show, table
from kvgrove.cli.remote import Item, OutcomeUnknown, Remote, on_server
from kvgrove.gateway.jobs.warmup.files import read_scripts
from kvgrove.gateway.jobs.warmup.script import WarmupScript, as_json
from kvgrove.gateway.jobs.warmup.state import PromptState


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--list", "lists", is_flag=True, help="List the scripts and their states.")
@click.option("--delete", "doomed", metavar="NAME", help="Delete a script, and end its pins.")
@on_server
def warmup(
    remote: Remote, files: tuple[str, ...], lists: bool, doomed: str | None, as_json: bool
) -> None:
    """Run warmup scripts on a running server, which stores them for its later starts.

    A script takes the place of the one with its name.
    """
    if bool(files) + lists + (doomed is not None) != 1:
        raise click.UsageError("Give either FILE, --list or --delete NAME.")
    if doomed is not None:
        remote.call("DELETE", "warmup", doomed)
        show(as_json, {"deleted": doomed}, f"Deleted the warmup script {doomed!r}.")
        return
    if lists:
        scripts = remote.call("GET", "warmup")["data"]
    else:
        scripts = [_run(remote, script) for script in read_scripts(files)]
    show(as_json, scripts, _listing(scripts))


def _run(remote: Remote, script: WarmupScript) -> Item:
    """Run one script, with its progress on stderr.

    Every prompt is announced as waiting before the first one runs.
    """
    total = done = 0
    for event in remote.events("POST", "warmup", params={"stream": True}, content=as_json(script)):
        if event.get("object") == "warmup":
            return event
        if "object" not in event:
            message = _plain(event["error"]["message"])
            raise click.ClickException(f"Warmup {script.name!r} was not stored. {message}")
        prompt = msgspec.convert(event, PromptState)
        if prompt.state == "waiting":
            total += 1
            continue
        doing = f"{prompt.label()}: computing {prompt.tokens:,} tokens"
        text = doing if prompt.state == "running" else prompt.summary()
        click.echo(f"{script.name} [{done + 1}/{total}] {text}", err=True)
        if prompt.state == "warm":
            done += 1
    raise OutcomeUnknown(f"The server broke off. `--list` shows whether it has {script.name!r}.")


def _listing(scripts: list[Item]) -> str:
    rows = [["NAME", "STATE", "SOURCE", "PROMPTS", "TOKENS", "STORED"]]
    notes = []
    for script in scripts:
        name, prompts = script["name"], msgspec.convert(script["prompts"], list[PromptState])
        tokens = sum(prompt.tokens for prompt in prompts if prompt.state == "warm")
        sizes = [str(len(prompts)), f"{tokens:,}"]
        rows.append([name, script["state"], script["source"], *sizes, moment(script["created_at"])])
        notes += [_plain(f"{name} {each.summary()}") for each in prompts if each.error]
    return "\n".join([table(rows), *notes])


def _plain(text: str) -> str:
    """Text made safe for a terminal, since a template's error may quote a prompt."""
    return text if text.isprintable() else literal(text)
