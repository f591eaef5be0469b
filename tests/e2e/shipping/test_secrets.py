"""A secret reaches the processes that name it, and nothing else."""

import os
import pty
import subprocess
import sys

from tests.e2e.disruptions import wait_saved
from tests.e2e.shipping.projects import listed
from tests.harness.apps import REPLICA, http_app
from tests.harness.traffic.load import Load

OLD, NEW = "the-first-value", "the-second-value"


def value(node):
    return node.get("/web/env").json["env"]["KEY"]


def stored_on(daemon, text):
    files = (path for path in daemon.state_dir.rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


def test_a_value_goes_only_where_it_is_needed_and_nothing_gives_it_back(cluster):
    cluster.start(nodes=2)
    n1, n2 = cluster.nodes.values()
    web = http_app(command=f"echo key is $KEY; exec {' '.join(REPLICA)}", secrets=["KEY"])
    file = cluster.app_file({"web": web | {"nodes": ["n1"]}, "other": http_app(nodes=["n2"])})
    assert "`towpath secret set KEY`" in cluster.cli("apply", file, check=False).stderr
    dotenv = f'\ufeff# Mine\r\nexport KEY="{OLD}" # Old\r\n\r\nMULTI="a\r\nb"\r\n'
    (cluster.directory / ".env").write_bytes(dotenv.encode())
    assert cluster.cli("secret", "import", ".env").stdout == "KEY: set\nMULTI: set\n"
    cluster.cli("apply", file, "--wait")
    assert value(n2) == OLD and stored_on(n1, OLD) and not stored_on(n2, OLD)
    assert [(s["name"], s["apps"]) for s in listed(cluster, "secret", "list")] == [
        ("KEY", ["web"]),
        ("MULTI", []),
    ]
    assert "web still run" in cluster.cli("secret", "delete", "KEY", check=False).stderr
    cluster.cli("secret", "delete", "MULTI")

    paths = ["status", "apps", "apps/web/revisions", "secrets", "deployments", "watch/EVENTS"]
    seen = [cluster.api("GET", f"/v1/{path}").text for path in [*paths, "watch/ASSIGNMENT/n1"]]
    seen += [cluster.api("POST", "/v1/nodes/n1/secrets").text, cluster.cli("logs", "web").stdout]
    assert "key is ***" in seen[-1]
    assert OLD not in "".join([*seen, cluster.controller.log, n1.log])

    wait_saved(n1)
    cluster.controller.kill()
    n1.power_off()
    n1.start()
    cluster.wait(lambda: value(n1) == OLD, "the node to start it by itself")


def test_a_new_value_rolls_out_and_the_old_one_is_erased_and_never_revived(cluster):
    cluster.start()
    node, picky = cluster.node, f'test "$KEY" != broken && exec {" ".join(REPLICA)}'
    cluster.cli("secret", "set", "KEY", input=f"{OLD}\n")
    for number in "12":
        cluster.deploy("web", http_app(number, command=picky, secrets=["KEY"]))
    with Load(cluster.urls, "/web") as load:
        assert cluster.cli("secret", "set", "KEY", "--wait", input="broken", check=False).returncode
        assert value(node) == OLD
        said = cluster.cli("secret", "set", "KEY", "--wait", input=f"{NEW}\n").stdout
        assert "web: rolling out" in said and value(node) == NEW
        for command, number in [(["rollback", "web"], "1"), (["undo", "2"], "1")]:
            cluster.cli(*command, "--wait")
            assert (value(node), node.get("/web").json["version"]) == (NEW, number)
    load.assert_clean()
    assert OLD not in (backup := cluster.api("GET", "/v1/backup").text) and NEW in backup
    cluster.wait(lambda: not stored_on(node, OLD), "the node to erase it")


def test_a_terminal_is_asked_before_a_secret_in_use_is_replaced(cluster):
    cluster.start().cli("secret", "set", "KEY", input=OLD)
    cluster.deploy("web", http_app(secrets=["KEY"]))
    (file := cluster.directory / ".env").write_text(f"KEY={NEW}\n")
    command = [sys.executable, "-m", "towpath", "secret", "import", file, "--wait"]
    ours, theirs = pty.openpty()
    for answer, code, expected in [(b"\n", 130, OLD), (b"y\n", 0, NEW)]:
        os.write(ours, answer)
        done = subprocess.run(command, env=cluster.client_env, stdin=theirs, capture_output=True)
        assert b"KEY is in use by web." in done.stderr
        assert (done.returncode, value(cluster.node)) == (code, expected)
    os.close(ours)
    os.close(theirs)
