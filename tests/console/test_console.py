"""The console in a real browser, worked by keyboard."""

import json
from contextlib import contextmanager

import httpx
import msgspec
import pytest
from playwright.sync_api import expect

from kvgrove.api.admin.deferred import Deferred
from tests.api.calls import bearer, complete, error_of, ok, token_ids
from tests.console.browsing import card, chromium, console, press, sign_in, visit
from tests.models.twins import make_twin, save_twin
from tests.serving import serve

# Markup, and what a path, a query or an address's fragment would misread.
NAME = """<img src=x onerror=alert(1)> & "co" #?%41+é"""
MARKUP = "<b id=injected>bold</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def console_server(model, folder):
    with serve(model, folder, "--kv-cache-tokens", "1024", "--served-model-name", "tiny") as server:
        yield server
        assert "Traceback" not in server.log()


def admin_of(server):
    return httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120)


@pytest.fixture(scope="module")
def shared_server(tiny_model, tmp_path_factory):
    with console_server(tiny_model, tmp_path_factory.mktemp("console")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.restore()
    return shared_server


@pytest.fixture
def admin(server):
    with admin_of(server) as client:
        yield client


@pytest.fixture
def unused_server(tiny_model, tmp_path):
    with console_server(tiny_model, tmp_path) as server, admin_of(server) as admin:
        yield server, admin


def test_an_admin_onboards_a_tenant_sees_it_suffer_and_applies_a_fix(browser, unused_server):
    server, admin = unused_server
    with console(browser, server.url) as page:
        sign_in(page, "not-a-key")
        expect(page.get_by_role("alert")).to_contain_text("key")
        sign_in(page, server.admin_key)
        expect(card(page, "Tenants")).to_contain_text("No tenant has sent a request")

        visit(page, "Tenants")
        press(page, "New tenant")
        page.get_by_label("Name", exact=True).fill(NAME)
        page.get_by_label("Tokens per minute").fill("lots")
        press(page, "Create tenant")
        expect(page.get_by_role("alert")).to_contain_text("tokens_per_minute")
        page.get_by_label("Tokens per minute").fill("50,000")
        press(page, "Create tenant")
        key = page.get_by_label("API key").input_value()
        (made,) = ok(admin.get("/admin/tenants"))["data"]
        assert (made["name"], made["own"]) == (NAME, {"tokens_per_minute": 50000})

        page.get_by_role("link", name="Try it in the playground").press("Enter")
        page.get_by_label("Most tokens").fill("2")
        for turn in ("Turn 1", "Turn 2"):
            page.get_by_label("Message").fill(MARKUP)
            page.keyboard.press("Enter")
            expect(page.get_by_label(turn)).to_contain_text("First token in")
        cached_tokens = ok(admin.get("/admin/usage"))["total"]["cached_tokens"]
        assert cached_tokens > 0
        expect(page.get_by_label("Turn 2")).to_contain_text(f"Cached{cached_tokens}Computed")
        expect(page.get_by_text(MARKUP)).to_have_count(2)

        flooder = server.new_tenant("constructor")
        with httpx.Client(base_url=server.url, timeout=120) as http:
            for seed in range(1, 4):
                for sender, prompt in [(flooder, token_ids(1000, seed)), (key, token_ids(256))]:
                    http.headers.update(bearer(sender))
                    ok(complete(http, prompt, max_tokens=1))

        visit(page, "Cache")
        shares = card(page, "Shares").get_by_role("row", name=f"{NAME} 256")
        expect(shares).to_contain_text("constructor")
        page.get_by_role("button", name=f"{NAME}: 256 tokens, 25.0% of the pool").focus()
        page.keyboard.press("ArrowDown")
        expect(page.locator(".caption")).to_contain_text(f"{NAME}: 256 tokens · unused for")
        shares.get_by_role("link", name=NAME).press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text(NAME)
        expect(card(page, "Why it misses")).to_contain_text("Evicted")

        visit(page, "Overview")
        expect(page.get_by_role("status").filter(has_text=NAME)).to_contain_text("pushed its own")
        page.get_by_role("link", name="Find a better setting").press("Enter")
        expect(card(page, "Hit rate against memory")).to_be_visible()
        page.get_by_label("Policy").select_option("adaptive")
        page.get_by_label(f"Weight of {NAME}").fill("4")
        expect(page.get_by_role("button", name="Apply")).to_be_disabled()
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Apply")).to_be_enabled()
        setting = {"policy": "adaptive", "tenants": {NAME: {"weight": 4}}}
        rates = ok(admin.post("/admin/cache/simulate", json=setting))["tenants"][NAME]
        row = card(page, "Setting").get_by_role("row").filter(has_text=NAME)
        expect(row).to_contain_text(f"{rates['hit_rate_now']:.1%}{rates['hit_rate']:.1%}")
        assert ok(admin.get("/admin/cache"))["policy"] == "elastic"

        press(page, "Apply")
        expect(page.get_by_text("Applied as version 1")).to_be_visible()
        cache = ok(admin.get("/admin/cache"))
        assert (cache["policy"], cache["tenants"][NAME]["weight"]) == ("adaptive", 4)
        press(page, "Undo")
        expect(page.get_by_text("Undone")).to_be_visible()
        assert ok(admin.get("/admin/cache"))["policy"] == "elastic"


def test_a_tenants_limits_and_keys_are_changed_and_it_is_deleted(browser, server, admin):
    first_key = server.new_tenant("acme", requests_per_minute=5)

    def works(key):
        return httpx.get(f"{server.url}/v1/models", headers=bearer(key), timeout=120).is_success

    with console(browser, server.url) as page:
        sign_in(page, server.admin_key)
        visit(page, "Tenants")
        page.get_by_role("link", name="acme").press("Enter")
        page.get_by_label("Requests per minute").fill("")
        page.get_by_label("Cache reserved tokens").fill("128")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Saved.")).to_be_visible()
        assert ok(admin.get("/admin/tenants/acme"))["own"] == {"cache_reserved_tokens": 128}

        press(page, "Rotate default")
        page.get_by_label("The old secret stops working").select_option("At once")
        press(page, "Rotate key")
        second_key = page.get_by_label("API key").input_value()
        assert (works(first_key), works(second_key)) == (False, True)
        page.keyboard.press("Escape")
        expect(page.get_by_role("dialog")).to_have_count(0)
        press(page, "Revoke default")
        press(page, "Revoke key")
        expect(card(page, "Keys")).to_contain_text("It has no key")
        assert not works(second_key)

        press(page, "New key")
        page.get_by_label("Scopes").select_option("usage")
        press(page, "Create key")
        assert not works(page.get_by_label("API key").input_value())
        page.keyboard.press("Escape")
        expect(card(page, "Keys").get_by_role("cell", name="usage", exact=True)).to_be_visible()

        press(page, "Delete…")
        press(page, "Delete tenant")
        expect(page.get_by_role("heading", level=1)).to_have_text("Tenants")
        error_of(admin.get("/admin/tenants/acme"), 404)


def test_figures_that_cannot_be_renewed_say_so(browser, server):
    with console(browser, server.url) as page:
        sign_in(page, server.admin_key)
        expect(card(page, "Replicas")).to_contain_text("serving")
        page.context.set_offline(True)
        expect(page.get_by_text("Unreachable")).to_be_visible()
        expect(page.get_by_role("alert").first).to_contain_text("out of date")
        page.context.set_offline(False)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_the_playground_shows_a_reply_that_is_all_reasoning(browser, server):
    def reason(route):
        chunk = json.dumps({"choices": [{"delta": {"reasoning": MARKUP}}]})
        route.fulfill(response=route.fetch(), body=f"data: {chunk}\n\ndata: [DONE]\n\n")

    with console(browser, server.url) as page:
        page.route("**/v1/chat/completions", reason)
        sign_in(page, server.admin_key)
        visit(page, "Playground")
        page.get_by_label("Tenant's key").fill(server.new_tenant())
        page.get_by_label("Most tokens").fill("2")
        page.get_by_label("Message").fill("Why?")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Turn 1")).to_contain_text("First token in")
        expect(page.get_by_label("Turn 1")).to_contain_text(f"Reasoning: {MARKUP}")


def test_undoing_a_setting_drops_the_replay_that_began_under_it(browser, server):
    with console(browser, server.url) as page:
        sign_in(page, server.admin_key)
        visit(page, "What-if")
        page.get_by_label("Policy").select_option("weighted_lru")
        press(page, "Run what-if")
        expect(page.get_by_role("button", name="Apply")).to_be_enabled()
        press(page, "Apply")
        expect(page.get_by_text("Applied as version")).to_be_visible()

        page.route("**/admin/cache/simulate", lambda route: None)  # it never answers
        press(page, "Run what-if")
        expect(page.get_by_role("button", name="Replaying…")).to_be_visible()
        press(page, "Undo")
        expect(page.get_by_text("Undone")).to_be_visible()
        expect(page.get_by_role("button", name="Run what-if")).to_be_visible()


def test_a_dialog_that_was_closed_too_late_to_cancel_still_reports_its_failure(browser, server):
    server.new_tenant("leaked")
    held = []
    with console(browser, server.url) as page:
        page.route("**/leaked/keys/*", lambda route: held.append(route))
        sign_in(page, server.admin_key)
        visit(page, "Tenants")
        page.get_by_role("link", name="leaked").press("Enter")
        press(page, "Revoke default")
        with page.expect_request("**/leaked/keys/*"):
            press(page, "Revoke key")
        page.keyboard.press("Escape")
        expect(page.get_by_role("dialog")).to_have_count(0)
        held[0].fulfill(status=503, json={"error": {"message": "The tenant database failed."}})
        expect(page.get_by_role("dialog")).to_contain_text("The tenant database failed.")


def test_a_revocation_that_is_not_stored_yet_says_so(browser, server):
    server.new_tenant("outage")
    deferred = msgspec.to_builtins(Deferred())
    with console(browser, server.url) as page:
        page.route("**/outage/keys/*", lambda route: route.fulfill(status=202, json=deferred))
        sign_in(page, server.admin_key)
        visit(page, "Tenants")
        page.get_by_role("link", name="outage").press("Enter")
        press(page, "Revoke default")
        press(page, "Revoke key")
        expect(page.get_by_role("dialog")).to_contain_text("repeat the call on each other gateway")


def test_the_focus_stays_among_the_keys_when_one_is_revoked(browser, server):
    server.new_tenant("keyless")
    with console(browser, server.url) as page:
        sign_in(page, server.admin_key)
        visit(page, "Tenants")
        page.get_by_role("link", name="keyless").press("Enter")
        press(page, "Revoke default")
        press(page, "Revoke key")
        expect(page.get_by_role("button", name="New key")).to_be_focused()


def test_a_name_with_backticks_is_quoted_as_it_is_in_an_error(browser, server):
    name = "a `b` c`"
    server.new_tenant(name)
    with console(browser, server.url) as page:
        sign_in(page, server.admin_key)
        visit(page, "Tenants")
        press(page, "New tenant")
        page.get_by_label("Name", exact=True).fill(name)
        press(page, "Create tenant")
        expect(page.get_by_role("alert")).to_contain_text(f"'{name}' already exists")
        page.get_by_label("Name", exact=True).fill("it's/wrong")
        press(page, "Create tenant")
        expect(page.get_by_role("alert").locator("code")).to_have_text("name")


def test_a_tenants_empty_tree_does_not_pass_for_an_empty_cache(browser, server):
    server.new_tenant("idle")
    with console(browser, server.url) as page:
        sign_in(page, server.admin_key)
        visit(page, "Tenants")
        page.get_by_role("link", name="idle").press("Enter")
        page.get_by_role("link", name="See its tree").press("Enter")
        expect(card(page, "The tree")).to_contain_text("Nothing is cached for idle.")


def test_a_read_only_key_changes_nothing_and_a_revoked_one_is_signed_out(browser, server, admin):
    made = admin.post("/admin/keys", json={"name": "viewer", "scopes": ["read"]}).json()
    with console(browser, server.url) as page:
        sign_in(page, made["api_key"])
        expect(page.get_by_text("Read-only key")).to_be_visible()
        visit(page, "Tenants")
        expect(page.get_by_role("button", name="New tenant")).to_be_disabled()
        expect(card(page, "All tenants")).to_be_visible()

        admin.delete("/admin/keys/viewer").raise_for_status()
        visit(page, "Cache")
        expect(page.get_by_label("Admin key")).to_be_empty()
        expect(page.get_by_role("alert")).to_contain_text("key")


def test_only_the_consoles_own_files_are_served_under_a_strict_policy(server):
    with httpx.Client(base_url=server.url, timeout=120) as http:
        for path, kind in [("/console/", "text/html"), ("/console/lib/dom.js", "text/javascript")]:
            headers = http.get(path).headers
            assert headers["content-type"].startswith(kind)
            assert "default-src 'none'; script-src 'self';" in headers["content-security-policy"]
        for path in ("/console/lib", "/console/%2e%2e/cli.py", "/console/missing.js"):
            error_of(http.get(path), 404)


@pytest.mark.acceptance
def test_the_tree_shows_a_hybrid_models_snapshots(browser, tmp_path):
    model = save_twin(make_twin("qwen3.5"), tmp_path / "model")
    flags = ("--kv-cache-tokens", "8192", "--served-model-name", "tiny")
    with serve(model, tmp_path, *flags) as server, console(browser, server.url) as page:
        key = server.new_tenant("acme")
        with httpx.Client(base_url=server.url, headers=bearer(key), timeout=120) as http:
            for prompt in (token_ids(400), token_ids(400)[:320] + token_ids(80, 1)):
                ok(complete(http, prompt, max_tokens=1))
        sign_in(page, server.admin_key)
        expect(card(page, "Tenants")).to_contain_text("1.67")
        expect(card(page, "Tenants")).to_contain_text("no snapshot")
        visit(page, "Cache")
        page.get_by_role("button", name="acme: a snapshot after 320 tokens").focus()
        expect(page.locator(".caption")).to_contain_text("as large as")
        expect(page.get_by_text("5 snapshots, as large as")).to_be_visible()
