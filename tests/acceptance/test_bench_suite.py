"""`make bench` from end to end, at full size on a tiny model, with a scripted peer."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.suite.rows import ROWS
from tests.bench.scripted_server import COMMAND
from tests.tiny import make_model

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]


def test_rows_are_merged_into_one_page_with_every_target_judged(tmp_path):
    model, out = make_model(tmp_path / "tiny", max_position_embeddings=8192), tmp_path / "out"
    peers = tmp_path / "peers.toml"
    command = f"command = {json.dumps(COMMAND)}"
    small = (f"[{kind}]\n{command}\n{kind} = true\nrows = ['cold']" for kind in ("int8", "int4"))
    peers.write_text("\n".join((f"[plain]\n{command}", *small)))

    def run(*flags):
        flags = ["--model", model, "--out", out, "--repeats", 1, *flags]
        subprocess.run([sys.executable, "-m", "benchmarks.suite", *map(str, flags)], check=True)
        return json.loads((out / "performance.json").read_text())

    first = run("fair")
    assert "not measured" in (out / "performance.md").read_text()
    result = run("--resume", "--peers", peers)
    assert list(result) == list(ROWS)
    assert result["fair"] == first["fair"]

    page = (out / "performance.md").read_text()
    assert not any(text in page for text in ("not measured", "-bit peer", str(tmp_path)))
    for plot in ("performance-peers.svg", "performance-load.svg"):
        assert plot in page
        assert "kvgrove" in "".join(ElementTree.parse(out / plot).getroot().itertext())
    cached, uncached, _ = result["chat"]["figures"]["chat"].values()
    assert cached["computed_tokens"] < uncached["computed_tokens"] == uncached["prompt_tokens"]
