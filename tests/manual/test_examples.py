"""The manual against a real server: its snippets run, and its tables match what is served."""

import re

import pytest

from tests.manual.pages import PAGES, column
from tests.manual.snippets import has_snippets, run_page, run_shell

# It starts a second worker.
SLOW = {"docs/reference/cluster.md"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.acceptance] if page in SLOW else [])
        for page in filter(has_snippets, PAGES)
    ],
)
def test_a_page_runs(page, server, admin, tmp_path):
    run_page(page, server, admin, tmp_path)


def test_the_first_start_prints_a_call_that_works_and_the_console(server):
    assert "Hello." in run_shell(server.wait_for_log(r"\ncurl .*\n")[0], "the banner")
    assert f"{server.url}/console" in server.log()


def exported_metrics(admin):
    names = re.findall(r"# TYPE kvgrove_(\w+)", admin.get("/metrics").text)
    return {name for name in names if not name.endswith("_created")}


def test_the_metrics_said_to_have_vllms_names_are_exported(admin):
    assert set() < set(column("docs/reference/vllm.md", "Metrics", 1)) <= exported_metrics(admin)


def test_the_table_of_metrics_has_those_that_are_exported(admin):
    listed = set(column("docs/reference/monitoring.md", "Metrics"))
    assert listed - {"ray_info"} == exported_metrics(admin) - {"ray_info"}


def test_the_table_of_tenant_fields_has_those_of_a_tenant(admin):
    fields = admin.get("/admin/tenants/default").json().keys() - {"id", "name", "created_at", "own"}
    assert set(column("docs/reference/tenants.md", "Fields")) == fields


def test_the_tables_of_routes_have_those_of_the_openapi_document(admin):
    def shapes(paths):
        return {re.sub(r"\{\w+\}", "{}", path.split()[-1]) for path in paths}

    listed = shapes(column("docs/reference/routes.md", None)) - {"/console"}
    paths = {shape for shape in listed if shape.startswith("/")}
    assert paths == shapes(admin.get("/schema").json()["paths"])
