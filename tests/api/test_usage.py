import csv
import io
import uuid
from decimal import Decimal

import pytest

from tests.api.calls import bearer, complete, error_of, ok, token_ids
from tests.scraping import usage_rows

PRICES = {"input_price": 2, "cached_input_price": 0.5, "output_price": 10}
EVER = {"start": "2000-01-01", "end": "9999-12-31"}


@pytest.fixture
def name():
    return f"=usage-{uuid.uuid4()}"


@pytest.fixture
def key(server, name):
    return server.new_tenant(name, monthly_token_budget=1000, **PRICES)


def run(http, **fields):
    return complete(http, token_ids(100), ignore_eos=True, **fields)


def table(reply):
    assert reply.headers["content-type"] == "text/csv; charset=utf-8", reply.text
    return list(csv.DictReader(io.StringIO(reply.text, newline="")))


def test_a_tenant_sees_its_own_requests_at_once_and_what_is_left(server, http):
    for count in (1, 2):
        ok(run(http))
        assert ok(http.get("/v1/usage", params=EVER))["total"]["requests"] == count
    usage = ok(http.get("/v1/usage"))
    assert usage["total"] == {
        "requests": 2,
        "prompt_tokens": 200,
        "cached_tokens": 99,
        "computed_tokens": 101,
        "output_tokens": 16,
        "overhead_tokens": 0,
        "sampled_choices": 2,
        "quota_tokens": 216,
        "cost": "0.0004115",
        "cache_savings": "0.0001485",
    }
    assert usage["data"][-1]["day"] == usage["end"]
    assert usage["start"] == usage["end"][:-2] + "01"
    budget = usage["limits"]["tenant"]["monthly_token_budget"]
    assert (budget["limit"], budget["remaining"]) == (1000, 784)
    assert budget["resets_at"] % 86_400 == 0
    stranger = ok(http.get("/v1/usage", headers=bearer(server.new_tenant())))
    assert (stranger["data"], stranger["total"]["requests"]) == ([], 0)


def test_reports_agree_as_json_and_csv_and_a_price_change_leaves_the_past(http, admin, name):
    ok(run(http))
    ok(admin.patch(f"/admin/tenants/{name}", json={"output_price": 20}))
    second = admin.post(f"/admin/tenants/{name}/keys", json={}).json()
    http.headers.update(bearer(second["api_key"]))
    ok(run(http))
    path, query = f"/admin/tenants/{name}/usage", {"group_by": "key, tenant", **EVER}
    data = ok(admin.get(path, params=query))["data"]
    assert sorted(row["cost"] for row in data) == ["0.0002115", "0.00028"]
    expected = [{field: str(value) for field, value in row.items()} for row in data]
    expected = [row | {"tenant_name": f"'{name}"} for row in expected]
    query["format"] = "csv"
    assert table(admin.get(path, params=query)) == expected
    assert table(http.get("/v1/usage", params=query)) == expected
    assert ok(admin.get(path, params={"end": "2000-01-31"}))["data"] == []


def test_usage_outlives_its_tenant_and_a_new_one_of_that_name_starts_from_nothing(
    server, http, admin, name
):
    ok(run(http))
    assert admin.delete(f"/admin/tenants/{name}").status_code == 204
    error_of(admin.get(f"/admin/tenants/{name}/usage"), 404)
    server.new_tenant(name)
    assert ok(admin.get(f"/admin/tenants/{name}/usage"))["data"] == []
    everyone = ok(admin.get("/admin/usage", params=EVER))
    assert [row["cost"] for row in everyone["data"] if row["tenant_name"] == name] == ["0.00028"]
    costs = [Decimal(row["cost"]) for row in everyone["data"]]
    assert Decimal(everyone["total"]["cost"]) == sum(costs)


def test_the_export_pages_by_cursor_and_holds_no_text(http, admin, name):
    ids = [complete(http, "Secret", user="Secret").headers["x-request-id"] for _ in range(3)]
    error_of(complete(http, temperature=-1), 400)
    rows = usage_rows(admin, tenant=name, limit=2)
    assert [row["request_id"] for row in rows] == ids
    assert rows[0]["end_user"]
    assert "Secret" not in str(rows)

    query = {"tenant": name, "cursor": rows[-1]["cursor"]}
    assert ok(admin.get("/admin/usage/requests", params=query))["next_cursor"] == query["cursor"]
    late = complete(http).headers["x-request-id"]
    reply = admin.get("/admin/usage/requests", params=query | {"format": "csv"})
    (row,) = table(reply)
    assert (row["request_id"], row["output_price"], list(row)) == (late, "10", list(rows[0]))
    assert reply.headers["x-next-cursor"] == row["cursor"]


@pytest.mark.parametrize(
    ("query", "param", "words"),
    [
        ("?start=yesterday", "start", "date"),
        ("?end=2027-02-30", "end", "date"),
        ("?start=2027-02-02&end=2027-02-01", "start", "after `end`"),
        ("?group_by=tenant,model", "group_by", "'model'"),
        ("?group_by=key&group_by=day", "group_by", "more than once"),
        ("?groupby=key", "groupby", "`group_by`"),
        ("?format=xml", "format", "csv"),
        ("/requests?limit=1001", "limit", "1000"),
        ("/requests?cursor=-1", "cursor", "next_cursor"),
        ("/requests?cursor=²", "cursor", "next_cursor"),
        ("/requests?cursor=" + "9" * 19, "cursor", "next_cursor"),
    ],
)
def test_a_bad_parameter_is_named(admin, query, param, words):
    error = error_of(admin.get(f"/admin/usage{query}"), 400)
    assert error["param"] == param
    assert words in error["message"]
