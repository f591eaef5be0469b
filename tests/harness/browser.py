"""The dashboard in Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.cluster import Cluster
from tests.harness.etcd import Etcd
from tests.harness.waiting import PATIENCE_S

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'

expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def two_controllers(directory, nodes):
    """A cluster whose first controller follows, so that all that a page asks of it is forwarded."""
    with Etcd(directory / "etcd") as etcd, Cluster(directory / "cluster") as cluster:
        # With a short lease, a busy machine could make the two change places.
        cluster.start(nodes=0, store=etcd.store(), lease_ttl=10)
        cluster.add_controller()
        cluster.controllers.reverse()
        yield cluster.start(nodes=nodes, controllers=0)


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@contextmanager
def launched():
    """A browser that can reach only loopback addresses."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or "/usr/bin/chromium",
            chromium_sandbox=os.geteuid() != 0,
            args=[
                "--disable-background-networking",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
            ],
        )
        try:
            yield browser
        finally:
            browser.close()


@pytest.fixture
def page(cluster, browser):
    with watched_page(browser, cluster.controller) as page:
        yield page


@contextmanager
def watched_page(browser, controller):
    """A page that must raise no error, break no policy, and ask only this controller."""
    page, faults = browser.new_page(base_url=controller.url), []
    page.set_default_timeout(PATIENCE_S * 1000)

    def on_request(request):
        if not request.url.startswith(f"{controller.url}/"):
            faults.append(request.url)

    def on_message(message):
        # The page shows the API's refusals itself, and the browser logs them as well.
        refusal = "Failed to load" in message.text and "/dashboard/" not in message.location["url"]
        if message.type == "error" and not refusal:
            faults.append(message.text)

    page.on("request", on_request)
    page.on("console", on_message)
    page.on("pageerror", lambda error: faults.append(error.stack))
    try:
        yield page
    finally:
        page.close()
    assert not faults, faults


def sign_in(page, token, path="apps"):
    page.goto(f"/#token={token}")
    expect(page).to_have_url("/")
    expect(page.locator("#cluster")).to_contain_text("cluster")
    page.goto(f"/#/{path}")


def keyed(within, *keys):
    """A card, section, row or figure by its name, or by the names of those around it."""
    return within.locator(" ".join(f'[data-key="{key}"]' for key in keys))


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def open_chat(page, cluster):
    """An app settles before its first gateway serves, and the page does not send a chat twice."""
    cluster.node.wait_gateway()
    sign_in(page, cluster.token, "chat")


def say(page, text):
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def confirm(page, verb, saying=""):
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(saying)
    press(dialog, verb)
    # A closed dialog loses its role at once, but stays in the document until the next frame.
    expect(page.locator("dialog")).to_have_count(0)


def assert_all_is_text(page):
    expect(page.locator("main img, main b")).to_have_count(0)


def assert_fits_a_phone(page):
    """Nothing sticks out of a narrow screen, and nothing has to be scrolled sideways."""
    before = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    too_wide = page.evaluate(
        """() => [...document.querySelectorAll("body *")]
            .filter((each) => each.checkVisibility() && !each.closest("svg"))
            .filter((each) => each.getBoundingClientRect().right > innerWidth
                || (each.clientWidth && each.scrollWidth > each.clientWidth + 1))
            .map((each) => each.outerHTML.slice(0, 120))"""
    )
    page.set_viewport_size(before)
    assert not too_wide, too_wide
