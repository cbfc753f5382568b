"""Parses and runs the code blocks of a page."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager

import click
import pytest
import yaml

from kvgrove.cli.main import main
from tests.api.calls import bearer
from tests.manual.pages import ROOT, blocks, needs_only_the_server, runnable

PARSERS = {"python": ast.parse, "toml": tomllib.loads, "yaml": yaml.safe_load}
# The server is running already. `parse_page` checks what `kvgrove serve` is given.
PRELUDE = f"""set -eu -o pipefail
curl() {{ command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }}
kvgrove() {{ [ "$1" = serve ] || {shlex.quote(sys.executable)} -m kvgrove "$@"; }}
"""


def parse_command(words):
    """Finds the command and reads its flags, without looking for the files that they name."""
    command, context = main, click.Context(main, **main.context_settings)
    while isinstance(command, click.Group):
        name, command, words = command.resolve_command(context, words)
        context = click.Context(command, context, name)
    try:
        command.parse_args(context, words)
    except click.BadParameter as error:
        on_file = isinstance(getattr(error.param, "type", None), click.Path | click.File)
        if isinstance(error, click.MissingParameter) or not on_file:
            raise


def parse_page(page):
    """Checks the syntax of every block, and the flags of every `kvgrove` command."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvgrove.server.process.run", lambda settings, secrets: None)
        patch.chdir(ROOT)
        for block in blocks(page):
            print(block.place)
            _parse_block(block)


def _parse_block(block):
    if block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text.encode(), check=True)
    elif block.language == "json":  # one value, or one a line
        json.loads("[" + re.sub(r"\n(?=\{)", ",", block.text) + "]")
    elif block.language == "text":
        for line in re.findall(r"^kvgrove ([^[\n]*)", block.text, re.MULTILINE):  # a synopsis
            parse_command(line.split())
    else:
        PARSERS[block.language](block.text)
    for program, *words in block.commands():
        if program == "kvgrove" and words[0] == "serve":
            main.main(words, standalone_mode=False)
        elif program == "kvgrove":
            parse_command(words)
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


def run_shell(script, place, **options):
    done = subprocess.run(
        ["bash", "-c", PRELUDE + script], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{place}\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def _reader(page, server, admin):
    """The variables of someone who has followed the README."""
    makes_acme = any('"name": "acme"' in block.text for block in runnable(page))
    first_key = server.wait_for_log(r"Default tenant's key: +(\S+)\n")[1]
    key = first_key if makes_acme else server.new_tenant("acme")
    body = {"model": "local", "prompt": "Some traffic to report on", "max_tokens": 1}
    admin.post("/v1/completions", json=body, headers=bearer(key)).raise_for_status()
    try:
        yield {
            **{name: text for name, text in os.environ.items() if not name.startswith("KVGROVE_")},
            "KVGROVE_URL": server.url,
            "KVGROVE_ADMIN_KEY": server.admin_key,
            "KVGROVE_DATA_DIR": str(server.log_path.with_name("data")),
            "API_KEY": key,
        }
    finally:
        server.restore(keep=("tenants/default", "keys/admin"))


def run_page(page, server, admin, folder):
    """Runs the page's unmarked blocks in order, in a folder with the example files."""
    shutil.copytree(ROOT / "configs/warmup", folder, dirs_exist_ok=True)
    names = {}
    with _reader(page, server, admin) as variables:
        for block in runnable(page):
            assert needs_only_the_server(block), block.place
            text = block.aimed_at(server.url, variables["API_KEY"])
            if block.language == "python":
                exec(compile(text, block.place, "exec"), names)
            elif block.language == "sh":
                if "$KEY_ID" in text:
                    keys = admin.get("/admin/tenants/acme/keys").json()["data"]
                    variables["KEY_ID"] = keys[0]["id"]
                run_shell(text, block.place, env=variables, cwd=folder)
            elif file := re.match(r"# (\S+\.toml)\n", text):
                (folder / file[1]).write_text(text)


def has_snippets(page):
    return any(block.language in ("sh", "python") for block in runnable(page))
