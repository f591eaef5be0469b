"""A built-in proxy and HAProxy in one cluster."""

from concurrent.futures import ThreadPoolExecutor

from tests.harness.apps import http_app


def test_a_limit_holds_through_a_built_in_proxy_because_haproxy_is_the_home(cluster):
    cluster.start(nodes=[{"proxy": "builtin"}, {"proxy": "haproxy"}])
    cluster.deploy("chat", http_app(max_ongoing_requests=2))
    assert cluster.app("chat")["home"] == "n2"

    entries = [*cluster.nodes.values()] * 8
    with ThreadPoolExecutor(len(entries)) as pool:
        replies = list(pool.map(lambda node: node.post("/chat/chat/x?delay=0.1"), entries))
    assert {(reply.status, reply.json["path"]) for reply in replies} == {(200, "/chat/x")}
    assert cluster.replicas("chat")[0].stats()["peak"] == 2

    through_builtin, through_haproxy = (reply.json["headers"] for reply in replies[:2])
    assert through_builtin.keys() == through_haproxy.keys()
    assert through_builtin["x-forwarded-prefix"] == "/chat"
    assert through_builtin["x-forwarded-for"] == through_haproxy["x-forwarded-for"]
    cluster.wait(lambda: cluster.app("chat")["requests"] == len(entries), "each to count once")
