"""Internal apps, and the links that lead to them."""

import sys

import pytest

from tests.e2e.serving import channel, deploy_asleep, later, release, results, unary
from tests.harness import web
from tests.harness.apps import grpc_app, http_app
from tests.harness.chats import CHAT, bearer, chat_body, model_app
from tests.harness.traffic.load import Load


def link(node, variable="TO"):
    return node.get("/web/env").json["env"][variable]


@pytest.mark.parametrize("proxy", ["haproxy", "builtin"])
def test_a_link_is_the_only_way_to_an_internal_app(cluster, proxy):
    cluster.start(agent={"proxy": proxy})
    node, search = cluster.node, http_app(internal=True, replicas={"min": 0, "max": 1})
    caller = http_app(links={"TO": "search"})
    assert "no app" in cluster.api("PUT", "/v1/apps/web", json=caller).text
    deploy_asleep(cluster, {"search": search})
    cluster.deploy("web", caller)
    url = link(node)
    assert web.request("GET", f"{url}/find?q=1").json["path"] == "/find"
    assert node.get("/-/routes").json == {"/web": "web"}
    assert {node.get(path).status for path in ("/search", "/-/internal/search", "/v1")} == {404}
    with Load(url, "/", app="search") as load:
        cluster.deploy("search", http_app("2", internal=True, replicas=2))
        if proxy == "haproxy":
            node.restart(kill=True)
            cluster.wait(lambda: not node.reloads(), "the new agent's report")
            node.reload()
    load.assert_clean()
    assert "web links to search" in cluster.api("DELETE", "/v1/apps/search").text


def test_links_serve_grpc_limits_and_models_on_a_node_with_no_public_proxy(cluster, network):
    cluster.start(nodes=[{"head": True}, {}], proxy_location="head-only")
    head, worker = cluster.nodes.values()
    links = {"TO": "search", "RPC": "rpc", "LLM": "chat"}
    cluster.apply(
        {
            "search": http_app(internal=True, max_ongoing_requests=1, nodes=["n1"]),
            "rpc": grpc_app(internal=True, nodes=["n1"]),
            "chat": model_app("m", nodes=["n1"]),
            "web": http_app(links=links, nodes=["n2"]),
        }
    )
    # The controller waits for the proxy of a node's links only once it has heard of it.
    cluster.wait(lambda: worker.status()["proxy"]["pid"], "the proxy for links")
    cluster.settle()
    key = cluster.call("POST", "/v1/keys", {"name": "team"})["secret"]
    url, rpc, llm = (link(head, variable) for variable in links)
    assert not web.accepts(worker.address, int(url.rpartition(":")[2]))
    with channel(head.grpc_address) as public:
        assert {unary(public, **m).code().name for m in ({}, {"application": "rpc"})} == {
            "NOT_FOUND"
        }
    with worker.host.inside():
        requests = [later(web.request, "POST", f"{url}/?hold") for _ in range(3)]
        call = f"import grpc; channel = grpc.insecure_channel({rpc.removeprefix('http://')!r});"
        call += "print(channel.unary_unary('/test.Echo/Unary')(b'hi'))"
        assert worker.host.run("env", "no_proxy=*", sys.executable, "-c", call) == "b'hi'\n"

        def ask(key):
            return web.request("POST", llm + CHAT, json=chat_body("m"), headers=bearer(key)).status

        cluster.wait(lambda: (ask(None), ask(key)) == (401, 200), "the key to be asked for")
    cluster.wait(lambda: cluster.app("search")["waiting"] == 2, "two requests to wait")
    release(cluster.replicas("search"))
    assert {reply.status for reply in results(requests)} == {200}
