"""`make demo` tells its story, and every page of the console is pictured with its traffic.

The pictures go to KVGROVE_TEST_SCREENSHOTS, or to a temporary folder that is printed.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.api.calls import bearer, ok
from tests.console.browsing import DESKTOP, PHONE, card, chromium, console, press, sign_in, visit
from tests.serving import Server, wait_until

pytestmark = pytest.mark.acceptance

CHECKOUT = Path(__file__).parents[2]


def picture(page, folder, name):
    for device, viewport in [("phone", PHONE), ("desktop", DESKTOP)]:
        page.set_viewport_size(viewport)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], name
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            whole = not page.get_by_role("dialog").count()
            page.screenshot(path=folder / f"{name}-{device}-{scheme}.png", full_page=whole)


def tour(page, admin_key, folder):
    def shoot(name):
        expect(page.get_by_text("Loading…")).to_have_count(0)
        picture(page, folder, name)

    shoot("sign-in")
    sign_in(page, admin_key)
    expect(page.get_by_text("pushed its own out of the cache")).to_be_visible()
    shoot("overview")
    visit(page, "Cache")
    expect(page.get_by_role("group", name="Blocks of the tree")).to_be_visible()
    shoot("cache")
    card(page, "Shares").get_by_role("link", name="news-bot").first.press("Enter")
    expect(card(page, "Why it misses")).to_contain_text("System changed")
    shoot("tenant")
    visit(page, "Overview")
    page.get_by_role("link", name="Find a better setting").first.press("Enter")
    press(page, "Try the recommendation")
    expect(page.get_by_role("button", name="Apply")).to_be_enabled()
    shoot("what-if")
    visit(page, "Tenants")
    expect(card(page, "All tenants")).to_be_visible()
    shoot("tenants")
    press(page, "New tenant")
    page.get_by_label("Name", exact=True).fill("acme")
    shoot("new-tenant")
    press(page, "Create tenant")
    expect(page.get_by_label("API key")).to_be_visible()
    shoot("new-key")
    page.get_by_role("link", name="Try it in the playground").press("Enter")
    page.get_by_label("Most tokens").fill("24")
    for turn, question in enumerate(["Name three rivers.", "Which is the longest?", "Why?"], 1):
        if turn == 3:
            page.get_by_label("System prompt").fill("You are a brief assistant.")
        page.get_by_label("Message").fill(question)
        page.keyboard.press("Enter")
        expect(page.get_by_label(f"Turn {turn}")).to_contain_text("First token in")
    expect(page.get_by_label("Turn 3")).to_contain_text("System changed")
    shoot("playground")


@pytest.mark.parametrize("model", ["tiny", "default"])
def test_make_demo_shows_a_tenant_that_suffers_and_leaves_nothing(model, tiny_model, tmp_path):
    folder = Path(os.environ.get("KVGROVE_TEST_SCREENSHOTS") or tmp_path) / f"{model}-model"
    (scratch := tmp_path / "scratch").mkdir()
    command = ["make", "--old-file", f"{sys.prefix}/.installed", "demo", f"VENV={sys.prefix}"]
    command += ["ARGS=--port 0", f"MODEL={tiny_model if model == 'tiny' else ''}"]
    real_database = tmp_path / "real.db"
    env = {"TMPDIR": str(scratch), "KVGROVE_DATABASE_URL": f"sqlite:///{real_database}"}
    with (tmp_path / "demo.log").open("wb") as log:
        options = {"cwd": CHECKOUT, "stdout": log, "stderr": log, "process_group": 0}
        process = subprocess.Popen(command, env={**os.environ, **env}, **options)
    demo = Server(process, tmp_path / "demo.log", "")
    try:
        url, key = demo.wait_for_log(r"Console: +(\S+)/console\nAdmin key: +(\S+)\n").groups()
        with httpx.Client(base_url=url, headers=bearer(key), timeout=120) as admin:

            def suffered():
                agent = ok(admin.get("/admin/overview"))["tenants"].get("support-agent")
                return agent and agent["requests"] >= 12

            wait_until(lambda: time.sleep(1) or suffered(), "the demo's traffic")
            answer = ok(admin.post("/admin/cache/simulate", json={}))
        now = answer["tenants"]["support-agent"]["hit_rate_now"]
        then = answer["recommendation"]["tenants"]["support-agent"]
        print(f"\nsupport-agent: {now:.0%}, and {then:.0%} as recommended. Pictures: {folder}")
        assert then > now + 0.1
        with chromium() as browser, console(browser, url) as page:
            tour(page, key, folder)
    finally:
        os.killpg(process.pid, signal.SIGINT)
        process.wait(60)
    assert "Stopped. Nothing was kept." in demo.log()
    assert "Traceback" not in demo.log()
    assert not list(scratch.glob("kvgrove-*"))
    assert not real_database.exists()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/live")
