"""The dashboard where it could mislead an operator, and its pages for deployments and jobs."""

import calendar
import re
from datetime import datetime

import pytest
import trustme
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
)
from tests.harness.chats import model_app
from tests.harness.shared import emptied

CHANGED = "has changed since the dialog opened"


@pytest.fixture
def cluster(file_cluster):
    return emptied(file_cluster)


def reader(cluster):
    return cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]


def test_a_check_that_answers_500_is_trouble_and_a_wake_is_not(cluster, page):
    may_start = cluster.directory / "may-start"
    slow = http_app(replicas={"min": 0, "max": 1, "idle_after": 0})
    waits = f'until [ -e {may_start} ]; do sleep 0.1; done; exec "$@"'
    slow["command"] = ["sh", "-c", waits, "-", *slow["command"]]
    may_start.touch()
    cluster.deploy("slow", slow | {"replicas": 1})
    cluster.put("slow", slow)
    cluster.wait(lambda: cluster.app("slow")["state"] == "IDLE")
    may_start.unlink()
    cluster.put("slow", slow | {"replicas": {"min": 1, "max": 1}})
    cluster.put("sick", http_app(env={"UNHEALTHY": "1"}, health="/health?key=secret"))
    cluster.put("noisy", {"command": "seq 40; exit 1"})
    sign_in(page, cluster.token)
    expect(keyed(page, "sick")).to_contain_text("GET /health, answers HTTP 500")
    expect(keyed(page, "slow").locator(".heading .badge")).to_have_text("waking")
    expect(keyed(page, "Apps in trouble")).to_contain_text("2 of 3")
    expect(keyed(page, "slow").locator(".remarks")).not_to_contain_text("not ready")
    expect(keyed(page, "noisy").locator(".output")).to_contain_text("40")

    def height(name):
        return keyed(page, name).bounding_box()["height"]

    cluster.wait(lambda: height("slow") < height("noisy") - 50, "only its own card to grow")

    press(page, "In trouble")
    page.get_by_label("Filter apps").fill("Sic")
    page.get_by_role("heading").get_by_role("link", name="sick").click()
    expect(keyed(page, "Spec")).to_be_visible()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.locator("article h3")).to_have_text(["sick"])
        expect(page.get_by_label("Filter apps")).to_have_value("Sic")


def test_a_dialog_acts_only_on_what_it_showed(cluster, page):
    cluster.deploy("web", http_app())
    cluster.put("web", http_app("2", canary="10%", env={"UNHEALTHY": "1"}))
    sign_in(page, cluster.token, "apps/web")
    dialog = page.get_by_role("dialog")
    press(page, "Promote")
    expect(dialog).to_contain_text("no ready replica")
    cluster.deploy("web", http_app("3", canary="10%"))
    press(dialog, "Promote")
    expect(dialog.get_by_role("alert")).to_contain_text("is revision 3, not 2")
    confirm(page, "Cancel")

    for number, verb in enumerate(["Scale", "Restart", "Roll back"]):
        press(page, verb)
        expect(dialog.get_by_role("button", name=verb)).to_be_enabled()
        cluster.put("web", http_app("3", canary="10%", priority=number + 1))
        press(dialog, verb)
        expect(dialog.get_by_role("alert")).to_contain_text(CHANGED)
        confirm(page, "Cancel")
    assert cluster.app("web")["state"] == "CANARY"

    cluster.cli("promote", "web", "--wait")
    cluster.cli("rollback", "web", "--wait")
    press(page, "Return to 3")
    confirm(page, "Roll back", "It returns to revision 3.")
    assert cluster.app("web")["revision"] == 3


def test_a_rollback_works_after_a_secret_has_changed(cluster, page):
    cluster.cli("secret", "set", "SALT", input="one")
    for number in "12":
        cluster.deploy("salted", http_app(number, secrets=["SALT"]))
    cluster.cli("secret", "set", "SALT", input="two")
    cluster.settle("salted")
    sign_in(page, cluster.token, "apps/salted")
    press(page, "Roll back to 1")
    confirm(page, "Roll back", "It returns to revision 1, as 4.")
    cluster.settle("salted")
    assert cluster.node.get("/salted").json["version"] == "1"


def test_undo_names_every_app_and_refuses_if_one_was_scaled_meanwhile(cluster, page):
    cluster.deploy("web", http_app())
    cluster.apply({"web": http_app("2")} | {f"a{n}": http_app(replicas=0) for n in range(9)})
    sign_in(page, cluster.token, "deployments")
    dialog = page.get_by_role("dialog")
    press(keyed(page, "Deployments").locator("tbody tr").first, "Undo")
    expect(dialog).to_contain_text(re.compile("a8 is deleted.*web is then at revision 1"))
    cluster.scale("web", 2)
    press(dialog, "Undo")
    expect(dialog.get_by_role("alert")).to_contain_text(CHANGED)


def test_scaling_keeps_a_range_and_warns_of_zero(cluster, page):
    bounds = {"min": 0, "max": 2, "idle_after": 0}
    cluster.apply({"idle": http_app(replicas=bounds), "fixed": http_app()})
    before = cluster.call("GET", "/v1/apps/idle")
    sign_in(page, cluster.token, "apps/idle")
    dialog = page.get_by_role("dialog")
    press(page, "Scale")
    dialog.get_by_label("Fewest").press("Enter")
    expect(dialog).to_have_count(0)
    assert cluster.call("GET", "/v1/apps/idle") == before
    press(page, "Scale")
    dialog.get_by_label("Most").fill("5")
    confirm(page, "Scale")
    assert cluster.call("GET", "/v1/apps/idle")["replicas"] == before["replicas"] | {"max": 5}

    page.goto("/#/apps/fixed")
    expect(page.locator("article h2")).to_have_text("fixed")
    press(page, "Scale")
    dialog.get_by_label("Replicas").fill("0")
    confirm(page, "Cancel", "fixed is down")


