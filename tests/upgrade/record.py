"""Records what a release stores, and what it answers about it, as fixtures for later releases.

Run it from this checkout with a Python that has the release installed:

    RELEASE/.venv/bin/python -m tests.upgrade.record tests/upgrade/releases/COMMIT

It uses only the public routes and commands.
"""

import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx

from tests.api.calls import GREEDY, bearer, chat, complete, ok, token_ids
from tests.postgres import find_programs, running
from tests.serving import ADMIN_KEY, PATIENCE_SECONDS, serve, wait_until
from tests.tiny import make_model

FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 8192)
SIGNUP = {
    "name": "acme",
    "plan": "pro",
    "monthly_token_budget": 50_000,
    "end_user_quota": {"monthly_token_budget": 300},
    "metadata": {"region": "Zürich", "seats": [1, 2]},
    "weight": 3,
    "cache_reserved_tokens": 1024,
}
SIGNUP_HEADERS = {"Idempotency-Key": "signup-acme"}
SPENT_END_USER = "end-user-1"
PUBLISHED_SYSTEM = "Answer each question with one short sentence. " * 4
TENANT_SYSTEM = "You answer in French, and you never guess. " * 4
TENANTS_FILE = """
[plans.free]
requests_per_minute = 20
monthly_token_budget = 1_000_000

[tenants.globex]
plan = "free"
requests_per_minute = "unlimited"
on_image = "placeholder"
cache_max_pinned_tokens = 512
end_user_quota.tokens_per_minute = 5000
"""
WARMUP_FILE = f"""
name = "support"

[[prompts]]
publish = true
pin = true
system = "{PUBLISHED_SYSTEM}"

[[prompts]]
tenants = ["globex"]
messages = [{{ role = "user", content = "Hello" }}, {{ role = "assistant", content = "Hi" }}]
"""


def client(server, key):
    return httpx.Client(base_url=server.url, headers=bearer(key), timeout=PATIENCE_SECONDS)


def kvgrove(*arguments, env=None):
    """Run a command that must succeed, and return what it printed."""
    command = [sys.executable, "-m", "kvgrove", *map(str, arguments)]
    environment = {"KVGROVE_ADMIN_KEY": ADMIN_KEY, **(env or {})}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def body_of(reply):
    assert reply.is_success, reply.text
    return reply.json() if reply.content else None


def wait_until_warm(http):
    """A tenant's own warmups may still be running when its server is ready."""

    def states():
        return {each["state"] for each in ok(http.get("/v1/warmup"))["data"]}

    wait_until(lambda: states() == {"warm"}, "the tenant's warmups")


def provision(server, files):
    """Store one of each kind of setting and key. Returns the keys by their role."""
    with client(server, ADMIN_KEY) as admin:

        def post(path, **fields):
            return body_of(admin.post(path, json=fields))

        prices = {"input_price": 0.125, "output_price": 2, "cached_token_discount": 0.5}
        post("/admin/plans", name="pro", tokens_per_minute=900_000, **prices)
        signup = body_of(admin.post("/admin/tenants", json=SIGNUP, headers=SIGNUP_HEADERS))
        keys = {"acme": signup["api_key"]}
        acme_keys = "/admin/tenants/acme/keys"
        limited = post(acme_keys, name="ci", quota={"monthly_token_budget": 2000})
        keys["in its grace period"] = limited["api_key"]
        rotated = post(f"{acme_keys}/{limited['id']}/rotate", grace_seconds=86400)
        keys["rotated"] = rotated["api_key"]
        revoked = post(acme_keys, name="leaked")
        keys["revoked"] = revoked["api_key"]
        body_of(admin.delete(f"{acme_keys}/{revoked['id']}"))
        keys["suspended"] = post("/admin/tenants", name="initech", suspended=True)["api_key"]
        keys["deleted"] = post("/admin/tenants", name="hooli")["api_key"]
        with client(server, keys["deleted"]) as hooli:
            ok(complete(hooli))
        body_of(admin.delete("/admin/tenants/hooli"))
        keys["reader"] = post("/admin/keys", name="reader", scopes=["read"])["api_key"]
        body_of(admin.patch("/admin/cache", json={"policy": "adaptive", "session_branches": 7}))
    kvgrove("tenant", "apply", files / "tenants.toml", "--url", server.url)
    kvgrove("warmup", files / "warmup.toml", "--url", server.url)
    return keys


