"""`kvgrove tenant apply` against a real server."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "configs" / "tenants.toml"


@pytest.fixture
def apply(admin):
    def run(text, *flags, **options):
        Path("tenants.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return admin("tenant", "apply", "tenants.toml", *flags, **options)

    return run


def own_values(api, kind="tenants"):
    return {each["name"]: each["own"] for each in api.get(kind).json()["data"]}


def keys_in(text):
    return re.findall(r"Key \(shown once\): (\S+)", text)


def test_the_example_is_previewed_then_applied_and_then_changes_nothing(admin, api, status_with):
    preview = admin("tenant", "apply", EXAMPLE, "--dry-run").stdout
    assert "create tenant example.com" in preview
    assert preview.endswith("4 changes would be made.\n")
    assert own_values(api) == own_values(api, "plans") == {}

    keys = keys_in(admin("tenant", "apply", EXAMPLE).stdout)
    assert [status_with(key) for key in keys] == [200, 200]
    acme = api.get("tenants/acme").json()
    assert (acme["requests_per_minute"], acme["tokens_per_minute"]) == (600, None)
    assert acme["end_user_quota"]["requests_per_minute"] == 30
    assert admin("tenant", "apply", EXAMPLE, "--prune").stdout == "No changes made.\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_reads_alike_as_windows_saves_it(admin, apply, encoding):
    admin("tenant", "apply", EXAMPLE)
    text = EXAMPLE.read_text("utf-8").replace("\n", " \r\n\r\n").replace(" = ", " =\t")
    assert apply(text.encode(encoding), "--prune").stdout == "No changes made.\n"


def test_a_value_that_leaves_the_file_is_given_up_but_a_suspension_stays(admin, api, apply):
    apply("[plans.p]\n[tenants.a]\nplan = 'p'\ntokens_per_minute = 5\nmetadata.paid = 1")
    admin("tenant", "suspend", "a")
    text = "[tenants.a]\nmetadata = {paid = true}"
    said = apply(text).stdout
    assert "tokens_per_minute: 5 -> null" in said
    assert 'metadata: {"paid": 1} -> {"paid": true}' in said
    assert own_values(api) == {"a": {"metadata": {"paid": True}, "suspended": True}}
    assert api.get("tenants/a").json()["plan"] is None
    apply("[tenants.a]\nsuspended = false\nmetadata.since = 2026-01-31")
    assert own_values(api) == {"a": {"metadata": {"since": "2026-01-31"}, "suspended": False}}


def test_only_prune_deletes(api, apply):
    apply("[plans.old]\n[tenants.stays]\nplan = 'old'\n[tenants.goes]\nplan = 'old'")
    text = "[plans.new]\n[tenants.stays]\nplan = 'new'"
    assert "would delete them all" in apply("", "--prune", status=1).stderr
    refused = apply("[tenants.stays]\nplan = 'old'", "--prune", status=1)
    assert "--prune would delete it" in refused.stderr
    apply(text)
    apply(text, "--prune", "--dry-run")
    assert set(own_values(api)) == {"stays", "goes"}
    changes = map(json.loads, apply(text, "--prune", "--json").stdout.splitlines())
    assert [(each["action"], each["name"]) for each in changes] == [
        ("delete", "goes"),
        ("delete", "old"),
    ]
    assert (set(own_values(api)), set(own_values(api, "plans"))) == ({"stays"}, {"new"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[tenants.b]\ntoken_per_minute = 1",
            "`token_per_minute` is not a field. The nearest is `tokens_per_minute`",
        ),
        (
            "[tenants.b.end_user_quota]\nRequests-Per-Minute = 1",
            "The nearest is `requests_per_minute`",
        ),
        ("[tenant.b]", "The nearest is `tenants`"),
        ("[tenants.b]\nplan = 'Free'", "The nearest is `free`"),
        ("[tenants.example.com]", "needs quotes"),
        ("[tenants]\nplan = 'free'", "under a heading"),
        ("[tenants.'a/b']", "cannot be a `name`"),
        ("[tenants.b]\nrequests_per_minute = 1.000", "got `float`"),
        ("[tenants.b]\nsuspended = 'no'", "Expected `bool | null`, got `str`"),
        ("[tenants.b]\nmetadata.x = nan", "JSON cannot hold it"),
        (f"[tenants.b]\nmetadata.x = '{'x' * 20000}'", "the limit is"),
        (f"[tenants.b]\nmetadata{'.x' * 3000} = 1", "more than 32 parts"),
        (f"[tenants.b]\nmetadata{'.x' * 20} = 1", "nested"),
        ("[tenants.b]\ntokens_per_minute = '60'", "Expected one of `int`, 'unlimited'"),
        ("[plans.b]\nplan = 'free'", "`plan` is not a field"),
        ("[tenants.a]", "not valid TOML"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_anywhere_is_named_and_nothing_changes(api, apply, text, message):
    assert message in apply(f"[plans.free]\n[tenants.a]\n{text}", status=1).stderr
    assert own_values(api) == own_values(api, "plans") == {}


def test_every_mistake_is_reported_at_once(apply):
    said = apply("[[tenants]]\nname = 'a'\n[plans.p]\nsuspend = true", status=1).stderr
    assert "headed [tenants.NAME]" in said
    assert "The nearest is `suspended`" in said


@contextmanager
def unreliable_proxy(api, fates):
    """Each POST meets the next fate: "pass", "refuse", or "lose" the reply once it has acted."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            fate = fates.pop(0) if self.command == "POST" else "pass"
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, content = 502, b"<html>"
            if fate != "refuse":
                path = self.path.removeprefix("/admin/")
                reply = api.request(self.command, path, content=body, headers=dict(self.headers))
                status, content = reply.status_code, reply.content
            if fate != "lose":
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = relay

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_a_new_key_survives_a_lost_reply_and_a_later_failure(api, apply, status_with):
    text = "[tenants.a]\n[tenants.b]"
    with unreliable_proxy(api, ["lose", "pass", "refuse", "refuse", "refuse"]) as url:
        failed = apply(text, "--url", url, status=1)
    assert "1 of 2 changes were made" in failed.stderr
    keys = keys_in(failed.stdout) + keys_in(apply(text).stdout)
    assert [status_with(key) for key in keys] == [200, 200]


def test_a_new_key_survives_a_closed_pipe(admin, api, status_with):
    Path("tenants.toml").write_text("[tenants.a]\n[tenants.b]")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "kvgrove", "tenant", "apply", "tenants.toml"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert result.returncode != 0
    assert [status_with(key) for key in keys_in(result.stderr)] == [200]
    assert set(own_values(api)) == {"a"}


def test_reserves_move_in_any_order_and_are_checked_before_any_change(api, apply):
    def reserves(**tokens):
        return "".join(f"[tenants.{k}]\ncache_reserved_tokens = {v}\n" for k, v in tokens.items())

    apply(reserves(a=100, b=900))
    apply(reserves(a=900, b=100))
    refused = apply("[plans.p]\n" + reserves(c=25), status=1).stderr
    assert "add up to 1025 over all tenants, from 1000 now, and the KV pool holds 1024" in refused
    assert "more than its" in apply(reserves(a=9) + "cache_max_tokens = 8", status=1).stderr
    apply(reserves(c=1024) + 'isolation = "dedicated"', "--dry-run")
    assert (set(own_values(api)), own_values(api, "plans")) == ({"a", "b"}, {})
    apply(reserves(c=1024), "--prune")
    assert own_values(api) == {"c": {"cache_reserved_tokens": 1024}}
