"""What can be checked of the manual without a server."""

import ast
import json
import os
import re
import subprocess
import tomllib

import click
import pytest
import yaml

from kvgrove.cli.main import main, serve
from tests.manual.pages import (
    PAGES,
    ROOT,
    anchors,
    blocks,
    inlines,
    needs_only_the_server,
    runnable,
    tokens,
)

SOURCES = ("platform", "radix", "tenants", "migrations", "configs", "tests")
PARSERS = {"python": ast.parse, "toml": tomllib.loads, "yaml": yaml.safe_load}


def links(page):
    found = [each.attrs["href"] for each in inlines(page, "link_open")]
    found += [each.attrs["src"] for each in inlines(page, "image")]
    for link in found:
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield os.path.normpath(f"{page}/../{path}") if path else page, anchor


def leads_somewhere(path, anchor):
    return (ROOT / path).exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    code = [each.content for each in inlines(page, "code_inline")]
    code += [block.text for block in blocks(page)]
    files = re.findall(r"(?<![\w/])(?:tests|configs)/[\w/.-]*\w", " ".join(code))
    targets = [*links(page), *((file, "") for file in files)]
    assert [target for target in targets if not leads_somewhere(*target)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links("README.md")} == set()


def test_pages_that_the_source_names_exist():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*.*")]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".js", ".toml", ".yaml")]
    named = set(re.findall(r"(docs/[\w-]+\.md)(?:#([\w-]+))?", " ".join(texts)))
    assert named
    assert [target for target in named if not leads_somewhere(*target)] == []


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


@pytest.mark.parametrize("page", PAGES)
def test_blocks_parse(page, monkeypatch):
    monkeypatch.setattr("kvgrove.server.process.run", lambda settings, secrets: None)
    monkeypatch.chdir(ROOT)
    makefile = (ROOT / "Makefile").read_text()
    for block in blocks(page):
        print(block.place)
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
                assert f"\n{words[0]}:" in makefile


@pytest.mark.parametrize("page", PAGES)
def test_a_block_that_needs_more_than_the_server_is_marked(page):
    unmarked = [block.place for block in runnable(page) if not needs_only_the_server(block)]
    assert not unmarked, "put <!-- not run: why --> on the line before"


def test_the_page_on_vllm_is_right_about_our_flags():
    ours = {flag for option in serve.params for flag in option.opts}
    flags, heading = {}, ""
    for before, token in zip(tokens("docs/vllm.md"), tokens("docs/vllm.md")[1:], strict=False):
        if before.type == "heading_open":
            heading = token.content
        flags.setdefault(heading, set()).update(re.findall(r"`(--[a-z-]+)`", token.content))
    assert set() < flags["The same"] | flags["With a difference"] <= ours
    assert flags["Not here"]
    assert flags["Not here"] & ours == set()
