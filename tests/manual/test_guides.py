"""The example that opens each guide, run as it is written, with the test's addresses and files.

The guides for several machines, upgrades, systemd and Docker are run in tests/deploy.
"""

import json
import re
import shlex
import ssl
import sys

from ruamel.yaml import YAML

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import CHAT, chat_body, model_app
from tests.harness.examples import EXAMPLES
from tests.harness.llama import CHAT_MODEL, LLAMA_SERVER
from tests.harness.pebble import Pebble
from tests.harness.servers.provider import KEY, Provider
from tests.manual.pages import ROOT, follow, opening, page, run, start

LOCAL = "http://127.0.0.1:8000"
# One thread and a short context keep the tests' small model quick on a busy machine.
LLAMA = {
    "command: llama-server": f"command: {LLAMA_SERVER} --threads 1 --ctx-size 512 --no-warmup",
    "/models/chat.gguf": CHAT_MODEL,
}
WSGI_APP = """
def app(environ, start_response):
    start_response("200 OK", [])
    return [b"my own app"]
"""


def test_deploying_a_directory(shared, tmp_path):
    (tmp_path / "main.py").write_text(WSGI_APP)
    (tmp_path / "requirements.txt").write_text(
        f"--no-index\n--find-links {ROOT}/.tools/django-wheels\ngunicorn\n"
    )
    output = follow(shared, opening("deploy").replacing({LOCAL: shared.node.url}), tmp_path)
    assert "my own app" in output and len(shared.replicas("web")) == 2


def test_workers_and_jobs(shared, tmp_path):
    output = follow(shared, opening("jobs"), tmp_path)
    assert "200 OK" in output and "SUCCEEDED" in output
    shared.wait(lambda: "200 OK" in shared.cli("logs", "poller").stdout, "the worker's request")
    assert shared.node.get("/files/").status == 404


def test_rolling_out_and_back(shared, tmp_path):
    output = follow(shared, opening("rollouts"), tmp_path)
    assert re.search(r"VERSION.*one.*two", output)
    assert shared.call("GET", "/v1/apps/files")["env"] == {"VERSION": "one"}


def test_scaling(shared, tmp_path):
    output = follow(shared, opening("scaling").replacing({LOCAL: shared.node.url}), tmp_path)
    assert "Directory listing for /" in output


def test_finding_the_cause_of_a_failure(shared, tmp_path):
    example, cause = opening("troubleshooting"), "No module named http.srever"
    apply, look = example.blocks("sh")
    (tmp_path / "apps.yaml").write_text(example.block("yaml"))
    run(shared, apply, tmp_path)
    assert cause in example.text
    for command in look.splitlines():
        shared.wait(lambda command=command: cause in run(shared, command, tmp_path), command)


def test_watching(cluster, tmp_path):
    cluster.start(report_interval=3)  # A node that is late with a report fails the check too.
    cluster.wait(lambda: cluster.cli("status", "--check"), "all to be well")
    shell = start(cluster, opening("monitoring").block("sh"), tmp_path, {"BROWSER": "true"})
    link = cluster.wait(
        lambda: re.findall(r"(?m)^(http://127\S+?/)\S*\n", shell.log)[0], "the link"
    )
    assert "Towpath" in web.request("GET", link).text


def test_backing_up(shared, tmp_path):
    shared.deploy("kept", http_app())
    before = shared.replicas("kept")
    follow(shared, opening("backups"), tmp_path)
    assert "kept" in (tmp_path / "cluster.backup").read_text()
    shared.wait(lambda: shared.replicas("kept") == before, "the same replica")


def test_choosing_a_replica_from_python(shared, tmp_path):
    hello = {"command": "python3 server.py", "cwd": str(EXAMPLES / "hello")}
    shared.deploy("hello", hello | {"env": {"GREETING": "Hello"}})
    program = shlex.join([sys.executable, "-c", opening("client").block("python")])
    assert re.fullmatch(r"(hello-\w+) \S+\nHello from \1 on n1\s+", run(shared, program, tmp_path))


def test_serving_a_model_and_giving_it_a_key_and_a_fallback(cluster, tmp_path):
    """Each of these guides builds on the one before."""
    with Provider(cluster) as provider:
        here = {LOCAL: cluster.start().node.url}
        output = follow(cluster, opening("models").replacing(LLAMA | here), tmp_path)
        assert '"object":"chat.completion"' in output

        output = follow(cluster, opening("keys").replacing(here), tmp_path)
        assert '"object":"chat.completion"' in output
        cluster.wait(lambda: re.search(r"ci +chat +1 ", cluster.cli("usage").stdout), "its usage")

        changes = LLAMA | here | {"https://api.openai.com/v1": provider.url}
        example = opening("providers").replacing(changes)
        output = follow(cluster, example, tmp_path, {"OPENAI_API_KEY": KEY})
        assert "x-towpath-model: gpt" in output
        (seen,) = provider.seen
        assert seen.headers["authorization"] == f"Bearer {KEY}"
        assert json.loads(seen.body)["model"] == "gpt-4o-mini"


def test_sharing_a_gpu(cluster, tmp_path):
    node = cluster.start(agent={"gpus": ["0=24GiB"]}).node
    changes = LLAMA | {"/models/code.gguf": CHAT_MODEL, LOCAL: node.url}
    output = follow(cluster, opening("gpus").replacing(changes), tmp_path)
    assert output.count('"object":"text_completion"') == 2
    assert cluster.replicas("code") and not cluster.replicas("chat")


def test_serving_https(cluster, network, tmp_path):
    ca, host = Pebble(cluster), "shop.example.com"
    node = cluster.start().node
    ca.point(host, node.address)
    (root,) = ca.tls.get_ca_certs(binary_form=True)
    (tmp_path / "root.pem").write_text(ssl.DER_cert_to_PEM_cert(root))
    curl = f"curl --cacert root.pem --connect-to ::{node.address}:8443 "
    output = follow(cluster, opening("https").replacing({"\ncurl ": f"\n{curl}"}), tmp_path)
    assert "Directory listing for /" in output

    for_models = page("guides/https.md").replacing({"llm.example.com": host}).blocks("yaml")[-1]
    fields = YAML(typ="safe").load(for_models)
    cluster.apply({"one": model_app("one", **fields), "other": model_app("other")}, prune=True)
    ask = f"{curl} --fail https://{host}{CHAT} -d '{json.dumps(chat_body('other'))}'"
    cluster.wait(lambda: "usage" in run(cluster, ask, tmp_path), "another app's model")
