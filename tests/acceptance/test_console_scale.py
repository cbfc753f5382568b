"""The console over 1,000 tenants and 100,000 real nodes: its work is bounded, its time printed."""

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.api.calls import bearer, complete, ok
from tests.console.browsing import card, chromium, console, press, sign_in, visit
from tests.serving import serve
from tests.tiny import make_model

pytestmark = pytest.mark.acceptance

TENANTS, NODES_EACH, PAGE_TOKENS = 1000, 100, 16
POLLS = 100


def fill(admin, http):
    """Each prompt is a page of its own, behind one that the tenant's prompts share."""
    prompts = [[3] * PAGE_TOKENS + [4 + index, 4] for index in range(NODES_EACH - 1)]
    for number in range(TENANTS):
        key = admin.post("/admin/tenants", json={"name": f"tenant-{number:04}"}).json()["api_key"]
        http.headers.update(bearer(key))
        ok(complete(http, prompts, max_tokens=1))


def print_server_cost(server, admin, path):
    gateway = psutil.Process(server.process.pid)

    def cpu_seconds():
        return [
            sum(sum(p.cpu_times()[:2]) for p in each) for each in ([gateway], gateway.children())
        ]

    before = cpu_seconds()
    sizes = [len(admin.get(path).raise_for_status().content) for _ in range(POLLS)]
    ms = [1000 * (now - then) / POLLS for now, then in zip(cpu_seconds(), before, strict=True)]
    print(f"{path}: {max(sizes) // 1000} kB; CPU ms: gateway {ms[0]:.0f}, worker {ms[1]:.0f}")


def browse(page, admin_key, folder):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    spent = [0.0]

    def done(step, sign):
        expect(sign).to_be_visible()
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        spent.append(next(each["value"] for each in metrics if each["name"] == "TaskDuration"))
        elements = page.evaluate("document.querySelectorAll('*').length")
        print(
            f"{step}: {1000 * (spent[-1] - spent[-2]):.0f} CPU ms in the page, {elements} elements"
        )
        assert elements < 3000
        page.screenshot(path=folder / f"{step}.png", full_page=True)

    sign_in(page, admin_key)
    done("overview", card(page, "Who holds the cache").get_by_text("Other tenants"))
    visit(page, "Cache")
    done("cache", page.get_by_text("The tree is too large to list in full"))
    page.get_by_label("Search shares").fill("0777")
    done("search", card(page, "Shares").get_by_role("link", name="tenant-0777"))
    visit(page, "Tenants")
    done("tenants", page.get_by_text("1–20 of 1,000"))  # noqa: RUF001
    press(page, "Previous tenants")
    done("last-page", page.get_by_role("link", name="tenant-0999"))
    visit(page, "What-if")
    done("what-if", page.get_by_label("Weight of tenant-0000"))
    page.get_by_label("Weight of tenant-0000").fill("2")
    done("typing", page.get_by_text("Run it before you apply it"))


def test_the_console_draws_little_of_a_large_server(tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=1, num_key_value_heads=1)
    tokens = TENANTS * NODES_EACH * PAGE_TOKENS
    flags = ["--kv-cache-tokens", tokens + 4096, "--served-model-name", "tiny"]
    with (
        serve(model, tmp_path, *flags) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120) as admin,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        fill(admin, http)
        (one,) = ok(admin.get("/admin/cache/tree?tenant=tenant-0500"))["owners"]
        assert (len(one["nodes"]), one["complete"]) == (NODES_EACH, True)
        tree = ok(admin.get("/admin/cache/tree"))
        assert sum(len(owner["nodes"]) for owner in tree["owners"]) == 500
        assert tree["other_tokens"] + sum(each["total_tokens"] for each in tree["owners"]) == tokens

        print(f"\nPictures: {tmp_path}")
        for path in ("/admin/cache/tree", "/admin/cache", "/admin/overview"):
            print_server_cost(server, admin, path)
        with chromium() as browser, console(browser, server.url) as page:
            browse(page, server.admin_key, tmp_path)
