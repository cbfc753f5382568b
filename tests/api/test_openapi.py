import json
import subprocess
import sys

import httpx
import jsonschema
import pytest
import schemathesis

from tests.api.calls import bearer, chat, complete, ok
from tests.serving import serve

# `*` lets generated model names through, and a short context keeps replies short.
FLAGS = ["--served-model-name", "*", "--max-model-len", "96", "--kv-cache-tokens", "4096"]
FLAGS += ["--max-session-wait-seconds", "300"]
# Without real names in their paths, these would all stop at a 404.
CONFIG = """
headers = {{ Authorization = "Bearer {admin_key}" }}

[[operations]]
include-path-regex = "^/v1/"
headers = {{ Authorization = "Bearer {tenant_key}" }}

[[operations]]
include-operation-id = ["update_tenant", "create_key", "list_keys", "retrieve_tenant_usage"]
parameters = {{ "path.name" = "target" }}

[[operations]]
include-operation-id = ["update_key", "rotate_key"]
parameters = {{ "path.name" = "target", "path.key_id" = "{key_id}" }}

[[operations]]
include-operation-id = "update_plan"
parameters = {{ "path.name" = "target" }}
"""


@pytest.fixture(scope="module")
def document(server):
    return ok(httpx.get(f"{server.url}/schema"))


def test_the_document_is_valid_and_names_no_other_host(document):
    schemathesis.openapi.from_dict(document).validate()
    assert "://" not in json.dumps(document)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            assert operation["summary"], (method, path)
            assert ("requestBody" in operation) == (method in ("post", "patch")), (method, path)


def test_the_document_describes_every_field_of_real_replies(document, http, admin):
    closed = {
        name: {"additionalProperties": False, **schema}
        for name, schema in document["components"]["schemas"].items()
    }
    for path, reply in [
        ("/v1/chat/completions", chat(http, logprobs=True, top_logprobs=2)),
        ("/v1/completions", last := complete(http, logprobs=2)),
        ("/v1/requests/{request_id}", http.get(f"/v1/requests/{last.headers['x-request-id']}")),
        *((path, http.get(path)) for path in ("/v1/models", "/v1/usage", "/v1/cache", "/health")),
        *((path, admin.get(path)) for path in ("/admin/cache", "/admin/tenants", "/admin/usage")),
    ]:
        success = document["paths"][path][reply.request.method.lower()]["responses"]["200"]
        schema = success["content"]["application/json"]["schema"]
        jsonschema.validate(ok(reply), {**schema, "components": {"schemas": closed}})


def fuzz(model, folder, database_url, *options):
    with (
        serve(model, folder, "--database-url", database_url, *FLAGS) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120) as admin,
    ):
        server.new_tenant("target")
        admin.post("/admin/plans", json={"name": "target"}).raise_for_status()
        key_id = ok(admin.get("/admin/tenants/target/keys"))["data"][0]["id"]
        config = CONFIG.format(
            admin_key=server.admin_key, tenant_key=server.new_tenant(), key_id=key_id
        )
        (folder / "schemathesis.toml").write_text(config)
        checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/schema"]
        command += ["--checks", checks, "--seed", "1", "--max-redirects", "0", "--no-color"]
        command += ["--generation-database", "none", "--suppress-health-check", "all"]
        command += ["--request-timeout", "120", *options]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)

        assert result.returncode == 0, result.stdout[-8000:] + result.stderr
        assert "Traceback" not in server.log()
        # The run got past the door, of both kinds of route.
        # It may have deleted the tenants, of which only the actions and the totals then stay.
        pages = [ok(admin.get("/admin/audit", params={"limit": 1000}))]
        while pages[-1]["has_more"]:
            query = {"limit": 1000, "cursor": pages[-1]["next_cursor"]}
            pages.append(ok(admin.get("/admin/audit", params=query)))
        actions = {entry["action"] for page in pages for entry in page["data"]}
        assert {"tenant.update", "plan.update", "key.rotate"} <= actions
        assert ok(admin.get("/admin/usage", params={"start": "2000-01-01"}))["total"]["requests"]


def test_a_short_schemathesis_run_finds_no_failure(tiny_model, tmp_path, postgres):
    options = ["--phases", "examples,fuzzing", "--max-examples", "10"]
    fuzz(tiny_model, tmp_path, postgres.new_database(), *options)


@pytest.mark.acceptance
@pytest.mark.timeout(900)
def test_a_long_schemathesis_run_finds_no_failure(tiny_model, tmp_path, database_url):
    options = [
        "--phases",
        "examples,coverage,fuzzing,stateful",
        "--max-examples",
        "100",
        "--max-time",
        "180",
    ]
    fuzz(tiny_model, tmp_path, database_url, *options)
