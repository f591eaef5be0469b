"""The dashboard for the owner of models: where they are, who uses them, and at what cost."""

import json
import os
import re
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from tests.harness.browser import assert_fits_a_phone, confirm, keyed, press, say, sign_in
from tests.harness.chats import GatedStream, await_models, chat, model_app
from tests.harness.cluster import Cluster
from tests.harness.gpus import GIB, FakeGpus
from tests.harness.shared import emptied
from tests.harness.traffic.held import in_use


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return FakeGpus(tmp_path_factory.mktemp("gpus"), {"0": 24 * GIB})


@pytest.fixture(scope="module")
def whole_cluster(gpus):
    with Cluster() as cluster:
        yield cluster.start(nodes=[{"env": gpus.env, "memory": "8GiB"}])


@pytest.fixture
def cluster(whole_cluster):
    return emptied(whole_cluster)


def steered(model, **members):
    return model_app(model, env={"STEERING": json.dumps(members)})


def test_memory_shows_its_models_and_marks_those_that_are_not_loaded(cluster, gpus, page):
    cluster.deploy("small", model_app("one", "two", memory="512MiB"))
    cluster.put("slow", {"command": "exec sleep 600", "gpu_memory": 4 * GIB})
    cluster.wait(lambda: cluster.app("slow")["replicas"])
    cluster.put("next", gpus.app(4 * GIB))
    sign_in(page, cluster.token, "gpus")
    memory, device = keyed(page, "n1/memory"), keyed(page, "n1/0")
    expect(memory.locator("li")).to_have_text(["small one, two 0.5 GiB", "free 7.5 GiB"])
    expect(device.locator("li", has_text="slow starting")).to_contain_text("is not ready")
    expect(device.locator("li", has_text="next starting")).to_contain_text("waits for")
    cluster.delete("slow")
    cluster.put("crash", {"command": "exit 7", "gpu_memory": 4 * GIB})
    expect(device.locator("li", has_text="crash")).to_contain_text(re.compile("backoff.*code 7"))
    expect(device.locator("rect.loaded")).to_have_count(1)
    assert_fits_a_phone(page)


def test_a_running_job_is_not_starting(cluster, gpus, page):
    cluster.deploy("batch", {"kind": "job", "command": "exec sleep 600", "gpu_memory": GIB})
    cluster.call("POST", "/v1/apps/batch/runs", {})
    sign_in(page, cluster.token, "gpus")
    expect(keyed(page, "n1/0").locator("rect.loaded")).to_have_count(1)


def test_a_model_that_waits_for_a_higher_priority_is_not_waking(cluster, gpus, page):
    cluster.deploy("high", gpus.app(20 * GIB, priority=1, replicas={"min": 0, "max": 1}))
    with in_use(cluster, "high"):
        cluster.put("low", gpus.app(20 * GIB))
        sign_in(page, cluster.token)
        expect(keyed(page, "low")).to_contain_text("has a higher priority")
        expect(keyed(page, "low").locator(".heading .badge")).to_have_text("pending")


def test_a_stream_that_was_cut_counts_as_an_error(cluster, page):
    cluster.deploy("cut", model_app("cut"))
    assert chat(cluster.node, "cut").status == 200
    with GatedStream(cluster.node, "cut").connection:
        cluster.replicas("cut")[0].signal(signal.SIGKILL)
        sign_in(page, cluster.token, "requests?model=cut")
        rows = keyed(page, "Requests").first.locator("tbody tr")
        expect(rows).to_have_count(2)
    press(page, "Errors")
    expect(rows).to_have_text([re.compile("200The reply was cut short")])


def test_a_chat_outlasts_a_double_click_a_change_of_model_and_a_reload(cluster, page):
    gate = cluster.directory / "gate"
    apps = {
        "a": model_app("a-embed"),
        "b": steered("b", gate=str(gate)),
        "c": steered("c", keep=True),
    }
    cluster.apply(apps)
    cluster.put("huge", {"command": "true", "models": ["huge"], "gpu_memory": 99 * GIB})
    await_models(cluster, "c", "huge")
    cluster.node.wait_gateway()
    # The picker makes its first choice from the page's feed, which lags behind status.
    sign_in(page, cluster.token)
    expect(keyed(page, "Apps", "huge")).to_be_visible()
    page.goto("/#/chat")
    picker, replies = page.get_by_label("Model"), page.locator(".reply")
    expect(picker).to_have_value("b")
    page.get_by_label("Message").fill("first")
    send = page.get_by_role("button", name="Send").bounding_box()
    page.mouse.dblclick(send["x"] + 20, send["y"] + 10, delay=100)
    expect(replies).to_have_text(["Hel"])
    gate.touch()
    expect(replies).to_have_text(["Hello"])
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    picker.select_option("c")
    page.reload()
    say(page, "second")
    expect(replies).to_have_text(["Hello", "Hello"])
    assert [m["content"] for m in cluster.journal("post")[-1]["messages"]] == [
        "first",
        "Hello",
        "second",
    ]

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    picker.select_option("huge")
    say(page, "third")
    expect(page.locator(".transcript .notice")).to_contain_text(re.compile("cannot start.*99 ?GiB"))
    press(page, "Sign out")
    sign_in(page, cluster.token, "chat")
    expect(picker).to_have_value("c")
    expect(replies).to_have_count(0)

    for choice, mark in [
        ({"finish_reason": "stop"}, "is empty"),
        ({"finish_reason": "length"}, "cut"),
    ]:
        body = f"data: {json.dumps({'choices': [choice]})}\n\n"
        page.route(
            "**/v1/chat", lambda r, *_, b=body: r.fulfill(content_type="text/event-stream", body=b)
        )
        say(page, "again")
        expect(page.locator(".transcript .notice").last).to_contain_text(mark)


