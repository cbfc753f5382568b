import json
from collections import Counter

import pytest
from click.testing import CliRunner

from kvgrove.bench import sessions
from kvgrove.bench.cli import bench
from kvgrove_radix.tree.tokens import as_tokens, common_tokens
from tests.bench.scripted_server import scripted_server

SMALL = ["--sessions", 3, "--requests", 4, "--speedup", 100_000]


def run(*flags):
    return CliRunner().invoke(bench, ["sessions", *map(str, flags)], catch_exceptions=False)


def recording(*requests):
    fields = ("blocks", "output_tokens", "think_seconds")
    return json.dumps({"requests": [dict(zip(fields, each, strict=True)) for each in requests]})


def completions(caches):
    """A server with an unbounded cache, or with none."""
    seen = [b""]

    def script(body):
        prompt, tokens = body["prompt"], body["max_tokens"]
        cached_tokens = max(common_tokens(as_tokens(prompt[:-1]).tobytes(), s) for s in seen)
        seen.append(as_tokens(prompt).tobytes() if caches else b"")
        usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        texts = [{"text": "a"}] * (tokens - 1) + [{"text": "a", "finish_reason": "length"}]
        return [*({"choices": [each]} for each in texts), {"choices": [], "usage": usage}]

    return script


def test_amplification_is_one_with_an_unbounded_cache_and_about_the_turns_with_none():
    with scripted_server(completions(True)) as a, scripted_server(completions(False)) as b:
        targets = ["--target", f"all={a.url}", "--target", f"none={b.url}"]
        keys = ["--api-key", "x", "--api-key", "y", "--session-tenants", 2]
        result = run(*SMALL, *targets, *keys, "--seed", 1, "--json")
    summary = json.loads(result.stdout)["scenarios"]["sessions"]
    cached, uncached = summary["figures"].values()
    assert cached["prefill_amplification"] == pytest.approx(1, abs=0.002)
    assert 3.5 < uncached["prefill_amplification"] < 4
    assert (cached["requests"], cached["output_chunks"]) == (12, cached["output_tokens"])
    assert 0 < cached["mean_session_seconds"] <= cached["seconds"]
    assert cached["working_set_tokens"] == int(run(*SMALL, "--working-set").stdout)
    assert summary["ratios"]["turns_per_second"]["peer"] == "none"
    assert sorted(map(str, a.chats())) == sorted(map(str, b.chats()))
    assert Counter(key for key, _ in a.chats()[1:]) == {"x": 8, "y": 4}


def test_a_recording_is_shrunk_and_keeps_what_its_prompts_share(tmp_path):
    fits = recording(([[1, 1000]], 130, 7), ([[1, 900], [2001, 2200]], 9000, 500))
    too_small = recording(([[1, 799]], 1, 0), ([[1, 900]], 1, 0))
    too_short = recording(([[1, 900]], 1, None))
    (tmp_path / "sessions.jsonl").write_text("\n".join([too_small, fits, "", too_short]))
    shape = sessions.Shape(sessions=1, requests=2)
    script = sessions.script(sessions.choose(tmp_path, shape), shape, "seed")
    sizes = [(t.pause_seconds, len(t.request.prompt), t.request.output_tokens) for t in script[0]]
    assert sizes == [(0, 1000, 6), (120 / 250, 1100, 32)]
    assert sessions.least_computed_tokens(script) == 1200
    assert sessions.working_set_tokens(script) == 1050
    flags = ["--traces", tmp_path, "--requests", 2, "--working-set"]
    assert run(*flags, "--sessions", 1, "--shrink", 16).stdout == "4200\n"
    assert "--traces has 1 sessions whose first 2 requests" in run(*flags).stderr


@pytest.mark.parametrize("text", [b"{", b'{"requests": [{}]}', b"\xff"])
def test_a_file_that_holds_no_sessions_is_named(tmp_path, text):
    (path := tmp_path / "traces").write_bytes(text)
    assert f"Line 1 of {path} is not a session" in run("--traces", path).stderr
