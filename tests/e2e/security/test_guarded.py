"""Guarded replicas listen on loopback, and everything reaches them through the peer port."""

import asyncio
import json
import signal
import ssl

import pytest

from tests.e2e.serving import channel, release, send_through, statuses, told, unary, wait_waiting
from tests.harness import web
from tests.harness.apps import REPLICA, grpc_app, http_app
from tests.harness.chats import ChatLoad, GatedStream, bearer, chat, model_app
from tests.harness.processes import alive as is_alive
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import EventStream, WebSocket
from tests.harness.wiretap import wiretap
from towpath.client import Client, Selection

PROXIES = pytest.mark.parametrize(
    "proxies",
    [("haproxy", "haproxy"), ("builtin", "haproxy"), ("haproxy", "builtin")],
    ids="-".join,
)


def is_open(replica):
    return web.accepts(replica.node.address, replica.port)


def test_no_token_key_prompt_or_secret_crosses_the_network(cluster, network, tmp_path):
    prompt, secret, plain = "a-private-prompt", "a-private-variable", "an-unguarded-path"
    with wiretap(network, tmp_path) as packets:
        cluster.start(nodes=3)
        n1, n2, n3 = cluster.nodes.values()
        model = model_app("m", nodes=["n2"], max_ongoing_requests=4, env={"SECRET": secret})
        cluster.apply({"chat": model, "site": http_app(nodes=["n2"])})
        key = cluster.call("POST", "/v1/keys", {"name": "team"})["secret"]
        messages = [{"role": "user", "content": prompt}]
        for node in (n1, n2, n3):
            for stream in (False, True):
                assert chat(node, "m", key=key, messages=messages, stream=stream).status == 200
        with n3.host.inside():
            for command in (["logs", "chat"], ["doctor", "--json"], ["backup", "-"]):
                assert cluster.cli(*command, check=False).stdout or command[0] == "logs"
        # Other apps keep the direct path, which also shows that the recording works.
        assert n1.get(f"/site/{plain}").status == 200
        recorded = cluster.wait(lambda: plain.encode() in packets() and packets(), "that request")

    own = json.loads((n1.state_dir / "credentials.json").read_text())["credentials"]["token"]
    records = cluster.call("GET", "/v1/backup")["records"]
    internal = json.loads(records["cluster/self"])["keys"].values()
    hidden = [cluster.token, own, key, prompt, secret, "Hello", "Bearer ", *internal]
    assert [text for text in hidden if text.encode() in recorded] == []
    assert [is_open(cluster.replicas(app)[0]) for app in ("chat", "site")] == [False, True]


@PROXIES
def test_streams_models_and_rollouts_pass_the_peer_port(cluster, network, proxies):
    cluster.start(nodes=[{"proxy": proxy} for proxy in proxies], encrypt="all")
    nodes = list(cluster.nodes.values())
    cluster.apply({"a": http_app(nodes=["n2"]), "chat": model_app("m", nodes=["n2"])})
    assert not any(is_open(each) for app in ("a", "chat") for each in cluster.replicas(app))
    seen = nodes[0].get("/a/path?query", headers={"x-towpath-key": "forged"}).json
    assert (seen["path"], seen["query"]) == ("/path", "query")
    assert seen["headers"]["x-forwarded-for"] == network.hub.address
    assert not [name for name in seen["headers"] if name.startswith("x-towpath-")]
    assert nodes[0].post("/a", body=b"x" * 2**22).json["body_size"] == 2**22

    gated = GatedStream(nodes[0], "m")
    with (
        Load(cluster.urls, "/a", app="a") as load,
        ChatLoad(nodes, "m") as chats,
        EventStream(cluster.urls, "/a", length=5) as events,
        WebSocket(cluster.urls, "/a", length=5) as socket,
    ):
        cluster.apply(
            {"a": http_app("2", nodes=["n2"]), "chat": model_app("m", version="2", nodes=["n2"])}
        )
        assert {outcome.version for outcome in load.more()} == {"2"}
        assert cluster.replicas("chat", "DRAINING")
        gated.finish()
        cluster.wait(lambda: len(cluster.replicas("chat", None)) == 1, "the old model to stop")
    for each in (load, events, socket):
        each.assert_clean()
    assert not chats.failures


