"""Random changes under load, none of which may fail a request or leave anything behind.

The long run: SOAK_OPERATIONS=200 SOAK_SEED=7 pytest tests/e2e/faults/test_soak.py
"""

import os
import secrets
import time
import zlib
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from tests.e2e.soak_operator import PAIR, QUEUED_CLIENTS, Operator
from tests.harness.chats import CHAT, chat_body
from tests.harness.servers.openai_replica import USAGE
from tests.harness.traffic.calls import Calls
from tests.harness.traffic.load import BALANCED, Balancer, Load
from tests.harness.traffic.streams import EventStream, WebSocket

OPERATIONS = int(os.environ.get("SOAK_OPERATIONS", 24))
SEED = int(os.environ.get("SOAK_SEED", 1))


def slow_upload(app):
    """The body begins after the headers, and takes a second."""
    piece = os.urandom(8192)

    def pieces():
        for _ in range(5):
            time.sleep(0.2)
            yield piece

    def upload(connection):
        reply = connection.request("POST", f"/{app}", body=pieces())
        assert reply.status == 200, reply
        assert (reply.json["app"], reply.json["body_crc"]) == (app, zlib.crc32(piece * 5))

    return upload


def shared_route(path, paths_by_app):
    """Any of these apps may answer, if it gets the path that its own route leaves."""

    def post(connection):
        reply = connection.request("POST", f"{path}?delay=0.02", body=b"{}")
        assert reply.status == 200, reply
        assert (reply.json["app"], reply.json["path"]) in paths_by_app.items()

    return post


def chats(key):
    """A plain and a streamed chat through the one endpoint."""

    def send(connection, **members):
        body = chat_body("m", tag=secrets.token_hex(8), **members)
        reply = connection.request("POST", CHAT, json=body, headers={"x-api-key": key})
        assert reply.status == 200, reply
        return reply

    def plain(connection):
        assert send(connection).json["choices"][0]["message"]["content"] == "Hello"

    def streamed(connection):
        assert send(connection, stream=True).text.endswith('"lo"}}]}\n\ndata: [DONE]\n\n')

    return plain, streamed


def clients_of(urls):
    for app in ("plain", "limited"):
        yield Load(urls, f"/{app}?delay=0.02", app=app)
        yield EventStream(urls, f"/{app}", length=12)
        yield WebSocket(urls, f"/{app}", length=12)
        yield Calls(urls, slow_upload(app), workers=2)
    yield Load(urls, "/queued?delay=0.05", app="queued", workers=QUEUED_CLIENTS, pause_s=0)
    yield Load(urls, "/closing?delay=0.05", app="closing", workers=6, pause_s=0)
    for route in PAIR:
        yield Calls(urls, shared_route(f"/{route}/x", dict.fromkeys(PAIR, "/x")), workers=2)
    nested = shared_route("/plain/nested/x", {"plain": "/nested/x", "nested": "/x"})
    yield Calls(urls, nested, workers=2)


@pytest.mark.timeout(240 + 10 * OPERATIONS)
def test_random_changes_fail_no_request(cluster):
    operator = Operator(cluster.start(nodes=3, **BALANCED), SEED)
    key = cluster.call("POST", "/v1/keys", {"name": "soak"})["secret"]
    operator.deploy()
    with ExitStack() as stack:
        balancer = stack.enter_context(Balancer(cluster.urls))
        clients = [stack.enter_context(client) for client in clients_of(balancer)]
        clients.append(chatting := stack.enter_context(Calls(balancer, *chats(key))))
        for _ in operator.run(OPERATIONS):
            for client in clients:
                client.assert_clean()
    for client in clients:
        client.assert_clean()
    posts = Counter(post.get("id") or post["tag"] for post in cluster.journal("post"))
    assert max(posts.values()) == 1

    cluster.wait(lambda: cluster.app("job")["state"] == "IDLE", "the last run to end")
    assert operator.job_starts.read_text().split() == operator.runs
    assert {run["state"] for run in cluster.call("GET", "/v1/runs")["runs"]} == {"SUCCEEDED"}

    def usage():
        (row,) = cluster.call("GET", "/v1/usage")["usage"]
        count = len(chatting.outcomes)
        assert (row["requests"], row["output_tokens"]) == (
            count,
            count * USAGE["completion_tokens"],
        )
        return True

    cluster.wait(usage, "every chat to be counted once")
    print(sum(len(c.outcomes) for c in clients if isinstance(c, Load)), "requests,", end=" ")
    print(sum(c.completed for c in clients if not isinstance(c, Load)), "streams")

    cluster.delete(*cluster.status()["apps"])

    def only_proxies():
        assert len(left := cluster.leftovers()) == 2 * 3, left
        return True

    cluster.wait(only_proxies, "only a master and a worker per node")
    addresses = {node.address for node in cluster.nodes.values()}
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    assert not [at for at in listening if at.ip in addresses and at.port >= 30000]

    def ports_taken():
        lines = cluster.api("GET", "/metrics").text.splitlines()
        return {float(line.split()[-1]) for line in lines if line.startswith("towpath_ports_")}

    cluster.wait(lambda: ports_taken() == {0}, "every port to leave use and quarantine")
