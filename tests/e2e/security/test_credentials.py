"""Who trusts a controller, and what a node's own token and certificate allow."""

import json
import ssl
import subprocess
import time

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import bearer, chat, model_app
from tests.harness.etcd import Etcd
from tests.harness.traffic.load import Load
from towpath.controller.security.authority import LIFETIME_S, issue
from towpath.controller.state.records import Authority
from towpath.system.tls import NODE_NAME, client_context, replica_name


def credentials(node):
    return json.loads((node.state_dir / "credentials.json").read_text())["credentials"]


def token(cluster, role):
    return cluster.call("POST", "/v1/tokens", {"role": role})["token"]


def shifted(offset):
    """The variables that set a program's clock off, with libfaketime."""
    library = subprocess.check_output(
        ["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True
    )
    return {"LD_PRELOAD": library.strip(), "FAKETIME": offset, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}


def reaches(node, replica, own):
    """Whether these credentials lead through the node's peer port to the replica."""
    tls = client_context(own["ca"], own.get("certificate"))
    with web.Connection(f"https://{node.address}:7402", tls=tls) as connection:
        raw, name = connection.raw, replica_name(node.name, replica.port)
        try:
            raw.sock = tls.wrap_socket(
                raw._create_connection((raw.host, 7402)), server_hostname=name
            )
            return connection.request("GET", "/health").status == 200
        except OSError:
            return False


def test_plain_http_from_elsewhere_is_told_the_remedy_and_curl_works_with_the_ca(cluster, network):
    cluster.start()
    controller, node, admin = cluster.controller, cluster.node, bearer(cluster.token)
    urls = [f"{controller.url}/v1/status", f"{node.agent_url}/metrics", f"{node.peer_url}/"]
    for url in urls:
        reply = web.request("GET", url, headers=admin)
        assert reply.status == 426 and "towpath ca" in reply.text and "--plain-http" in reply.text

    (ca := cluster.directory / "ca.pem").write_text(cluster.cli("ca").stdout)
    curl = ["curl", "-fsS", "--noproxy", "*", "--cacert", ca, "--oauth2-bearer", cluster.token]
    status = subprocess.check_output([*curl, urls[0].replace("http:", "https:")])
    assert list(json.loads(status)["nodes"]) == ["n1"]

    for daemon in (controller, node):
        daemon.restart(plain_http=[f"{network.hub.address}/32"])
    for url in urls[:2]:
        cluster.wait(lambda url=url: web.request("GET", url, headers=admin).status == 200, url)


def test_each_reason_not_to_trust_a_controller_is_named(cluster, network):
    cluster.start(nodes=0)

    def refusal(**env):
        result = cluster.cli("status", check=False, env=env)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        return result.stderr

    assert "does not know the token" in refusal(TOWPATH_TOKEN="wrong")
    assert "not yet valid at this machine's time" in refusal(**shifted("-30d"))
    assert "has expired by this machine's time" in refusal(**shifted("+400d"))
    stranger = cluster.add_node(wait=False, env={"TOWPATH_TOKEN": "wrong"})
    assert stranger.exit_code() == 1 and "does not know the token" in stranger.log

    # Another cluster at the same address, even with the same token, does not replace a saved CA.
    node, saved = cluster.add_node(), {"TOWPATH_TOKEN": "", "TOWPATH_CONTROLLER": ""}
    cluster.cli("login", cluster.controller.url)
    assert "n2" in cluster.cli("status", env=saved).stdout
    cluster.controller.restart(state_dir=cluster.directory / "other")
    assert "not trusted" in (said := refusal(**saved)) and "towpath login" in said
    cluster.wait(lambda: "not of this node's cluster" in node.log, "the agent to refuse it")
    assert not cluster.status()["nodes"]
    node.restart(cluster=cluster.status()["cluster"])
    node.wait_ready()
    cluster.cli("login", cluster.controller.url, env=saved, input=f"{cluster.token}\n")
    assert "n2" in cluster.cli("status", env=saved).stdout
    cluster.cli("logout")
    assert "TOWPATH_TOKEN" in refusal(**saved)


def test_a_node_speaks_only_as_itself_until_it_is_forgotten(cluster, network):
    cluster.start(nodes=0, node_timeout=3)
    joining = {"TOWPATH_TOKEN": token(cluster, "agent")}
    n1, n2 = (cluster.add_node(env=joining) for _ in range(2))
    cluster.deploy("chat", model_app("m", nodes=["n1"]))
    (replica,), own = cluster.replicas("chat"), credentials(n2)

    def status(path, token, method="GET"):
        return cluster.api(method, path, token=token, json={} if method == "POST" else None).status

    assert status("/v1/watch/ASSIGNMENT/n2", own["token"]) == 200
    for other in (own["token"], joining["TOWPATH_TOKEN"]):
        assert status("/v1/watch/ASSIGNMENT/n1", other) == 403
        assert status("/v1/nodes/n1/report", other, "POST") == 403
        assert status("/v1/backup", other) == 403
    assert reaches(n1, replica, own)
    assert not reaches(n1, replica, {"ca": own["ca"]})

    n2.power_off()
    cluster.wait(lambda: n2.status()["state"] == "LOST", "n2 to be lost")
    twin = cluster.add_node("twin", wait=False, node="n2", env=joining)
    assert twin.exit_code() == 1 and "towpath forget n2" in twin.log
    cluster.cli("forget", "n2")
    assert status("/v1/status", own["token"]) == 401
    cluster.wait(lambda: not reaches(n1, replica, own), "its certificate to be refused")

    twin.start()
    cluster.wait(lambda: chat(twin, "m").status == 200, "the new n2 to serve")
    twin.power_off()
    cluster.wait(lambda: n2.status()["state"] == "LOST", "it to be lost")
    heir = cluster.add_node("heir", wait=False, node="n2")  # It has the admin's token.
    cluster.wait(lambda: chat(heir, "m").status == 200, "the heir to serve")
    assert status("/v1/status", credentials(twin)["token"]) == 401


def test_a_node_that_was_off_for_over_a_year_comes_back_with_no_token_given(cluster, network):
    cluster.start(nodes=2)
    n1, n2 = cluster.nodes.values()
    n2.power_off()
    stored = json.loads(cluster.call("GET", "/v1/backup")["records"]["cluster/self"])
    path, then = n2.state_dir / "credentials.json", time.time() - 1.1 * LIFETIME_S
    saved = json.loads(path.read_text())
    expired = issue(Authority(**stored["authority"]), "n2", "old", [NODE_NAME], then)
    saved["credentials"] |= {"certificate": expired, "renew_at": then}
    path.write_text(json.dumps(saved))
    del n2.env["TOWPATH_TOKEN"]
    n2.start().wait_ready()
    cluster.deploy("chat", model_app("m", nodes=["n2"]))
    assert chat(n1, "m").status == 200
    assert credentials(n2)["renew_at"] > time.time()


@pytest.mark.extended
def test_followers_share_the_ca_and_pass_on_who_is_speaking(cluster, network, tmp_path):
    with Etcd(tmp_path / "etcd", ip=network.hub.address) as etcd:
        cluster.start(nodes=0, store=etcd.store(), lease_ttl=3)
        leader, follower = cluster.controller, cluster.add_controller()
        cluster.controllers.reverse()  # Agents and commands now ask the follower first.
        cluster.start(nodes=2, controllers=0, agent={})
        cluster.deploy("a", http_app(replicas=2))
        tls = ssl.create_default_context(cadata=cluster.cli("ca").stdout)
        own = bearer(credentials(cluster.node)["token"])
        for name, status in {"n1": 200, "n2": 403}.items():
            url = f"https://{follower.address}:7400/v1/watch/ASSIGNMENT/{name}"
            assert web.request("GET", url, tls=tls, headers=own).status == status
        with Load(cluster.urls, "/a") as load:
            leader.kill()
            cluster.wait(lambda: follower.api("GET", "/healthz").json["status"] == "leader")
            cluster.deploy("a", http_app("2", replicas=2))
        load.assert_clean()
