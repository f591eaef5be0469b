"""What it costs a request for a model to cross nodes over mutual TLS, rather than directly."""

import sys
from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.gateway import MODEL, ROUNDS, Subject, chat
from benchmarks.support import chat_server
from benchmarks.support.measure import until
from tests.harness.cluster import Cluster
from tests.harness.daemons import Node
from tests.harness.netns import Network
from towpath.haproxy.admin import ADMIN_SOCKET

REQUESTS = 20_000


def handshakes(node: Node) -> int:
    """The TLS connections that its HAProxy has had."""
    script = "import socket; s = socket.socket(socket.AF_UNIX); s.connect(input());"
    script += "s.send(b'show info\\n'); print(s.makefile().read())"
    told = node.host.run(
        sys.executable, "-c", script, input=f"{node.state_dir}/proxy/{ADMIN_SOCKET}"
    )
    return int(told.partition("CumSslConns:")[2].split()[0])


def run() -> Iterator[Figure]:
    with Network() as network, Cluster(network=network, quick=False) as cluster:
        entry, other = cluster.start(nodes=2).nodes.values()
        server = [sys.executable, chat_server.__file__]
        cluster.spawn("server", *other.host.command(*server, 9999, other.address))
        guarded = {"command": [*server, "$PORT", "$HOST"], "nodes": [other.name]}
        body, subject = cluster.directory / "body", Subject(entry.url, "", list, REQUESTS)
        body.write_bytes(chat(1000))
        direct, crossing, shaken = [], [], []
        for _ in range(ROUNDS):
            for spec, times in (
                ({"targets": [f"{other.address}:9999"]}, direct),
                (guarded, crossing),
            ):
                cluster.deploy("bench", spec | {"models": [MODEL], "min_healthy": 0})
                until(subject.answers, 0.2)
                before = handshakes(other)
                times.append(subject.latency_ms(body))
            shaken.append(handshakes(other) - before)
        added = [ours - base for ours, base in zip(crossing, direct, strict=True)]
        yield Figure("Latency of a 1 KB chat", "ms", crossing, "Direct", direct)
        yield Figure("Latency added", "ms", added, at_most=0.3)
        yield Figure(f"Handshakes in {REQUESTS // 10:,} chats", "", shaken)
