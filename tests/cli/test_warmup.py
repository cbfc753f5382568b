import json
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests.api.calls import bearer, cached_tokens, chat, error_of, ok
from tests.serving import PATIENCE_SECONDS, launch, serve, wait_until

EXAMPLE = Path(__file__).parents[2] / "configs" / "warmup.toml"
QUESTION = {"role": "user", "content": "Hi"}


def script(name, system, **fields):
    return {"name": name, "prompts": [{"system": system, **fields}]}


def client(server, key=None):
    return httpx.Client(base_url=server.url, headers=bearer(key or server.admin_key), timeout=120)


def test_the_command_runs_lists_and_deletes(admin, api, tmp_path):
    api.post("tenants", json={"name": "acme"}).raise_for_status()
    file = tmp_path / "agent.toml"
    prompt = '[[prompts]]\ntenants = ["acme"]\npin = true\nsystem = "{}"\n'
    file.write_text(prompt.format("One") + prompt.format("Two"))
    result = admin("warmup", file, "--json")
    (stored,) = json.loads(result.stdout)
    tokens = stored["prompts"][1]["tokens"]
    assert f"agent [2/2] prompts[1] for 'acme': computing {tokens} tokens" in result.stderr

    file.write_text(prompt.format("q" * 700))
    assert "not stored. prompts[0] for 'acme': Pinning" in admin("warmup", file, status=1).stderr
    assert admin("warmup", "--list").stdout.split()[6:10] == ["agent", "warm", "stored", "2"]
    admin("warmup", "--delete", "agent")
    assert "no warmup script" in admin("warmup", "--delete", "agent", status=1).stderr
    assert "Give either" in admin("warmup", status=2).stderr


def test_a_new_server_runs_what_is_stored_and_follows_the_first(tiny_model, tmp_path):
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", "4096"]
    with serve(tiny_model, tmp_path, *flags) as first, client(first) as admin:
        key, texts = first.new_tenant("acme"), {"given": "A secret policy", "own": "Z, our own"}
        ok(
            admin.post(
                "/admin/warmup", json=script("given", texts["given"], tenants=["acme"], pin=True)
            )
        )
        ok(admin.post("/v1/warmup", json=script("own", texts["own"]), headers=bearer(key)))
        for name, system in (("damaged", "Hello"), ("long", "q" * 2500)):
            ok(admin.post("/admin/warmup", json=script(name, system, tenants=["acme"])))
        path = tmp_path / "data" / "kvgrove.db"
        with closing(sqlite3.connect(path, timeout=PATIENCE_SECONDS)) as database, database:
            database.execute("UPDATE warmups SET sealed = x'0102' WHERE name = 'damaged'")
            assert "secret" not in repr(database.execute("SELECT * FROM warmups").fetchall())

        flags += ["--max-model-len", "2048", "--warmup", EXAMPLE]
        with (
            serve(tiny_model, tmp_path, *flags) as second,
            client(second) as other,
            client(second, key) as http,
        ):

            def states():
                return {each["name"]: each for each in ok(other.get("/admin/warmup"))["data"]}

            def first_hit(name):
                messages = [{"role": "system", "content": texts[name]}, QUESTION]
                return cached_tokens(chat(http, messages=messages))

            def pinned_tokens():
                return ok(other.get("/admin/cache"))["tenants"]["acme"]["pinned_tokens"]

            found = states()
            assert first_hit("given") == found["given"]["prompts"][0]["tokens"]
            assert pinned_tokens() > 0
            wait_until(lambda: ok(http.get("/v1/warmup/own"))["state"] == "warm", "the tenant's")
            assert first_hit("own") == ok(http.get("/v1/warmup/own"))["prompts"][0]["tokens"]
            for name, reason in (("damaged", "is damaged"), ("long", "length is 2048")):
                assert found[name]["state"] == "failed"
                assert reason in found[name]["prompts"][0]["error"]
                assert reason in second.log().partition("Ready at")[0]

            assert [each["state"] for each in found["support"]["prompts"]] == ["warm", "waiting"]
            assert "--warmup" in error_of(other.delete("/admin/warmup/support"), 409)["message"]
            first.new_tenant("default")
            admin.delete("/admin/warmup/given").raise_for_status()
            wait_until(lambda: states()["support"]["prompts"][1]["state"] == "warm", "its tenant")
            wait_until(lambda: not pinned_tokens(), "the pin's end")

            ok(admin.post("/admin/warmup", json=script("support", "Hello", publish=True)))
            wait_until(lambda: states()["support"]["source"] == "stored", "the stored one")
            admin.delete("/admin/warmup/support").raise_for_status()
            wait_until(lambda: states()["support"]["source"] == "file", "the file's")
            assert "Traceback" not in first.log() + second.log()


@pytest.mark.parametrize(
    ("line", "reason", "loads"),
    [
        ('messages = [{role = "robot", content = "x"}]', "`messages[0].role`", False),
        pytest.param(
            f'pin = true\nsystem = "{"q" * 700}"',
            "room for 512",
            True,
            marks=pytest.mark.acceptance,
        ),
    ],
    ids=["role", "pin"],
)
def test_a_faulty_file_stops_the_start(tiny_model, tmp_path, line, reason, loads):
    (tmp_path / "bad.toml").write_text(f"[[prompts]]\npublish = true\n{line}")
    with launch(tiny_model, tmp_path, "--warmup", "bad.toml", "--kv-cache-tokens", "1K") as server:
        assert server.process.wait(240) == 1
        log = server.log()
    assert reason in log.partition("Error: Warmup 'bad' prompts[0]: ")[2]
    assert ("Loading" in log, "Ready at" in log) == (loads, False)
