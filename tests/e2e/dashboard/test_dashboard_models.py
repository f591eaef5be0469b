"""The dashboard's chat box, keys, usage and GPUs, in Chromium, through a following controller."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.harness.browser import (
    MARKUP,
    assert_all_is_text,
    assert_fits_a_phone,
    confirm,
    keyed,
    open_chat,
    press,
    say,
    sign_in,
    two_controllers,
)
from tests.harness.chats import chat, chat_body, model_app
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.harness.shared import emptied

# It answers each chat with status 500, and with the last message as the whole body.
REFUSING_SERVER = """
import json, os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = request["messages"][-1]["content"].encode()
        self.send_response(500)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return FakeGpus(tmp_path_factory.mktemp("gpus"), {"0": 24 * GIB})


@pytest.fixture(scope="module")
def whole_cluster(tmp_path_factory, gpus):
    with two_controllers(tmp_path_factory.mktemp("dashboard"), [{"env": gpus.env}]) as cluster:
        yield cluster


@pytest.fixture
def cluster(whole_cluster):
    return emptied(whole_cluster)


def test_the_chat_box_shows_a_model_waking_and_streams_its_reply(cluster, page):
    may_start, may_finish = cluster.directory / "may-start", cluster.directory / "may-finish"
    steering = json.dumps({"gate": str(may_finish), "ending": MARKUP})
    app = model_app("slow", replicas=0, env={"STEERING": steering})
    server = shlex.join(app["command"])
    app["command"] = f"until [ -e {may_start} ]; do sleep 0.1; done; exec {server}"
    cluster.apply({"another": model_app("other", replicas=0), "slow": app})
    # An app that gains autoscaling keeps its count, so this one stays at zero until it is asked.
    cluster.deploy("slow", app | {"replicas": {"min": 0, "max": 1}})
    open_chat(page, cluster)
    page.get_by_label("Model").select_option("slow")
    say(page, "Hi")
    transcript, replies = page.locator(".transcript"), page.locator(".reply")
    expect(transcript).to_contain_text("Waking slow")
    may_start.touch()
    expect(replies).to_have_text(["Hel"])
    may_finish.touch()
    expect(replies).to_have_text([f"Hel{MARKUP}"])
    assert_all_is_text(page)
    assert_fits_a_phone(page)
    assert "x-towpath" not in json.dumps(cluster.journal("post")).lower()

    may_finish.unlink()
    say(page, "Again")
    expect(replies).to_have_count(2)
    press(page, "Stop")
    cluster.wait(lambda: cluster.journal("left"), "the replica to see its caller leave")
    say(page, "Once more")
    expect(replies).to_have_count(3)
    cluster.replicas("slow")[0].signal(signal.SIGKILL)
    expect(transcript.locator(".notice")).to_have_text(["Stopped.", re.compile("broke|ended")])

    page.get_by_label("Model").select_option("other")
    say(page, "Hi")
    expect(transcript.locator(".notice").last).to_contain_text("has no replicas")


def test_the_chat_box_calls_a_failed_model_failed(cluster, page):
    cluster.put("broken", {"command": "exit 1", "models": ["broken"]})
    cluster.wait(lambda: cluster.app("broken")["state"] == "FAILED", "the app to fail")
    open_chat(page, cluster)
    page.get_by_label("Model").select_option("broken")
    expect(keyed(page, "Chat").locator(".badge")).to_have_text("failed")


def test_the_chat_box_tells_a_servers_reason_in_whatever_form_it_comes(cluster, page):
    command = [sys.executable, "-I", "-S", "-c", REFUSING_SERVER]
    cluster.deploy("refusing", {"command": command, "models": ["refusing"]})
    open_chat(page, cluster)
    page.get_by_label("Model").select_option("refusing")
    reasons = {
        '{"error": {"message": "too long"}}': "too long",
        '{"detail": "no chat template"}': "no chat template",
        f"out of memory {MARKUP}": f"status 500: out of memory {MARKUP}",
    }
    for number, (body, reason) in enumerate(reasons.items()):
        say(page, body)
        expect(page.locator(".transcript .notice").nth(number)).to_contain_text(reason)
    assert_all_is_text(page)

    page.route("**/v1/chat", lambda r: r.fulfill(status=502, content_type="text/html", body=MARKUP))
    say(page, "Hi")
    expect(page.locator(".transcript .notice").last).to_have_text(re.compile(r"status 502\.$"))


def test_the_picker_names_the_model_that_gets_the_message(cluster, page):
    apps = {name: model_app(name, replicas=0) for name in ("a-cold", "c-going")}
    cluster.apply(apps | {"b-warm": model_app("warm")})
    open_chat(page, cluster)
    picker, transcript = page.get_by_label("Model"), page.locator(".transcript")
    expect(picker.locator("option")).to_have_text(["a-cold", "warm", "c-going"])
    # Unlike `select_option`, keys mark an option as the user's own choice.
    for key, model in [("Home", "a-cold"), ("ArrowDown", "warm"), ("ArrowDown", "c-going")]:
        picker.press(key)
        expect(transcript).to_contain_text(f"Messages go to {model} ")
    cluster.delete("c-going")
    expect(transcript).to_contain_text("Messages go to warm ")
    expect(picker).to_have_value("warm")


def test_a_reply_ends_and_stays_though_its_app_is_deleted(cluster, page):
    may_finish = cluster.directory / "may-finish-last"
    steering = json.dumps({"gate": str(may_finish)})
    cluster.deploy("last", model_app("last", env={"STEERING": steering}, drain_timeout=600))
    open_chat(page, cluster)
    page.get_by_label("Model").select_option("last")
    say(page, "Hi")
    expect(page.locator(".reply")).to_have_text("Hel")
    cluster.call("DELETE", "/v1/apps/last")
    try:
        expect(keyed(page, "Chat").locator(".badge")).to_have_text("gone")
    finally:
        may_finish.touch()
    expect(page.locator(".reply")).to_have_text("Hello")
    say(page, "Again")
    expect(page.locator(".transcript .notice")).to_contain_text("No app has the model 'last'")
    press(page, "New chat")
    expect(page.locator(".reply")).to_have_count(0)