@PROXIES
def test_a_request_that_a_dead_replica_refuses_goes_to_another(cluster, network, proxies):
    cluster.start(nodes=[{"proxy": proxy} for proxy in proxies], encrypt="all")
    cluster.deploy("a", http_app(replicas=2))
    n1, n2 = cluster.nodes.values()
    dead, alive = sorted(cluster.replicas("a"), key=lambda replica: replica.node is n1)
    cluster.controller.kill()  # Nobody can now tell n1 of the death.
    if proxies[1] == "haproxy":
        n2.kill()
    dead.signal(signal.SIGKILL)
    cluster.wait(lambda: not is_alive(dead.pid))
    replies = [n1.post("/a") for _ in range(8)]
    assert {reply.status for reply in replies} == {200}
    assert alive.id in {reply.json["replica"] for reply in replies}


def test_a_call_that_a_dead_replica_refuses_goes_to_another(cluster, network):
    cluster.start(nodes=2, encrypt="all")
    cluster.deploy("rpc", grpc_app(replicas=2))
    n1, n2 = cluster.nodes.values()
    dead, alive = sorted(cluster.replicas("rpc"), key=lambda replica: replica.node is n1)
    assert (dead.node, alive.node) == (n2, n1)
    cluster.controller.kill()
    n2.kill()
    dead.signal(signal.SIGKILL)
    cluster.wait(lambda: not is_alive(dead.pid))
    with channel(n1.grpc_address) as opened:
        assert {told(unary(opened, b"x"))["node"] for _ in range(8)} == {"n1"}


def test_grpc_limits_pins_and_metrics_reach_guarded_replicas(cluster, network):
    cluster.start(nodes=2, encrypt="all")
    nodes = list(cluster.nodes.values())
    limited = http_app(replicas=2, max_ongoing_requests=2, metrics="/metrics")
    cluster.apply({"a": limited, "b": http_app(replicas=2), "rpc": grpc_app(nodes=["n2"])})
    assert not is_open(cluster.replicas("rpc")[0])
    for node in nodes:
        with channel(node.grpc_address) as opened:
            assert told(unary(opened, b"x" * 2**20))["node"] == "n2"

    requests = send_through(nodes, 7, "/a?hold")
    wait_waiting(cluster, "a", 3)
    release(replicas := cluster.replicas("a"))
    assert statuses(requests) == {200}
    assert [replica.stats()["peak"] for replica in replicas] == [2, 2]

    async def pinned(app, wanted):
        def policy(offered):
            return next(each for each in offered if each.replica_id == wanted)

        async with (
            Client(cluster.controller.url, cluster.token) as client,
            client.app(app).choose_replica(policy=policy) as chosen,
            Selection.from_dict(chosen.to_dict()) as selection,
        ):
            return (await (await selection.dispatch("POST", "/")).json())["replica"]

    for app in "ab":
        for replica in cluster.replicas(app):
            assert asyncio.run(pinned(app, replica.id)) == replica.id

    tls = ssl.create_default_context(cadata=cluster.cli("ca").stdout)
    tls.check_hostname = False
    found = [e for e in cluster.call("GET", "/v1/sd/prometheus") if e["labels"].get("app") == "a"]
    assert len(found) == 2
    for entry in found:
        labels = entry["labels"]
        url = f"{labels['__scheme__']}://{entry['targets'][0]}{labels['__metrics_path__']}"
        assert web.request("GET", url, tls=tls, headers=bearer(cluster.token)).json["app"] == "a"


def test_a_node_without_a_public_proxy_and_a_draining_one_keep_their_peer_port(cluster, network):
    cluster.start(nodes=[{"head": True}, {}, {}], proxy_location="head-only")
    head, *workers = cluster.nodes.values()
    cluster.deploy("chat", model_app("m", nodes=["n2", "n3"]))
    (replica,) = cluster.replicas("chat")
    assert not is_open(replica)
    assert not any(web.accepts(node.address, 8000) for node in workers)
    stream = GatedStream(head, "m")
    with ChatLoad([head], "m") as load:
        replica.node.drain(wait=False)
        cluster.wait(lambda: cluster.replicas("chat", "DRAINING"), "the replica to move")
        stream.finish()
        replica.node.wait_drained()
        load.more()
    assert not load.failures
    cluster.wait(lambda: not replica.node.haproxy(), "its proxy to stop")


def test_a_server_that_listens_on_all_addresses_is_named(cluster, network):
    cluster.start(encrypt="all")
    cluster.deploy("a", http_app(command=f"HOST=0.0.0.0 exec {' '.join(REPLICA)}"))
    cluster.wait(lambda: "listens on all addresses" in cluster.cli("status").stdout)
    cluster.deploy("a", http_app())
    assert not cluster.app("a").get("warnings")
