"""Every snippet of the last release's manual still works."""

import subprocess

import pytest

from tests.manual.pages import FRAMEWORKS, PAGES, blocks, git
from tests.manual.snippets import has_snippets, parse_page, run_page

pytestmark = pytest.mark.acceptance

RELEASE = "2142c19"

try:
    paths = git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split()
except (OSError, subprocess.CalledProcessError):
    pytest.skip(f"NOT CHECKED: git cannot read the release {RELEASE}.", allow_module_level=True)

RELEASED = [f"{RELEASE}:{path}" for path in paths if path.endswith(".md")]


@pytest.mark.parametrize("page", RELEASED)
def test_a_released_pages_commands_parse(page):
    parse_page(page)


@pytest.mark.parametrize("page", list(filter(has_snippets, RELEASED)))
def test_a_released_page_runs(page, server, admin, tmp_path):
    run_page(page, server, admin, tmp_path)


def test_the_released_framework_examples_are_among_those_that_test_frameworks_runs():
    def examples(pages):
        return {block.text for page in pages for block in blocks(page) if block.mark == FRAMEWORKS}

    assert set() < examples(RELEASED) <= examples(PAGES)
