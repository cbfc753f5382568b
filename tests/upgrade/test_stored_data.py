"""What each release stored opens whole. `record.py` made the fixtures with that release's code."""

import gzip
import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.api.calls import HELLO, cached_tokens, chat, complete, error_of, ok, token_ids
from tests.serving import ADMIN_KEY, serve
from tests.upgrade import record
from tests.upgrade.record import client, kvgrove

HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=sorted(HERE.glob("releases/*")), ids=lambda path: path.name)
def release(request):
    return request.param


def unpack(source, target):
    target.write_bytes(gzip.decompress(source.read_bytes()))
    return target


@pytest.fixture(scope="module", params=["sqlite", "backup", "postgresql"])
def upgraded(request, release, tiny_model, tmp_path_factory):
    """This release's server on the stored data, with its clock set to the time of recording."""
    work = tmp_path_factory.mktemp("upgraded")
    kind = "postgresql" if request.param == "postgresql" else "sqlite"
    expected = json.loads((release / f"{kind}.json").read_text())
    data = shutil.copytree(release / kind, work / "data", ignore=shutil.ignore_patterns("*.gz"))
    (data / "master.key").chmod(0o600)
    env = {
        "PYTHONPATH": str(HERE / "clock_site"),
        "TEST_CLOCK_OFFSET_SECONDS": str(expected["recorded_at"] - time.time()),
    }
    flags = record.FLAGS
    if request.param == "sqlite":
        unpack(release / "sqlite/kvgrove.db.gz", data / "kvgrove.db")
    elif request.param == "backup":
        backup = unpack(release / "backup.db.gz", work / "backup.db")
        kvgrove("db", "restore", backup, "--data-dir", data, env=env)
    else:
        postgres = request.getfixturevalue("postgres")
        url = postgres.new_database()
        dump = unpack(release / "postgresql.sql.gz", work / "dump.sql")
        postgres.run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", dump, url)
        flags += ("--database-url", url)
    with serve(tiny_model, work, *flags, env=env) as server, ExitStack() as stack:
        keys = {**expected["keys"], "admin": ADMIN_KEY}
        yield SimpleNamespace(
            server=server,
            expected=expected,
            # Read before any test adds to the usage.
            answers=record.answers(server, keys, expected["response_id"]),
            http={role: stack.enter_context(client(server, key)) for role, key in keys.items()},
        )
        assert "Traceback" not in server.log()


def without_new_fields(found, expected):
    """`found`, less the fields of its objects that `expected` does not have."""
    if isinstance(found, dict) and isinstance(expected, dict):
        common = found.keys() & expected.keys()
        return {name: without_new_fields(found[name], expected[name]) for name in common}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return [without_new_fields(*pair) for pair in zip(found, expected, strict=True)]
    return found


def test_every_stored_value_reads_as_it_did(upgraded):
    expected = upgraded.expected["answers"]
    assert without_new_fields(upgraded.answers, expected) == expected


def test_unwritten_usage_is_billed_once(upgraded):
    billed = [row["request_id"] for row in upgraded.answers["/admin/usage/requests"]]
    assert billed.count(upgraded.expected["unwritten_request_id"]) == 1


def test_each_key_has_the_access_that_it_had(upgraded):
    for role in ("acme", "rotated", "in its grace period"):
        ok(complete(upgraded.http[role]))
    for role, status in [("revoked", 401), ("deleted", 401), ("suspended", 403)]:
        error_of(complete(upgraded.http[role]), status)
    error_of(upgraded.http["reader"].post("/admin/tenants", json={"name": "new"}), 403)


def test_a_stored_key_has_every_scope(upgraded):
    keys = ok(upgraded.http["admin"].get(f"/admin/tenants/{record.SIGNUP['name']}/keys"))["data"]
    assert {tuple(key["scopes"]) for key in keys} == {("inference", "usage", "cache", "adapters")}


def test_cors_stays_off(upgraded):
    reply = upgraded.http["acme"].get("/v1/models", headers={"origin": "https://app.example"})
    ok(reply)
    assert not any(name.startswith("access-control-") for name in reply.headers)


def test_an_end_user_who_spent_a_budget_stays_refused(upgraded):
    acme = upgraded.http["acme"]
    refused = complete(acme, token_ids(20), user=record.SPENT_END_USER)
    assert error_of(refused, 429)["code"] == "insufficient_quota"
    ok(complete(acme, token_ids(20), user="end-user-2"))


def test_a_retried_signup_returns_the_same_key(upgraded):
    admin = upgraded.http["admin"]
    reply = admin.post("/admin/tenants", json=record.SIGNUP, headers=record.SIGNUP_HEADERS)
    assert reply.json()["api_key"] == upgraded.expected["keys"]["acme"]


def test_a_stored_conversation_can_be_continued(upgraded):
    acme = upgraded.http["acme"]
    request = {"model": "tiny", "input": "Again?", "max_output_tokens": 16}
    request["previous_response_id"] = upgraded.expected["response_id"]
    response = ok(acme.post("/v1/responses", json=request))
    assert "My name is Ada." in acme.get(f"/v1/responses/{response['id']}/input_items").text


@pytest.mark.parametrize("system", [record.PUBLISHED_SYSTEM, record.TENANT_SYSTEM])
def test_stored_warmups_run(upgraded, system):
    acme = upgraded.http["acme"]
    record.wait_until_warm(acme)
    messages = [{"role": "system", "content": system}, *HELLO]
    assert cached_tokens(chat(acme, messages=messages)) >= len(system.split())


def test_cache_settings_are_in_force(upgraded):
    report = ok(upgraded.http["reader"].get("/admin/cache"))
    assert (report["policy"], report["session_branches"]) == ("adaptive", 7)


@pytest.mark.parametrize("upgraded", ["postgresql"], indirect=True)
def test_tenant_and_warmup_files_mean_what_they_meant(upgraded, release):
    url = ("--url", upgraded.server.url)
    assert kvgrove("tenant", "apply", release / "tenants.toml", "--json", *url) == ""
    [script] = json.loads(kvgrove("warmup", release / "warmup.toml", "--json", *url))
    [stored] = upgraded.expected["answers"]["/admin/warmup"]["data"]
    assert [each["tokens"] for each in script["prompts"]] == [
        each["tokens"] for each in stored["prompts"]
    ]


def test_a_trace_replays_as_it_did(release):
    expected = json.loads((release / "trace-replay.json").read_text())
    found = json.loads(kvgrove("simulate", release / "trace.jsonl", "--policy", "lru", "--json"))
    assert expected["hit_rate"] > 0
    assert without_new_fields(found, expected) == expected