def send_traffic(server, keys):
    """Returns the id of a stored response that continues another."""
    with client(server, keys["acme"]) as acme, client(server, keys["rotated"]) as limited:
        script = {"name": "agent", "prompts": [{"system": TENANT_SYSTEM, "pin": True}]}
        body_of(acme.post("/v1/warmup", json=script))
        for _ in range(2):
            ok(complete(limited, token_ids(100)))
        ok(complete(acme, token_ids(290, seed=1), user=SPENT_END_USER))
        ok(acme.delete("/v1/cache"))
        acme.headers["x-session-id"] = "session-1"
        ok(chat(acme, n=2))
        request = {"model": GREEDY["model"], "temperature": 0, "max_output_tokens": 16}
        first = ok(acme.post("/v1/responses", json={**request, "input": "My name is Ada."}))
        request |= {"input": "Who am I?", "previous_response_id": first["id"]}
        return ok(acme.post("/v1/responses", json=request))["id"]


def answers(server, keys, response_id):
    """What the routes that read stored data return."""
    admin_paths = [
        *("/admin/tenants", "/admin/plans", "/admin/keys", "/admin/tenants/acme/keys"),
        *("/admin/audit", "/admin/cache/versions", "/admin/warmup", "/admin/usage/requests"),
        "/admin/usage?group_by=tenant,key,day,outcome",
    ]
    tenant_paths = [f"/v1/responses/{response_id}", f"/v1/responses/{response_id}/input_items"]
    with client(server, keys["reader"]) as admin, client(server, keys["acme"]) as acme:
        found = {path: ok(admin.get(path)) for path in admin_paths}
        found |= {path: ok(acme.get(path)) for path in tenant_paths}
        found["tenant's warmups"] = [each["name"] for each in ok(acme.get("/v1/warmup"))["data"]]
    with client(server, keys["rotated"]) as limited:
        limits = ok(limited.get("/v1/usage"))["limits"]
    found["remaining budgets"] = {
        scope: each["monthly_token_budget"]["remaining"] for scope, each in limits.items()
    }
    # The rows of warmups that the start has just run again are not stored data.
    for path in admin_paths[-2:]:
        rows = found[path]["data"]
        found[path] = [row for row in rows if row["tenant_name"] != "/operator"]
    for row in found["/admin/usage/requests"]:
        del row["cursor"]
    return found


def record(model, work, output, name, flags, outage, export):
    """Fill one database, and stop its server during an outage, so that usage is left unwritten."""
    with serve(model, work, *FLAGS, *flags) as server:
        keys = provision(server, output)
        response_id = send_traffic(server, keys)
        with client(server, ADMIN_KEY) as admin:
            (output / "trace.jsonl").write_text(admin.get("/admin/cache/trace").text)
            ok(admin.get("/admin/usage"))  # waits until all usage so far is stored
        with outage(), client(server, keys["acme"]) as acme:
            unwritten_id = complete(acme, token_ids(50, seed=2)).headers["x-request-id"]
            server.process.terminate()
            server.process.wait()
    folder = shutil.copytree(work / "data", output / name, ignore=shutil.ignore_patterns("*.db*"))
    export(folder)
    with serve(model, work, *FLAGS, *flags) as server:
        expected = {
            "recorded_at": time.time(),
            "keys": keys,
            "response_id": response_id,
            "unwritten_request_id": unwritten_id,
            "answers": answers(server, keys, response_id),
        }
    (output / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")


def save_compressed(path, data):
    path.write_bytes(gzip.compress(data, mtime=0))


def record_sqlite(model, work, output):
    database = work / "data/kvgrove.db"

    def locked():
        connection = sqlite3.connect(database)
        connection.execute("BEGIN IMMEDIATE")
        return closing(connection)

    def export(folder):
        save_compressed(folder / "kvgrove.db.gz", database.read_bytes())
        kvgrove("db", "backup", work / "backup.db", "--data-dir", work / "data")
        save_compressed(output / "backup.db.gz", (work / "backup.db").read_bytes())

    record(model, work, output, "sqlite", (), locked, export)


def record_postgresql(model, work, output):
    with running(find_programs()) as postgres:
        url = postgres.new_database()

        def export(folder):
            dump = postgres.run("pg_dump", "--no-owner", url)
            lines = dump.splitlines(keepends=True)
            # Only the psql of a recent minor release knows these two commands.
            lines = [line for line in lines if not line.startswith(("\\restrict", "\\unrestrict"))]
            save_compressed(output / "postgresql.sql.gz", "".join(lines).encode())

        flags = ("--database-url", url)
        record(model, work, output, "postgresql", flags, postgres.stopped, export)


def main(output):
    output.mkdir(parents=True)
    (output / "tenants.toml").write_text(TENANTS_FILE.lstrip())
    (output / "warmup.toml").write_text(WARMUP_FILE.lstrip())
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model(Path(scratch, "model"))
        for record_one in (record_sqlite, record_postgresql):
            record_one(model, Path(tempfile.mkdtemp(dir=scratch)), output)
    replay = kvgrove("simulate", output / "trace.jsonl", "--policy", "lru", "--json")
    (output / "trace-replay.json").write_text(replay)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
