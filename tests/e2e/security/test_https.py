"""Certificates for users' hosts: from a real ACME server, and their own."""

import socket
import ssl
import time
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import model_app
from tests.harness.etcd import Etcd
from tests.harness.pebble import Pebble
from tests.harness.traffic.calls import Calls
from tests.harness.waiting import holds

HOST = "shop.test"
SHOP = http_app(hosts=[HOST], https=True)


def secure(node, tls, host=HOST):
    """The reply to a request over verified TLS, and the certificate's serial number."""
    with web.Connection(f"https://{host}:8443", tls=tls) as connection:
        plain = socket.create_connection((node.address, 8443))
        connection.raw.sock = tls.wrap_socket(plain, server_hostname=host)
        serial = connection.raw.sock.getpeercert()["serialNumber"]
        return connection.request("GET", "/"), serial


def warnings(cluster):
    return " ".join(cluster.app("shop").get("warnings", []))


def test_a_certificate_is_ordered_once_shared_and_followed_by_redirects(cluster, network):
    ca, balancer = Pebble(cluster), network.add_host("balancer")
    cluster.start(nodes=2, trusted_proxies=[balancer.address])
    n1, n2 = cluster.nodes.values()
    ca.point(HOST, n2.address)
    ca.process.pause()
    cluster.deploy("shop", SHOP | {"nodes": ["n1"]})
    assert "one is being ordered" in warnings(cluster)
    assert n1.get("/", headers={"Host": HOST}).status == 200
    ca.process.resume()

    served = [cluster.wait(lambda node=node: secure(node, ca.tls)) for node in (n1, n2)]
    assert {reply.json["headers"]["x-forwarded-proto"] for reply, _ in served} == {"https"}
    assert len({serial for _, serial in served}) == 1
    moved = n1.post("/cart?item=1", headers={"Host": f"{HOST}:8000"})
    assert (moved.status, moved.headers["Location"]) == (308, f"https://{HOST}:8443/cart?item=1")
    assert n1.get("/.well-known/acme-challenge/abc", headers={"Host": HOST}).text.startswith("abc.")
    forwarded = {"Host": HOST, "X-Forwarded-Proto": "https"}
    assert n1.get("/", headers=forwarded).status == 308
    with balancer.inside():
        assert n1.get("/", headers=forwarded).status == 200
        assert n1.get("/", headers={"Host": HOST}).status == 308

    cluster.controller.restart()
    late = cluster.add_node()
    assert cluster.wait(lambda: secure(late, ca.tls))[1] == served[0][1]
    assert (ca.orders, warnings(cluster)) == (1, "")
    cluster.wait(lambda: cluster.watch("PROXIES")["value"]["https"].keys() == {"n1", "n2", "n3"})
    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    for path in ("/v1/status", "/v1/watch/TARGET_GROUPS", "/v1/watch/NODES", "/v1/apps"):
        assert "PRIVATE KEY" not in cluster.api("GET", path, token=reader).text


def test_a_renewal_under_load_fails_no_request(cluster, network):
    ca = Pebble(cluster, lifetime_s=30)
    cluster.start()
    ca.point(HOST, cluster.node.address)
    cluster.deploy("shop", SHOP)
    _, first = cluster.wait(lambda: secure(cluster.node, ca.tls))

    def get(connection):
        assert connection.request("GET", "/", headers={"Host": HOST}).status == 200

    with Calls(f"https://{cluster.node.address}:8443", get, tls=web.UNVERIFIED) as load:
        cluster.wait(lambda: secure(cluster.node, ca.tls)[1] != first, "a new certificate")
    load.assert_clean()
    directory = cluster.node.state_dir / "proxy"
    cluster.wait(lambda: len(list(directory.glob("issued-*"))) == 1, "the old file to go")


def test_a_host_that_points_elsewhere_says_so_and_is_not_ordered_again_at_once(cluster, network):
    ca = Pebble(cluster)
    cluster.start()
    ca.point(HOST, cluster.serve("elsewhere", ip=network.hub.address, port=8000).split(":")[0])
    cluster.deploy("shop", SHOP)
    cluster.wait(lambda: ca.orders == 2 and "point the host at the nodes" in warnings(cluster))
    assert "the next try is at" in cluster.cli("status").stdout
    assert cluster.node.get("/", headers={"Host": HOST}).status == 200
    cluster.controller.restart()
    holds(lambda: ca.orders == 2, "no further order is made", for_s=3)
    assert "order failed" in cluster.cli("events").stdout


@pytest.mark.extended
def test_a_new_leader_finishes_what_the_last_one_ordered(cluster, network, tmp_path):
    ca = Pebble(cluster)
    with Etcd(tmp_path / "etcd", ip=network.hub.address) as etcd:
        cluster.start(store=etcd.store(), lease_ttl=3)
        leader, node = cluster.controller, cluster.node
        cluster.add_controller()
        node.restart(controller=[each.url for each in cluster.controllers])
        ca.point(HOST, node.address)
        network.drop(network.hub, node.host, port=8000)  # The CA's check now hangs.
        cluster.put("shop", SHOP)
        cluster.wait(lambda: "Attempting to validate" in ca.process.log, "the check to begin")
        leader.kill()
        network.heal()
        assert cluster.wait(lambda: secure(node, ca.tls))[0].status == 200
        assert ca.issued == 1


def test_models_under_an_https_host_are_not_served_in_the_clear(cluster):
    pem = cluster.directory / "own.pem"
    trustme.CA().issue_cert("llm.test").private_key_and_cert_chain_pem.write_to_path(pem)
    node = cluster.start(nodes=[{"tls_cert": [pem]}]).node
    cluster.deploy("m", model_app("m", hosts=["llm.test"], https=True, route="/server"))
    cluster.wait(lambda: node.get("/v1/models", headers={"Host": "llm.test"}).status == 308)
    cluster.wait(lambda: node.get("/v1/models").status == 200)


def test_a_wildcard_has_the_users_own_certificate_whose_end_and_absence_show(cluster):
    authority, pem = trustme.CA(), cluster.directory / "own.pem"
    ends = datetime.now(UTC) + timedelta(days=3)
    issued = authority.issue_cert("*.shop.test", not_after=ends)
    issued.private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    cluster.start(nodes=[{"tls_cert": [pem]}, {}], report_interval=3)
    n1, n2 = cluster.nodes.values()
    exact = http_app(hosts=["admin.shop.test"])
    cluster.apply({"shop": http_app(hosts=["*.shop.test"], https=True), "admin": exact})

    assert cluster.wait(lambda: secure(n1, tls, "a.shop.test"))[0].json["app"] == "shop"
    assert secure(n1, tls, "admin.shop.test")[0].json["app"] == "admin"
    hosts = ("a.shop.test", "shop.test", "a.b.shop.test")
    assert [n1.get("/", headers={"Host": host}).status for host in hosts] == [308, 404, 404]
    assert n2.get("/", headers={"Host": hosts[0]}).status == 200

    for command in ("status", "doctor"):
        said = cluster.cli(command, check=False).stdout
        assert "Node n2 lacks a certificate for *.shop.test" in said
        assert "The certificate for *.shop.test on node n1 ends at" in said
    metrics = dict(
        line.split() for line in cluster.api("GET", "/metrics").text.splitlines() if "*." in line
    )
    assert float(metrics['towpath_certificate_missing{host="*.shop.test",node="n2"}']) == 1
    left_s = float(metrics['towpath_certificate_end_seconds{host="*.shop.test",node="n1"}'])
    assert 2 * 86400 < left_s - time.time() < 3 * 86400
