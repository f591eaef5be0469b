"""The dashboard's pages for apps and nodes, in Chromium, on two nodes and two controllers."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.apps import http_app
from tests.harness.browser import (
    MARKUP,
    assert_all_is_text,
    assert_fits_a_phone,
    confirm,
    keyed,
    press,
    sign_in,
    two_controllers,
    watched_page,
)
from tests.harness.cluster import Cluster
from tests.harness.shared import emptied
from tests.harness.traffic.load import Load

# The word is in the output and not in the command, which a reader may see.
BOOM = {"command": ["sh", "-c", "echo b''oom; exit 1"]}


@pytest.fixture(scope="module")
def whole_cluster(tmp_path_factory):
    nodes = [{"zone": "west", "label": {"__proto__": "p", "note": MARKUP}}, {}]
    with two_controllers(tmp_path_factory.mktemp("dashboard"), nodes) as cluster:
        yield cluster


@pytest.fixture
def cluster(whole_cluster):
    return emptied(whole_cluster)


def card(page, app):
    return keyed(page, "Apps", app)


def plotted(page, app):
    """The total and the peak rate that an app's card tells."""
    text = card(page, app).locator("figcaption").inner_text().replace(",", "")
    found = re.search(r"(\d+) requests? peak ([\d.]+)/s", text)
    return (int(found[1]), float(found[2])) if found else (0, 0)


def test_it_shows_nothing_without_a_valid_token(cluster, page):
    policy = page.goto("/#/nodes").headers["content-security-policy"]
    assert "unsafe" not in policy
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("token")
    expect(page.locator("main")).to_be_empty()

    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})
    page.get_by_label("Token").fill(reader["token"])
    page.keyboard.press("Enter")
    node = keyed(page, "Nodes", "n1")
    expect(node).to_contain_text(re.compile("west.*healthy"))
    page.reload()
    expect(node).to_contain_text(f"__proto__=p, note={MARKUP}")
    assert_all_is_text(page)
    press(page, "Sign out")
    expect(page.locator("main")).to_be_empty()
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()

    page.goto(f"/#token={reader['token']}")
    expect(keyed(page, "Nodes alive")).to_contain_text("2 of 2")
    assert page.url == f"{cluster.controller.url}/"
    cluster.call("DELETE", f"/v1/tokens/{reader['id']}")
    expect(page.get_by_label("Token")).to_be_visible()


