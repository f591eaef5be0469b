"""TLS, tokens and secrets, from the outside."""

import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme

from tests.harness import web
from tests.harness.apps import REPLICA, http_app
from tests.harness.etcd import Etcd
from tests.harness.traffic.load import Load


def issue(authority, path, *names):
    draft = path.with_suffix(".new")
    authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(draft)
    draft.replace(path)
    return path


def authority_in(directory, name="ca.pem"):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / name)
    return authority, directory / name


def test_agents_and_clients_verify_the_controllers_certificate(cluster):
    authority, ca_file = authority_in(cluster.directory)
    _, other_ca = authority_in(cluster.directory, "other.pem")
    address = cluster.new_address()
    pem = issue(authority, cluster.directory / "api.pem", address)
    cluster.start(listen=f"{address}:7400", api_cert=pem, ca_file=ca_file)
    cluster.deploy("a", http_app())
    assert cluster.controller.url.startswith("https://")
    assert "RUNNING" in cluster.cli("status").stdout
    # Over TLS, a reply of this size is sent in pieces.
    cluster.put("wide", {"targets": [f"{address}:{n + 1}" for n in range(1000)]})
    groups = cluster.call("GET", "/v1/watch/TARGET_GROUPS/wide")["value"]
    assert len(groups["wide/http"]["targets"]) == 1000

    refused = cluster.cli("status", check=False, env={"TOWPATH_CA_FILE": str(other_ca)})
    assert refused.returncode and "certificate" in refused.stderr
    stranger = cluster.add_node(wait=False, ca_file=other_ca)
    cluster.wait(lambda: "certificate" in stranger.log, "the agent to refuse the certificate")
    assert list(cluster.status()["nodes"]) == ["n1"]


@pytest.mark.extended
def test_without_a_ca_file_the_systems_authorities_are_trusted(cluster, tmp_path):
    authority, ca_file = authority_in(cluster.directory)
    cluster.trust(ca_file)
    with Etcd(tmp_path / "etcd") as etcd:
        cluster.settings["store"] = etcd.store()
        for address in (cluster.new_address(), cluster.new_address()):
            pem = issue(authority, cluster.directory / f"{address}.pem", address)
            controller = cluster.add_controller(listen=f"{address}:7400", api_cert=pem)
            cluster.wait(lambda each=controller: each.api("GET", "/v1/status").status == 200, "it")
        cluster.add_node()
        cluster.deploy("a", http_app())
        assert "RUNNING" in cluster.cli("status").stdout
        variables = psutil.Process(cluster.replicas("a")[0].pid).environ()
        assert variables["SSL_CERT_FILE"] == str(ca_file)


