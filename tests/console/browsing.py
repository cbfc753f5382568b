"""A real Chromium that can reach one server and nothing else."""

import os
import shutil
from contextlib import contextmanager

import pytest

PATIENCE_MS = 60_000
PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
# What the browser would fetch for itself finds no host either.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        problem = "Chromium is not installed (apt-get install chromium)"
        if os.environ.get("CI"):
            pytest.fail(problem)
        pytest.skip(f"NOT CHECKED: {problem}")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def console(browser, url, viewport=DESKTOP):
    """The sign-in page. A script's error, a broken policy or a request elsewhere fails the test."""
    context = browser.new_context(viewport=viewport)
    context.set_default_timeout(PATIENCE_MS)
    faults = []

    def block(route):
        faults.append(f"a request to {route.request.url}")
        route.abort()

    def note(message):
        # The browser logs each refusal of the API, which the pages are there to show.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    context.route(lambda address: not address.startswith(f"{url}/"), block)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", note)
    try:
        page.goto(f"{url}/console")
        yield page
    finally:
        context.close()
        assert faults == []


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def visit(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).press("Enter")


def press(scope, label):
    scope.get_by_role("button", name=label, exact=True).press("Enter")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)