def test_draining_the_last_node_says_what_stops_and_then_shows_the_outage(cluster, page):
    cluster.deploy("web", http_app())
    # The page's feed lags behind status by up to a second.
    sign_in(page, cluster.token)
    expect(keyed(page, "web")).to_contain_text("1 of 1 replica ready")
    page.goto("/#/nodes")
    press(page, "Drain")
    confirm(page, "Drain", "every route goes down: web")
    cluster.wait(lambda: cluster.node.status()["proxy"]["state"] == "DRAINING")
    page.goto("/#/apps")
    page.reload()
    expect(keyed(page, "web")).to_be_visible()
    assert cluster.node.get("/web").status == 200
    expect(page.locator("main")).not_to_contain_text("No proxy serves")
    cluster.node.undrain()
    page.goto("/#/nodes")
    cluster.delete("web")
    cluster.deploy("idle", http_app(replicas=0))
    expect(page.locator("#pages .badge")).to_have_count(0)
    page.goto("/#/apps")
    expect(keyed(page, "idle")).to_be_visible()
    page.goto("/#/nodes")
    press(page, "Drain")
    confirm(page, "Drain", "every route goes down: idle")
    page.get_by_role("link", name="Apps").click()
    expect(page.locator("main .notice.bad")).to_contain_text("No proxy serves")
    expect(keyed(page, "Apps in trouble")).to_contain_text("1 of 1")


def test_a_deployment_shows_its_changes_and_can_be_undone_by_an_admin(cluster, page):
    cluster.cli("secret", "set", "PASSWORD", input="hunter2")
    cluster.deploy("web", http_app(secrets=["PASSWORD"]))
    apps = {"web": http_app("2", secrets=["PASSWORD"]), "extra": http_app(replicas=0)}
    cluster.cli("apply", cluster.app_file(apps), "-m", MARKUP, "--wait")
    sign_in(page, cluster.token, "deployments")
    row = keyed(page, "Deployments").locator("tbody tr").first
    expect(row).to_contain_text(re.compile("succeeded.*bold.*extra at 1: created.*web at 2: env"))
    expect(keyed(page, "Secrets", "PASSWORD")).to_contain_text("web")
    assert "hunter2" not in page.content()
    assert_all_is_text(page)
    assert_fits_a_phone(page)
    press(row, "Undo")
    confirm(page, "Undo", "extra is deleted.")
    cluster.settle()
    assert {name: app["revision"] for name, app in cluster.status()["apps"].items()} == {"web": 1}

    sign_in(page, reader(cluster), "deployments")
    expect(row).to_contain_text("undo deployment")
    expect(page.locator("td button").or_(keyed(page, "Secrets"))).to_have_count(0)


def test_a_job_is_run_from_its_page_and_a_worker_has_no_traffic(cluster, page):
    month = (datetime.now().month + 5) % 12 + 1  # The page would leave out today's date.
    job = {"kind": "job", "command": "echo swept; exit 3", "schedule": f"0 12 15 {month} *"}
    worker = {"kind": "worker", "command": "echo busy; exec sleep 600", "min_healthy": 0.1}
    cluster.apply({"sweep": job, "mill": worker})
    sign_in(page, cluster.token)
    expect(keyed(page, "mill")).to_contain_text("worker")
    expect(keyed(page, "mill").locator(".figures")).to_have_count(0)
    page.goto("/#/apps/sweep")
    expect(keyed(page, "Next run")).to_contain_text(f"{calendar.month_abbr[month]} 15")
    press(page, "Run now")
    confirm(page, "Run now")
    expect(keyed(page, "Runs")).to_contain_text(re.compile("code 3.*failed"))
    expect(keyed(page, "Logs")).to_contain_text("(stopped) swept")
    assert_fits_a_phone(page)
    page.get_by_label("Replica or run").fill("another")
    expect(keyed(page, "Logs")).to_contain_text("No output yet.")
    sign_in(page, reader(cluster), "apps/sweep")
    expect(keyed(page, "Runs")).to_contain_text("failed")
    expect(page.locator("main button")).to_have_count(0)


def test_certificates_show_when_they_end(cluster, page):
    pem = cluster.directory / "site.pem"
    issued = trustme.CA().issue_cert("shop.test", not_after=datetime(2099, 6, 15))
    issued.private_key_and_cert_chain_pem.write_to_path(pem)
    cluster.node.settings["tls_cert"] = [str(pem)]
    cluster.node.restart()
    sign_in(page, reader(cluster), "nodes")
    expect(keyed(page, "Certificates", "shop.test")).to_contain_text(re.compile("by you.*2099"))
    assert_fits_a_phone(page)


def test_the_keys_page_names_a_node_that_a_revocation_has_not_reached(cluster, page):
    cluster.deploy("a", model_app("m"))
    cluster.call("POST", "/v1/keys", {"name": "ci"})
    sign_in(page, cluster.token, "keys")
    press(page, "Revoke")
    cluster.node.freeze()
    try:
        press(page.get_by_role("dialog"), "Revoke")
        confirm(page, "Close", "has not reached n1")
        expect(page.locator("main")).to_contain_text("has not reached n1")
    finally:
        cluster.node.thaw()
    expect(page.locator("main")).not_to_contain_text("has not reached")
