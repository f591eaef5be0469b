"""The dashboard in Chromium, served by a real controller."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.apps import http_app
from tests.harness.load import Load
from tests.harness.waiting import PATIENCE_S

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'
NODES = [{"zone": "west", "label": {"__proto__": "p", "note": MARKUP}}]

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def cluster(file_cluster):
    return file_cluster


@pytest.fixture(scope="module")
def browser(cluster):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or "/usr/bin/chromium",
            chromium_sandbox=os.geteuid() != 0,
            args=[
                "--disable-background-networking",
                f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {cluster.controller.address}",
            ],
        )
        yield browser
        browser.close()


@pytest.fixture
def page(cluster, browser):
    """A page that must raise no error, break no policy, and only read from the controller."""
    page, faults = browser.new_page(base_url=cluster.controller.url), []
    page.set_default_timeout(PATIENCE_S * 1000)

    def on_request(request):
        if not request.url.startswith(f"{cluster.controller.url}/") or request.method != "GET":
            faults.append(f"{request.method} {request.url}")

    def on_message(message):
        if message.type == "error" and "/v1/watch/" not in message.location["url"]:
            faults.append(message.text)

    page.on("request", on_request)
    page.on("console", on_message)
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    page.close()
    assert not faults


def card(page, app):
    return page.locator(f"article[data-app='{app}']")


def test_it_shows_nothing_without_a_valid_token(cluster, page):
    policy = page.goto("/").headers["content-security-policy"]
    assert "unsafe" not in policy
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("token")
    expect(page.locator("main")).to_be_hidden()

    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})
    page.get_by_label("Token").fill(reader["token"])
    page.keyboard.press("Enter")
    node = page.locator("[data-node=n1]")
    expect(node).to_contain_text("healthy")
    expect(node).to_contain_text("west")
    page.reload()
    expect(node).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(node).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()

    page.goto(f"/#token={reader['token']}")
    expect(node).to_be_visible()
    assert page.url == f"{cluster.controller.url}/"
    cluster.call("DELETE", f"/v1/tokens/{reader['id']}")
    expect(page.get_by_label("Token")).to_be_visible()


def test_it_follows_an_app_through_traffic_a_canary_and_deletion(cluster, page):
    page.goto(f"/#token={cluster.token}")
    cluster.deploy("chat", http_app(replicas=2))
    chat = card(page, "chat")
    expect(chat).to_contain_text("2 of 2 replicas running")
    expect(page.locator("#events")).to_contain_text(cluster.events()[-1]["reason"])
    chat.locator("summary").click()

    expect(chat.locator("polyline")).to_have_count(0)
    with Load(cluster.urls, "/chat"):
        expect(chat.locator("polyline.requests")).to_have_count(1)
        expect(chat.locator("figcaption")).to_contain_text("peak")
        cluster.deploy("chat", http_app("2", replicas=2, canary="20%"))
        expect(chat.locator(".rollout tbody td:first-child")).to_have_text(["1 stable", "2 canary"])
    expect(chat.locator("polyline.errors")).to_have_count(0)
    with Load(cluster.urls, "/chat?status=500"):
        expect(chat.locator("polyline.errors")).to_have_count(1)

    for replica in cluster.replicas("chat"):  # The list has stayed unfolded.
        expect(chat.get_by_text(replica.id, exact=True)).to_be_visible()
    page.get_by_label("Filter apps by name").fill("other")
    expect(chat).to_have_count(0)
    page.get_by_label("Filter apps by name").fill("CHA")
    expect(chat).to_be_visible()
    cluster.delete("chat")
    expect(chat).to_have_count(0)


def test_users_text_stays_text(cluster, page):
    page.goto(f"/#token={cluster.token}")
    expect(page.locator("[data-node=n1]")).to_contain_text(f"__proto__=p, note={MARKUP}")
    cluster.put("constructor", http_app(node_labels={"note": "<i>nowhere</i>"}))
    expect(card(page, "constructor")).to_contain_text("<i>nowhere</i>")
    expect(page.locator("main img, main b, .remarks i")).to_have_count(0)
    cluster.delete("constructor")


@pytest.mark.extended
def test_it_says_when_the_controller_is_away_and_catches_up(cluster, page):
    page.goto(f"/#token={cluster.token}")
    expect(page.get_by_role("status")).to_have_text("live")
    cluster.controller.kill()
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
    cluster.controller.start()
    cluster.wait(lambda: cluster.put("later", http_app(replicas=0)), "the controller")
    expect(card(page, "later")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("live")
    cluster.delete("later")
