"""`kvgrove tenant` and `kvgrove key` against a real server."""

import json
import socket
import time

import pytest


def test_a_tenants_life(admin, api, status_with):
    name = "Müller & 100%?# [b]"
    api.post("plans", json={"name": "2027", "requests_per_minute": 5, "tokens_per_minute": 9})
    created = admin("tenant", "create", name, "plan=2027", "requests-per-minute=7", "metadata.a=01")
    key = created.stdout.split()[-1]
    assert status_with(key) == 200
    assert "already exists" in admin("tenant", "create", name, status=1).stderr

    changes = ("requests_per_minute=null", "tokens_per_minute=unlimited", "metadata.b=2")
    shown = json.loads(admin("tenant", "set", name, *changes, "--json").stdout)
    assert (shown["requests_per_minute"], shown["tokens_per_minute"]) == (5, None)
    assert shown["metadata"] == {"a": "01", "b": 2}
    lines = [line.split() for line in admin("tenant", "show", name).stdout.splitlines()]
    assert ["requests_per_minute", "5"] in lines
    assert ["tokens_per_minute", "unlimited", "(own)"] in lines

    admin("tenant", "suspend", name)
    assert status_with(key) == 403
    assert f"{name}  2027  suspended" in admin("tenant", "list").stdout
    api.patch("plans/2027", json={"suspended": True})
    admin("tenant", "resume", name)
    assert status_with(key) == 200

    admin("tenant", "delete", name, input="", status=1)
    assert status_with(key) == 200
    admin("tenant", "delete", name, "--yes")
    assert status_with(key) == 401
    assert "no tenant named" in admin("tenant", "show", name, status=1).stderr


def test_setting_one_entry_of_a_table_keeps_the_plans_other_entries(admin, api):
    limits = {"requests_per_minute": 5, "tokens_per_minute": 900}
    api.post("plans", json={"name": "free", "end_user_quota": limits})

    def own_after(*words):
        return json.loads(admin("tenant", *words, "--json").stdout)["own"]

    raised = {"end_user_quota": {**limits, "requests_per_minute": 30}}
    assert own_after("create", "a", "end_user_quota.requests_per_minute=30", "plan=free") == raised
    assert own_after("set", "a", "end_user_quota.requests_per_minute=null") == {}
    assert own_after("set", "a", "end_user_quota.requests_per_minute=30") == raised
    assert own_after("set", "a", "end_user_quota={}") == {"end_user_quota": {}}
    only = {"end_user_quota": {"tokens_per_minute": 1}}
    assert own_after("set", "a", "end_user_quota.tokens_per_minute=1") == only


def test_a_list_follows_every_page(admin, server, monkeypatch):
    monkeypatch.setattr("kvgrove.cli.remote._PAGE_ITEMS", 2)
    for name in "abcde":
        server.new_tenant(name)
    listed = json.loads(admin("tenant", "list", "--json", "--url", f"{server.url}/v1/").stdout)
    assert [each["name"] for each in listed] == list("abcde")


def test_a_keys_life(admin, server, status_with):
    first = server.new_tenant("acme")
    words = ("acme", "--name", "ci", "--expires", "2099-01-31", "requests_per_minute=100")
    old = admin("key", "create", *words).stdout.split()[-1]
    listed = admin("key", "list", "acme").stdout
    assert "2099-01-31T00:00:00Z  requests_per_minute=100" in listed
    assert old not in listed

    started = int(time.time())
    words = ("acme", "ci", "--grace", "1h", "--expires", "2d", "--json")
    new = json.loads(admin("key", "rotate", *words).stdout)
    assert started <= new["expires_at"] - 2 * 86400 <= new["grace_ends_at"] - 3600 <= time.time()
    assert [status_with(key) for key in (old, new["api_key"])] == [200, 200]

    admin("key", "create", "acme", "--name", "ci")
    assert "2 keys named 'ci'" in admin("key", "revoke", "acme", "ci", status=1).stderr
    assert first not in admin("key", "revoke", "acme", first, status=1).stderr
    admin("key", "revoke", "acme", new["id"])
    assert [status_with(key) for key in (old, new["api_key"], first)] == [401, 401, 200]


def test_an_admin_keys_life(admin):
    reader = {"KVGROVE_ADMIN_KEY": admin("key", "create", "--admin", "viewer").stdout.split()[-1]}
    assert "viewer" in admin("key", "list", "--admin", **reader).stdout
    assert "provision" in admin("tenant", "create", "acme", status=1, **reader).stderr
    admin("key", "revoke", "--admin", "viewer")
    assert "Check KVGROVE_ADMIN_KEY" in admin("tenant", "list", status=1, **reader).stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("tenant create a request_per_minute=1", 2, "The nearest is `requests_per_minute`"),
        ("tenant create a end_user_quota.tokens=1", 2, "`end_user_quota.tokens` is not a field"),
        ("tenant create a end_user_quota.tokens=null", 2, "`end_user_quota.tokens` is not a field"),
        ("tenant create a requests_per_minute=-1", 2, "Expected `int` >= 0"),
        ("tenant create a on_overflow=cut", 2, "'clamp', 'refuse'"),
        ("tenant create a pro", 2, "FIELD=VALUE"),
        ("tenant create a plan=absent", 1, "none named 'absent'"),
        ("tenant create \udcff", 1, "cannot be a `name`"),
        ("tenant delete --yes ../plans/a", 1, "cannot be a `name`"),
        ("tenant list --url ftp://a", 2, "must look like http://"),
        ("key create a --expires 01/02/2030", 2, "--expires must be"),
        ("key create a --scope read", 2, "Add --admin"),
        ("key create a --admin --expires 1d", 2, "only its name and --scope"),
        ("key rotate a b --grace 5", 2, "a duration like"),
        ("key list", 2, "either a tenant or --admin"),
        ("key revoke a", 2, "either a tenant and its key"),
    ],
)
def test_a_mistake_is_explained_and_creates_nothing(admin, api, line, status, message):
    assert message in admin(*line.split(), status=status).stderr
    assert api.get("tenants").json()["data"] == []


def test_a_missing_key_or_server_is_explained(admin):
    assert "Set KVGROVE_ADMIN_KEY" in admin("tenant", "list", status=1, KVGROVE_ADMIN_KEY="").stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "Is the server running?" in admin("tenant", "list", "--url", url, status=1).stderr


def test_a_tenants_key_takes_scopes(admin, server):
    server.new_tenant("acme")
    created = admin("key", "create", "acme", "--name", "web", "--scope", "inference", "--json")
    assert json.loads(created.stdout)["scopes"] == ["inference"]
    admin("key", "set", "acme", "web", "--scope", "cache", "--scope", "usage")
    assert "usage,cache" in admin("key", "list", "acme").stdout.split()
    assert "Add --admin" in admin("key", "create", "acme", "--scope", "read", status=2).stderr
