"""The ways in which the official clients name a model and carry a key: in Python, Node and a
browser. Each call must reach the server under its served name, and without the key."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.harness.cluster import Cluster
from tests.harness.llama import TOOLS
from tests.harness.waiting import PATIENCE_S

HERE = Path(__file__).parent
SEEN = {"type": "seen", "served": True, "has_key": False}
CALLS = ["json", "azure", "anthropic", "upload", "session", "transcription"]
CALLS += ["get", "delete", "websocket"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.site = f"http://{cluster.serve('site')}"
        server = {"command": [sys.executable, str(HERE / "servers/any_call.py")]}
        cluster.start(gateway_origins=[cluster.site])
        cluster.deploy("a", server | {"models": ["org/m:1"], "served_model": "served-name"})
        cluster.key = cluster.call("POST", "/v1/keys", {"name": "k"})["secret"]
        yield cluster


def bundled(platform):
    command = [TOOLS / "node/bin/esbuild", "--bundle", f"--platform={platform}", HERE / "calls.mjs"]
    env = {"NODE_PATH": TOOLS / "node/lib/node_modules", "PATH": TOOLS / "node/bin"}
    return subprocess.check_output(command, env=env, text=True)


def test_in_node(cluster):
    arguments = json.dumps([cluster.node.url, cluster.key, "org/m:1"])
    script = f"{bundled('node')}; callAll(...{arguments}).then(JSON.stringify).then(console.log)"
    node = [TOOLS / "node/bin/node", "-"]
    seen = subprocess.check_output(node, input=script, text=True, timeout=PATIENCE_S)
    assert json.loads(seen) == dict.fromkeys(CALLS, SEEN)


def test_in_a_browser(cluster, browser):
    with browser.new_page() as page:
        page.goto(cluster.site)
        page.add_script_tag(content=bundled("browser"))
        seen = page.evaluate("(all) => callAll(...all)", [cluster.node.url, cluster.key, "org/m:1"])
    assert seen == dict.fromkeys(CALLS, SEEN)


def test_in_python(cluster):
    model = "org/m:1"
    with openai.OpenAI(base_url=f"{cluster.node.url}/v1", api_key=cluster.key) as client:
        raw = client.with_raw_response
        replies = [
            raw.realtime.calls.create(sdp="v=0", session={"type": "realtime", "model": model}),
            raw.images.edit(image=("a.png", bytes(2000)), prompt="Hi", model=model),
            raw.batches.retrieve("b1", extra_query={"model": model}),
            raw.batches.cancel("b1", extra_query={"model": model}),
        ]
        assert [json.loads(reply.content) for reply in replies] == [SEEN] * len(replies)
        with pytest.raises(openai.APIStatusError, match="cannot change or delete"):
            client.models.delete(model)


def test_a_websocket_that_names_no_model_gets_a_426(cluster):
    headers = {"Authorization": f"Bearer {cluster.key}", "Sec-WebSocket-Version": "13"}
    headers |= {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    assert cluster.node.get("/v1/responses", headers=headers).status == 426
