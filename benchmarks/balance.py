"""Routing by model and by locality, beside least_requests."""

import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.figure import Figure
from tests.harness.cluster import Cluster

ROUNDS, REQUESTS, CLIENTS, MODELS = 3, 1000, 8, 50
SERVER = [sys.executable, str(Path(__file__).parent / "support/model_server.py")]


def _round(cluster: Cluster, seed: int) -> tuple[float, float]:
    """The percent of requests that loaded a model, and that crossed nodes."""
    generator, nodes = random.Random(seed), list(cluster.nodes.values())
    ranks = generator.choices(range(MODELS), [1 / (n + 1) for n in range(MODELS)], k=REQUESTS)

    def ask(rank: int, node) -> tuple[bool, bool]:
        reply = node.get("/m", headers={"x-model-id": f"org/model:{rank}"}).json
        return reply["loaded"], reply["node"] != node.name

    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(pool.map(ask, ranks, generator.choices(nodes, k=REQUESTS)))
    loads, crossings = (sum(column) * 100 / REQUESTS for column in zip(*answers, strict=True))
    return loads, crossings


def run() -> Iterator[Figure]:
    loads, crossings = {}, {}
    with Cluster(quick=False) as cluster:
        cluster.start(nodes=3)
        for balance in ("least_requests", "model", "local_first"):
            cluster.deploy(
                "m", {"command": SERVER, "replicas": 6, "info": "/info", "balance": balance}
            )
            rounds = [_round(cluster, seed) for seed in range(ROUNDS)]
            loads[balance], crossings[balance] = map(list, zip(*rounds, strict=True))
            cluster.delete("m")
    base = "least_requests"
    work = "Requests that load a model, with `balance: model`"
    yield Figure(work, "%", loads["model"], f"`{base}`", loads[base])
    work = "Requests that cross nodes, with `balance: local_first`"
    yield Figure(work, "%", crossings["local_first"], f"`{base}`", crossings[base])
