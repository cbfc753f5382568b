"""What can be checked of the manual without a server."""

import os
import re

import pytest

from kvgrove.cli.main import serve
from kvgrove.gateway.insight.miss_report import ADVICE
from kvgrove.gateway.refusal import Cause
from kvgrove.models.config import known_families
from kvgrove.settings import SETTING_FIELDS, flag_name
from kvgrove_radix.policies import POLICIES
from tests.manual.pages import (
    PAGES,
    ROOT,
    anchors,
    blocks,
    column,
    inlines,
    needs_only_the_server,
    runnable,
    tokens,
)
from tests.manual.snippets import parse_page

SOURCES = ("platform", "radix", "tenants", "migrations", "benchmarks", "configs", "tests")
TEXT_SUFFIXES = (".py", ".js", ".html", ".h", ".cpp", ".toml", ".yaml", ".yml")
ROOT_FILES = ("CHANGELOG.md", "Dockerfile", "Makefile", "pyproject.toml", "setup.py")
VLLM_PAGE = "docs/reference/vllm.md"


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
    files = re.findall(rf"(?<![\w/])(?:{'|'.join(SOURCES)})/[\w/.-]*\w", " ".join(code))
    targets = [*links(page), *((file, "") for file in files)]
    assert [target for target in targets if not leads_somewhere(*target)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links("README.md")} == set()


def test_pages_that_the_source_names_exist():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*.*")]
    texts = [file.read_text() for file in files if file.suffix in TEXT_SUFFIXES]
    texts += [(ROOT / name).read_text() for name in ROOT_FILES]
    named = set(re.findall(r"(?<![\w/])(docs/[\w/-]+\.md)(?:#([\w-]+))?", " ".join(texts)))
    assert named
    assert [target for target in named if not leads_somewhere(*target)] == []


@pytest.mark.parametrize("page", PAGES)
def test_blocks_parse(page):
    parse_page(page)


@pytest.mark.parametrize("page", PAGES)
def test_a_block_that_needs_more_than_the_server_is_marked(page):
    unmarked = [block.place for block in runnable(page) if not needs_only_the_server(block)]
    assert not unmarked, "put <!-- not run: why --> on the line before"


def test_the_page_on_vllm_is_right_about_our_flags():
    ours = {flag for option in serve.params for flag in option.opts}
    flags, heading = {}, ""
    for before, token in zip(tokens(VLLM_PAGE), tokens(VLLM_PAGE)[1:], strict=False):
        if before.type == "heading_open":
            heading = token.content
        flags.setdefault(heading, set()).update(re.findall(r"`(--[a-z-]+)`", token.content))
    assert set() < flags["The same"] | flags["With a difference"] <= ours
    assert flags["Not here"]
    assert flags["Not here"] & ours == set()


def test_the_tables_of_settings_have_each_once():
    names = column("docs/reference/settings.md", None)
    flags = [name.replace("[no-]", "") for name in names if name.startswith("--")]
    assert sorted(flags) == sorted(flag_name(each.name) for each in SETTING_FIELDS)


def test_the_table_of_errors_has_every_code():
    assert sorted(column("docs/reference/errors.md", "Errors", 1)) == sorted(Cause)


def test_the_table_of_miss_reasons_has_every_cause():
    page = "docs/reference/miss-reasons.md"
    causes = [name for name in column(page, "Miss reasons", 1) if name in ADVICE]
    assert sorted(causes) == sorted(ADVICE)
    assert {reason for reason, _ in ADVICE.values()} <= set(column(page, "Miss reasons"))


@pytest.mark.parametrize("page", ["docs/guide.md", "docs/reference/cache.md"])
def test_a_table_of_policies_has_each(page):
    assert sorted(column(page, "Eviction policies")) == sorted(POLICIES)


def test_the_table_of_models_has_every_family():
    assert sorted(column("docs/reference/models.md", "Models")) == sorted(
        family.architecture for family in known_families()
    )


def test_a_chat_requests_way_is_at_most_twelve_files_that_exist():
    files = column("docs/architecture.md", "A chat request, file by file", 1)
    assert 0 < len(set(files)) == len(files) <= 12
    assert [file for file in files if not (ROOT / file).is_file()] == []