def test_a_key_made_here_runs_the_snippets_and_shows_in_usage(cluster, page):
    cluster.deploy("quick", model_app("quick", env={"STEERING": '{"keep": true}'}))
    sign_in(page, cluster.token, "keys")
    press(page, "New key")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("With the first key")
    dialog.get_by_label("Name").fill("ci")
    dialog.get_by_label("Models").fill("quick")
    dialog.get_by_label("Expires").fill("soon")
    press(dialog, "Make key")
    expect(dialog.get_by_role("alert")).to_contain_text("expires")
    dialog.get_by_label("Expires").fill("30d")
    press(dialog, "Make key")
    secret = dialog.locator("pre").first.inner_text()
    confirm(page, "Close")
    expect(keyed(page, "Keys", "ci")).to_contain_text("activequick")
    assert secret not in page.content()
    assert_fits_a_phone(page)
    cluster.wait(lambda: chat(cluster.node, "quick").status == 401, "keys to be needed")

    cluster.node.wait_gateway()
    page.get_by_role("link", name="Chat").click()
    prompt = 'it\'s "$HOME" `id` \\n\nü 🙂'
    say(page, prompt)
    expect(page.locator(".reply")).to_have_text("Hello")
    env = os.environ | {"OPENAI_API_KEY": secret, "NO_PROXY": "*", "no_proxy": "*"}

    def run(language, *program):
        snippet = keyed(page, language).locator("pre").inner_text()
        return subprocess.check_output([*program, "-c", snippet], env=env, text=True, timeout=120)

    assert "data: [DONE]" in run("curl", "sh")
    assert run("Python", sys.executable) == "Hello"
    sent = [post["messages"] for post in cluster.journal("post")[-3:]]
    assert sent == [[{"role": "user", "content": prompt}]] * 3

    page.get_by_role("link", name="Usage").click()
    press(page, "By key")
    legend = page.locator(".legend")
    expect(legend).to_contain_text("ci 20")
    press(keyed(page, "Usage"), "Requests")
    expect(legend).to_contain_text("ci 2")
    expect(legend).to_contain_text("(dashboard)")
    expect(page.locator(".chart rect", has_text="ci, ").first).to_be_visible()
    expect(page.get_by_role("row", name="ci quick 2 14 4 6 0")).to_be_visible()
    assert_fits_a_phone(page)

    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    assert cluster.api("POST", "/v1/chat", json=chat_body("quick"), token=reader).status == 403
    sign_in(page, reader, "chat")
    expect(page.locator("#cluster")).to_contain_text("reader")
    expect(page.locator("main")).to_have_text("This page needs an admin's token.")
    expect(page.locator("#pages a")).to_have_text(
        ["Apps", "Deployments", "Nodes", "GPUs", "Usage", "Requests"]
    )

    sign_in(page, cluster.token, "keys")
    press(page, "Revoke")
    confirm(page, "Revoke", "Revoke key ci?")
    expect(keyed(page, "Keys", "ci")).to_contain_text("revoked")
    cluster.wait(lambda: chat(cluster.node, "quick", key=secret).status == 401, "the revocation")


def test_the_picker_takes_a_models_name_with_its_spaces(cluster, page):
    model = "Llama 3  (8B) "
    cluster.deploy("spaced", model_app("plain", model))
    open_chat(page, cluster)
    page.get_by_label("Model").select_option(label="Llama 3 (8B)")
    say(page, "Hi")
    expect(page.locator(".reply")).to_have_text("Hello")
    assert cluster.journal("post")[-1]["model"] == model


def test_only_commas_part_the_models_of_a_key(cluster, page):
    """This makes a key, so it comes after the test of the first one."""
    sign_in(page, cluster.token, "keys")
    press(page, "New key")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Name").fill("spaced")
    dialog.get_by_label("Models").fill("Llama 3 , plain,")
    press(dialog, "Make key")
    confirm(page, "Close", "The secret of spaced")
    assert cluster.call("GET", "/v1/keys")["keys"][-1]["models"] == ["Llama 3", "plain"]


def test_a_gpus_bar_shows_what_is_loaded_asleep_foreign_and_free(cluster, gpus, page):
    gpus.foreign("0", 3 * GIB)
    resting = {"min": 0, "max": 1, "idle_after": 1, "scale_down_after": 1}
    sleep = SLEEP | {"gpu_memory": 2 * GIB}
    napper = gpus.app(6 * GIB, env={"ASLEEP_SIZE": 2 * GIB}, replicas=resting, sleep=sleep)
    cluster.apply({"busy": gpus.app(12 * GIB), "napper": napper})
    assert cluster.node.get("/napper").status == 200
    cluster.put("large", gpus.app(16 * GIB, models=["large-70b"]))
    sign_in(page, cluster.token, "gpus")
    device = keyed(page, "n1/0")
    parts = ["busy 12 GiB", "napper asleep 2 GiB", "other programs 3 GiB", "free 7 GiB"]
    expect(device.locator("li")).to_have_text(parts)
    whole = device.locator("svg").bounding_box()["width"]
    widths = device.locator("rect").evaluate_all("all => all.map((r) => r.getBBox().width)")
    assert [round(24 * width / whole) for width in widths] == [12, 2, 3, 7]
    expect(keyed(page, "Waiting for room", "large")).to_contain_text("large-70b")
    assert_fits_a_phone(page)