def test_trouble_comes_first_and_only_an_admin_sees_its_output(cluster, page):
    target = cluster.serve("outside")
    apps = {f"app-{number}": http_app(replicas=0) for number in range(60)}
    cluster.apply({**apps, "a-static": {"targets": [target]}, "y-undone": http_app()})
    sign_in(page, cluster.token)
    card(page, "a-static").get_by_text("1 target").click()
    expect(page.locator("article").first).to_contain_text(target)

    cluster.put("y-undone", BOOM)
    cluster.put("z-failed", BOOM)
    expect(card(page, "y-undone").locator(".heading")).to_contain_text("rolled back")
    expect(card(page, "z-failed").locator(".heading")).to_contain_text("failed")
    expect(page.locator("article h3").first).to_have_text("z-failed")
    expect(card(page, "z-failed").locator(".remarks")).to_contain_text("boom")
    expect(keyed(page, "Apps in trouble")).to_contain_text("2 of 63")
    # The card has moved down, and its list has stayed open.
    expect(page.locator("article").nth(2).get_by_text(target)).to_be_visible()
    card(page, "z-failed").locator("summary").click()
    assert_fits_a_phone(page)

    press(page, "Next")
    expect(page.locator("article h3")).to_have_text(["app-57", "app-58", "app-59"])
    press(page, "In trouble")
    expect(page.locator("article h3")).to_have_text(["z-failed", "y-undone"])
    page.get_by_label("Filter apps").fill("UNDO")
    expect(page.locator("article h3")).to_have_text(["y-undone"])
    page.get_by_role("heading").get_by_role("link", name="y-undone").click()
    expect(keyed(page, "Revisions", "2")).to_contain_text("failed")
    expect(keyed(page, "Logs")).to_contain_text("boom")
    assert_fits_a_phone(page)

    sign_in(page, cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"], "apps/y-undone")
    expect(page.locator("#cluster")).to_contain_text("reader")
    expect(page.locator(".remarks")).to_contain_text("exited with code 1")
    expect(keyed(page, "Revisions", "2")).to_contain_text("oom; exit 1")
    expect(page.locator("main")).not_to_contain_text("boom")
    expect(page.locator("main button").or_(keyed(page, "Logs"))).to_have_count(0)
    page.get_by_role("link", name="Nodes").click()
    expect(keyed(page, "Nodes", "n2")).to_be_visible()
    expect(page.locator("main button")).to_have_count(0)
    assert_fits_a_phone(page)


def test_an_apps_page_follows_its_logs_and_they_stay_text(cluster, page):
    source = cluster.directory / "lines"
    source.write_text("first\n")
    sign_in(page, cluster.token, "apps/constructor")
    expect(page.locator("main")).to_contain_text("There is no app constructor.")
    cluster.put("constructor", {"command": ["tail", "-f", str(source)], "env": {"NOTE": MARKUP}})
    logs = keyed(page, "Logs")
    expect(logs).to_contain_text("first")
    with source.open("a") as file:
        file.write(f"\x1b[31m{MARKUP}\x1b[0m\n")
    expect(logs).to_contain_text(f" {MARKUP}")
    assert logs.inner_text().count("first") == 1
    expect(keyed(page, "Spec", "env")).to_contain_text("<b>bold</b>")
    expect(keyed(page, "Spec", "drain_timeout")).to_be_hidden()
    expect(keyed(page, "Events")).to_contain_text("create app")
    assert_all_is_text(page)


def test_terminal_codes_show_in_neither_a_failures_output_nor_the_logs(cluster, page):
    written = r"\033[?25l\033[1;31mred\033(B\033[m \033]8;;file:///a\033\\link\033]8;;\007\nend\n"
    cluster.put("colored", {"command": ["sh", "-c", f"printf '{written}'; exit 1"]})
    sign_in(page, cluster.token, "apps/colored")
    expect(page.locator(".output")).to_have_text("red link end")
    expect(keyed(page, "Logs")).to_contain_text(" red link")
    assert "\x1b" not in keyed(page, "Logs").inner_text()


def test_a_change_whose_answer_is_lost_is_not_told_as_failed_or_cancelled(cluster, page):
    cluster.deploy("web", http_app(replicas=0))
    sign_in(page, cluster.token, "apps/web")
    held, dialog = [], page.get_by_role("dialog")
    page.route("**/restart", lambda route: held.append(route))
    press(page, "Restart")
    with page.expect_request("**/restart"):
        press(dialog, "Restart")
    expect(dialog.get_by_role("button")).to_have_text(["Close", "Restart"])
    press(dialog, "Close")
    expect(page.locator("dialog")).to_have_count(0)
    # Playwright runs the route's handler only during a call to the page.
    cluster.wait(lambda: page.evaluate("true") and held, "the request to be held")
    assert held[0].fetch().ok
    held[0].abort()
    expect(dialog.get_by_role("alert")).to_contain_text("may have been made")
    assert cluster.app("web")["revision"] == 2

    press(dialog, "Restart")
    expect(dialog.get_by_role("alert")).to_contain_text("has changed since the dialog opened")
    confirm(page, "Cancel")

    # Signing out also ends a request, and that is no failure to tell the next user of.
    press(page, "Restart")
    with page.expect_request("**/restart"):
        press(dialog, "Restart")
    press(dialog, "Close")
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/restart")):
        press(page, "Sign out")
    expect(page.locator("main")).to_be_empty()
    expect(page.locator("dialog")).to_have_count(0)


def test_a_dialog_that_opens_again_in_the_frame_of_its_closing_keeps_its_result(cluster, page):
    sign_in(page, cluster.token)
    page.evaluate(
        """async () => {
            const { confirm } = await import("/dashboard/parts/dialog.js");
            const run = () => (dialog.close(), "the secret");
            await confirm({ title: "New key", verb: "Make key", content: () => null, run });
            const dialog = document.querySelector("dialog");
            const closed = new Promise((done) => dialog.addEventListener("close", done));
            dialog.querySelector("form").requestSubmit();
            await closed;
        }"""
    )
    confirm(page, "Close", "the secret")


def test_an_admin_runs_a_canary_and_confirms_each_change(cluster, page):
    cluster.deploy("web", http_app())
    sign_in(page, cluster.token, "apps/web")
    press(page, "Restart")
    confirm(page, "Cancel", "revision 2. That replaces 1 replica.")
    assert cluster.app("web")["revision"] == 1

    with Load(cluster.urls, "/web", pause_s=0) as load:
        load.more(500)
    # A report that came after the canary was ready would count these requests in its period.
    cluster.wait(lambda: cluster.app("web")["requests"] >= len(load.outcomes), "them to be counted")
    cluster.deploy("web", http_app("2", canary="20%"))
    replicas = keyed(page, "Replicas")
    expect(replicas).to_contain_text("1 of 1 replica ready, 1 extra")
    revisions = replicas.locator("td[data-label=Revision]")
    assert sorted(revisions.all_inner_texts()) == ["1", "2"]
    with Load(cluster.urls, "/web", pause_s=0) as load:
        load.more(500)
    served, total = load.answered("version"), len(load.outcomes)
    shares = {number: f"{count / total:.1%}" for number, count in served.items()}
    assert served["2"] / total == pytest.approx(0.2, abs=0.1)
    counts = page.locator(".comparison td[data-label=Requests]")
    expect(counts).to_contain_text([f"{served[number]:,} (" for number in "12"])
    assert re.search(rf"2 +canary +1 +{served['2']} +{shares['2']}", cluster.cli("status").stdout)
    assert_fits_a_phone(page)

    press(page, "Promote")
    confirm(page, "Promote", "Revision 2 gets all requests.")
    expect(revisions).to_have_text(["2"])
    press(page, "Roll back")
    confirm(page, "Roll back", "It returns to revision 1.")
    expect(revisions).to_have_text(["1"])
    press(page, "Restart")
    confirm(page, "Restart")
    expect(revisions).to_have_text(["3"])
    press(page, "Scale")
    page.get_by_role("spinbutton", name="Replicas").fill("2")
    confirm(page, "Scale")
    expect(replicas).to_contain_text("2 of 2 replicas ready")

    page.get_by_role("link", name="Nodes").click()
    node = keyed(page, "Nodes", "n2")
    press(node, "Drain")
    confirm(page, "Drain", "Drain node n2?")
    expect(node.locator("[data-label=State]")).to_have_text("drained")
    press(node, "Undrain")
    confirm(page, "Undrain")
    expect(node).to_contain_text(re.compile("alive.*healthy"))


def test_traffic_survives_a_reload_and_its_figures_say_what_they_count(cluster, page):
    cluster.deploy("served", http_app())
    for number in range(50):
        cluster.node.get("/served?status=500" if number < 7 else "/served")
    sign_in(page, cluster.token)
    page.reload()
    expect(card(page, "served").locator("figcaption")).to_contain_text("50 requests, peak")
    expect(card(page, "served").locator("polyline.errors")).to_have_count(1)
    labels = ["Requests/s", "In flight", "Queued", re.compile(r"^Errors in \d+ (s|min)$")]
    expect(card(page, "served").locator("dt")).to_have_text(labels)
    expect(card(page, "served").locator("dd").last).to_have_text("7")


@pytest.mark.extended
def test_a_frozen_controller_is_told_at_once_and_leaves_a_gap_in_the_plot(browser):
    with Cluster().start() as cluster, watched_page(browser, cluster.controller) as page:
        cluster.deploy("steady", http_app())
        page.set_viewport_size({"width": 800, "height": 300})
        sign_in(page, cluster.token)
        connection, warning = page.get_by_role("status"), page.locator("#warning")
        lines = card(page, "steady").locator("polyline.requests")
        with Load(cluster.urls, "/steady", workers=1, pause_s=0.05):
            expect(lines).to_have_count(1)
            expect(connection).to_have_text("live")
            cluster.controller.pause()
            # The age is the page's own figure, so a slow test cannot make the warning look late.
            expect(warning).to_contain_text(re.compile(r"does not answer.* is [5-9] s old"))
            expect(connection).to_have_text("not live")
            page.mouse.wheel(0, 5000)
            cluster.wait(lambda: page.evaluate("scrollY") > 100, "the page to scroll")
            expect(warning).to_be_in_viewport()
            expect(warning).to_contain_text(re.compile(r"is [1-9]\d s old"))
            cluster.controller.resume()
            expect(connection).to_have_text("live")
            expect(lines).to_have_count(2)
        expect(card(page, "steady").locator("rect.gap")).to_have_count(1)
        assert 0 < plotted(page, "steady")[1] <= 40  # The load is at most 20 a second.


@pytest.mark.extended
def test_it_goes_on_through_a_change_of_leader(cluster, page):
    """This comes last, since it leaves the shared cluster with one controller."""
    follower, leader = cluster.controllers
    cluster.deploy("steady", http_app())
    sign_in(page, cluster.token)
    connection = page.get_by_role("status")
    with Load(cluster.urls, "/steady", workers=1, pause_s=0.05):
        leader.kill()
        expect(connection).to_have_text("not live")
        expect(connection).to_have_text("live")
        cluster.deploy("later", http_app())
        with Load(cluster.urls, "/later"):
            expect(card(page, "later").locator("figcaption")).to_contain_text("peak")
        assert 0 < plotted(page, "steady")[1] <= 40  # The load is at most 20 a second.

    follower.kill()
    expect(page.locator("#warning")).to_contain_text("cannot be reached")
    follower.start()
    expect(connection).to_have_text("live")