def test_a_key_comes_with_a_command_and_can_be_edited_and_shows_when_it_is_spent(cluster, page):
    free, dear = {"output": 0}, {"output": 10**6}
    cluster.apply({"a": model_app("a-embed", price=free), "m": model_app("m", price=dear)})
    page.context.grant_permissions(["clipboard-write"])
    sign_in(page, cluster.token, "keys")
    dialog, row = page.get_by_role("dialog"), keyed(page, "Keys", "ci")
    press(page, "New key")
    for label, value in {"Name": "ci", "Budget": "2.5", "Expires": "30"}.items():
        dialog.get_by_label(label).fill(value)
    assert_fits_a_phone(page)
    press(dialog, "Make key")
    expect(dialog).to_contain_text("It expires on")
    press(keyed(dialog, "Try it"), "Copy")
    expect(keyed(dialog, "Try it").get_by_role("button")).to_have_text("Copied")
    command = keyed(dialog, "Try it").locator("pre").inner_text()
    confirm(page, "Close")
    assert b"[DONE]" in subprocess.check_output(
        command, shell=True, env=os.environ | {"no_proxy": "*"}
    )
    (made,) = cluster.call("GET", "/v1/keys")["keys"]
    assert made["expires_at"] - made["created_at"] == pytest.approx(30 * 86400)
    expect(row).to_contain_text(re.compile("spent.*3.00 of 2.50"))

    press(row, "Edit")
    dialog.get_by_label("Budget").fill("9")
    confirm(page, "Save")
    expect(row).to_contain_text(re.compile("active.*3.00 of 9.00"))
    assert cluster.call("GET", "/v1/keys")["keys"][0]["expires_at"] == made["expires_at"]

    press(row, "Revoke")
    cluster.call("DELETE", "/v1/keys/ci")
    cluster.call("POST", "/v1/keys", {"name": "ci"})
    press(dialog, "Revoke")
    expect(dialog.get_by_role("alert")).to_contain_text("has changed since the dialog opened")
    assert cluster.call("GET", "/v1/keys")["keys"][-1]["state"] == "ACTIVE"


def test_usage_ranks_by_what_it_shows_and_the_log_can_be_filtered(cluster, page):
    far = {"provider": {"url": f"http://{cluster.new_address()}:1"}, "fallback": ["paid"]}
    apps = {"paid": model_app("paid", price={"output": 10**6}), "bad": steered("bad", status=400)}
    cluster.apply(apps | {"far": far | {"models": ["far"]}})
    keys = [cluster.call("POST", "/v1/keys", {"name": f"k{n}"})["secret"] for n in range(8)]
    await_models(cluster, "far", "paid", "bad", key=keys[-1])
    for key in keys[1:] * 9:
        assert chat(cluster.node, "bad", key=key).status == 400
    for _ in range(5):
        assert chat(cluster.node, "far", key=keys[0], stream=True).status == 200
    sign_in(page, cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"])
    expect(keyed(page, "far")).to_contain_text(re.compile("falls back to paid.*Provider http"))

    page.get_by_role("link", name="Usage").click()
    for choice in ("By key", "This month", "Cost"):
        press(keyed(page, "Usage"), choice)
    page.reload()
    first = page.locator("tbody tr").first
    expect(page.locator(".legend li").first).to_have_text("k0 15.00")
    expect(first).to_contain_text(re.compile("k0paid.*15.00"))
    total = sum(row["cost"] for row in cluster.call("GET", "/v1/usage?since=month")["usage"])
    expect(page.locator(".totals")).to_contain_text(f"Cost{total:.2f}")
    press(keyed(page, "Usage"), "Tokens")
    expect(page.locator(".legend li").first).to_have_text("k0 50")
    press(page.locator("thead"), "Requests")
    expect(first).to_contain_text("bad9")
    assert_fits_a_phone(page)

    page.get_by_role("link", name="Requests").click()
    rows = keyed(page, "Requests").first.locator("tbody tr")
    expect(keyed(page, "Time to first token", "paid")).to_contain_text(
        re.compile(r"paid5\d+\.\d\d s")
    )
    press(page, "Fallbacks")
    expect(rows).to_have_count(5)
    expect(rows.last).to_contain_text(re.compile("far → paid.*cannot be reached"))
    assert_fits_a_phone(page)
    press(page, "Errors")
    page.get_by_label("Key").fill("k3")
    expect(rows).to_have_count(9)
