"""Reads the manual as a Markdown renderer does. docs/contributing.md explains the marks."""

import functools
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
# Their commands take minutes, and most need a second server.
NOT_RUN = {"benchmarks.md", "performance.md"}
ADDRESS = re.compile(r"(http://)?(127\.0\.0\.1|localhost):8000")
FRAMEWORKS = "needs the frameworks"


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    mark: str  # the comment on the line before it

    def commands(self):
        """The words of each command of a shell block, without variables set in front of it."""
        if self.language != "sh":
            return
        for line in self.text.replace("\\\n", " ").splitlines():
            for part in re.split(r" (?:&&|\|) ", line):
                words = shlex.split(part, comments=True)
                while words and re.match(r"\w+=", words[0]):
                    del words[0]
                if words:
                    yield words

    def aimed_at(self, url, key):
        return ADDRESS.sub(url, self.text).replace("kvg-…", key)


def git(*words):
    return subprocess.check_output(["git", *words], cwd=ROOT, text=True, stderr=subprocess.PIPE)


@functools.cache
def tokens(page):
    """`page` is a path from the root. `COMMIT:PATH` is that page as it was at a commit."""
    text = git("show", page) if ":" in page else (ROOT / page).read_text()
    return MarkdownIt().enable("table").parse(text)


def inlines(page, kind):
    return [each for token in tokens(page) for each in token.children or () if each.type == kind]


def blocks(page):
    found, mark = [], ""
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            language, text = token.info or "text", token.content
            if language == "console":  # what does not follow a prompt is output
                typed = re.findall(r"^\$ ((?:.*\\\n)*.*\n)", text, re.MULTILINE)
                language, text = "sh", "".join(typed)
            found.append(Block(f"{page}:{token.map[0] + 1}", language, text, mark))
        comment = re.fullmatch(rf"<!-- (not run: .+|{FRAMEWORKS}) -->\n", token.content)
        mark = comment[1] if comment else ""
    return found


def runnable(page):
    if Path(page).name in NOT_RUN:
        return []
    return [block for block in blocks(page) if not block.mark]


def column(page, heading, index=0):
    """The code spans in one column of the tables under a heading, or under any for None."""
    found, under, cell = [], "", None
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if before.type == "heading_open":
            under = token.content
        elif token.type == "tr_open":
            cell = -1
        elif before.type == "td_open":
            cell += 1
            if cell == index and heading in (under, None):
                found += [each.content for each in token.children if each.type == "code_inline"]
    return found


def needs_only_the_server(block):
    def is_local(program, *words):
        if program == "curl":
            return any(map(ADDRESS.match, words))
        if program == "kvgrove":
            return words[0] not in ("bench", "demo", "plan")
        return program == "export"

    return all(is_local(*words) for words in block.commands())


def anchors(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    found = set()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(each.content for each in heading.children).lower()
            slug = re.sub(r"[^\w -]", "", text).replace(" ", "-")
            numbered = (f"{slug}-{n}" if n else slug for n in range(len(found) + 1))
            found.add(next(each for each in numbered if each not in found))
    return found