def test_a_proxy_picks_its_certificate_by_sni_and_renews_it_without_a_reload(cluster):
    authority, ca_file = authority_in(cluster.directory)
    pems = [issue(authority, cluster.directory / f"{n}.pem", f"{n}.test") for n in ("one", "two")]
    cluster.start(agent={"tls_cert": pems})
    cluster.deploy("a", http_app())
    node, reloads = cluster.node, cluster.node.reloads()

    def curl(host, trusted):
        command = ["curl", "-s", "--noproxy", "*", "--cacert", trusted, "-w", " %{http_code}"]
        command += ["--resolve", f"{host}:8443:{node.address}", f"https://{host}:8443/a"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout

    for host in ("one.test", "two.test"):
        assert '"x-forwarded-proto": "https"' in (answer := curl(host, ca_file))
        assert answer.endswith(" 200")
    assert cluster.watch("PROXIES")["value"]["https"]["n1"]["port"] == 8443

    renewer, renewed_ca = authority_in(cluster.directory, "renewed.pem")
    issue(renewer, pems[1], "two.test")
    cluster.wait(lambda: curl("two.test", renewed_ca).endswith(" 200"), "the new certificate")
    served = ssl.get_server_certificate((node.address, 8443))
    pems[0].write_text(served)  # It has no key.
    cluster.wait(lambda: "one.pem" in node.status()["message"], "the refusal to show in status")
    assert curl("one.test", ca_file).endswith(" 200")
    assert node.reloads() == reloads


@pytest.mark.extended
def test_tokens_rotate_under_load_and_wrong_ones_lock_nobody_out(cluster):
    cluster.start()
    cluster.deploy("a", http_app())
    old, new = (cluster.call("POST", "/v1/tokens", {"role": "agent"}) for _ in range(2))
    with Load(cluster.urls, "/a", app="a") as load, ThreadPoolExecutor() as pool:
        for token in (old, new):
            cluster.node.env["TOWPATH_TOKEN"] = token["token"]
            cluster.node.restart()
        cursor = cluster.watch("TARGET_GROUPS")["cursor"]
        poll = pool.submit(
            cluster.api, "GET", f"/v1/watch/TARGET_GROUPS?cursor={cursor}", token=old["token"]
        )
        cluster.call("DELETE", f"/v1/tokens/{old['id']}")
        cluster.scale("a", 2)
        assert poll.result().status == 401
    load.assert_clean()

    cluster.wait(lambda: cluster.api("GET", "/v1/status", token="wrong").status == 429, "a 429")
    assert cluster.api("GET", "/v1/status", token=new["token"]).status == 200
    (own,) = (
        each for each in cluster.call("GET", "/v1/tokens")["tokens"] if each["role"] == "admin"
    )
    assert cluster.api("DELETE", f"/v1/tokens/{own['id']}").status == 409


def test_a_secret_from_an_env_file_reaches_the_replica_and_nothing_else(cluster):
    secret, env_file = "correct-horse-battery", cluster.directory / "secrets.env"
    env_file.write_text(f"API_KEY={secret}\n")
    cluster.start()
    talkative = f"echo key is $API_KEY; exec {' '.join(REPLICA)}"
    cluster.deploy("a", http_app(command=talkative, env_file=str(env_file)))
    cluster.put("b", {"command": "echo key is $API_KEY; exit 1", "env_file": str(env_file)})
    cluster.wait(lambda: "key is" in cluster.app("b")["message"], "the crash to show")

    environment = cluster.node.get("/a/env").text
    assert secret in environment and cluster.token not in environment
    seen = [cluster.cli("logs", app).stdout for app in "ab"]
    assert all("key is" in text for text in seen)
    paths = ["/v1/status", "/v1/backup", "/v1/watch/ASSIGNMENT/n1", "/v1/watch/EVENTS"]
    seen += [cluster.api("GET", path).text for path in paths]
    assert secret not in "".join([*seen, cluster.controller.log, cluster.node.log])


def test_a_broken_request_leaves_no_traceback_or_token_in_a_log(cluster):
    cluster.start()
    controller, node = cluster.controller, cluster.node
    start = "PUT /v1/reservations/" + "0" * 32 + " HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer"
    for address in [(controller.address, 7400), (node.address, 7401)]:
        with socket.create_connection(address) as connection:
            connection.sendall(f"{start} {cluster.token}\r\r\n\r\n".encode())
            assert b" 400 " in connection.recv(100)
    key = cluster.call("GET", "/v1/client-key")["key"]
    with socket.create_connection((node.address, 7401)) as connection:
        half = f"{start} {key}\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n{{"
        connection.sendall(half.encode())
        assert b" 100 " in connection.recv(100)
    url = f"{node.agent_url}/v1/reservations/{'0' * 32}"
    headers = {"Authorization": f"Bearer {key}", "Content-Encoding": "gzip"}
    for body, status in [(b"not packed", 422), (b" " * (2**20 + 1), 413)]:
        reply = web.request("PUT", url, body=body, headers=headers)
        assert reply.status == status and reply.json["error"]
    for daemon in (controller, node):
        assert "Traceback" not in daemon.log and cluster.token not in daemon.log
