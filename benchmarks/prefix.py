"""`balance: prefix` beside least_requests, before three real llama-server replicas."""

from collections.abc import Iterator

from benchmarks.figure import Figure
from tests.harness.cluster import Cluster
from tests.harness.llama import chat_app
from tests.harness.traffic.conversations import computed_tokens

ROUNDS, OPENING_WORDS = 3, 100
CHATS_BY_CLIENTS = {1: 6, 6: 12}


def run() -> Iterator[Figure]:
    with Cluster(quick=False) as cluster:
        cluster.start(nodes=2)
        for clients in CHATS_BY_CLIENTS:
            computed = {
                balance: _rounds(cluster, balance, clients)
                for balance in ("prefix", "least_requests")
            }
            work = f"Prompt tokens computed, {CHATS_BY_CLIENTS[clients]} chats, {clients} at a time"
            ours, baseline = computed.values()
            yield Figure(work, "tokens", ours, "`least_requests`", baseline, at_most=0.5)


def _rounds(cluster: Cluster, balance: str, clients: int) -> list[float]:
    nodes = list(cluster.nodes.values())
    cluster.deploy("chat", chat_app(models=["m"], replicas=3, balance=balance))
    cluster.wait(lambda: all(node.get("/v1/models/m").status == 200 for node in nodes))
    size = {"chats": CHATS_BY_CLIENTS[clients], "clients": clients, "opening_words": OPENING_WORDS}
    return [
        computed_tokens(nodes, "m", seed=f"{balance}/{clients}/{number}", **size)
        for number in range(ROUNDS)
    ]
