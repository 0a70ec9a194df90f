"""A real browser for the tests of the server's pages, and a check of what it shows for accessibility."""

import contextlib
import shutil
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

WIDE = {"width": 1280, "height": 800}
NARROW = {"width": 320, "height": 568}


# Playwright keeps an event loop running on this thread, which would be in the way of other files' tests.
@pytest.fixture(scope="module")
def chromium():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--no-proxy-server"])


@pytest.fixture
def page(chromium):
    """A tab of a new profile, in which `page.context.new_page()` opens more.

    The test fails if a tab throws, breaks its content security policy, or asks another host for anything.
    """
    faults = []

    def check_request(request):
        address = urlsplit(request.url)
        if address.scheme not in ("blob", "data") and address.hostname != "127.0.0.1":
            faults.append(f"asked for {request.url}")

    def check_message(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with contextlib.closing(chromium.new_context(viewport=WIDE)) as profile:
        profile.on("request", check_request)
        profile.on("console", check_message)
        profile.on("weberror", lambda error: faults.append(error.error.stack))
        yield profile.new_page()
    assert not faults


def assert_accessible(page, impacts=("serious", "critical")):
    """axe-core finds nothing of those impacts in what the page shows now."""
    violations = Axe().run(page).response["violations"]
    found = [
        f"{each['id']} at {node['target']}: {node['failureSummary']}"
        for each in violations
        for node in each["nodes"]
        if node["impact"] in impacts
    ]
    assert not found, "\n".join(found)


def assert_fits(page):
    """The page does not scroll sideways."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
