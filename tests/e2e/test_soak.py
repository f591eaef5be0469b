"""Random changes under load, none of which may fail a request or leave anything behind.

The long run: SOAK_OPERATIONS=200 SOAK_SEED=7 pytest tests/e2e/test_soak.py
"""

import os
import random
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from tests.harness.apps import http_app
from tests.harness.load import Balancer, Load
from tests.harness.streams import EventStream, WebSocket

OPERATIONS = int(os.environ.get("SOAK_OPERATIONS", 18))
SEED = int(os.environ.get("SOAK_SEED", 1))
APPS = {"plain": {}, "limited": {"max_ongoing_requests": 8}}


class Operator:
    """Makes changes, and half of the time does not wait for one before the next."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.random = random.Random(SEED)
        self.version = 0
        self.drained = None

    def run(self):
        kinds = [self.apply, self.scale, self.restart, self.rollback, self.drain, self.reload]
        plan = (kinds * OPERATIONS)[:OPERATIONS]
        self.random.shuffle(plan)
        for number, operation in enumerate(plan):
            app = self.random.choice(list(APPS))
            node = self.cluster.nodes[self.random.choice(list(self.cluster.nodes))]
            print(f"seed {SEED}, operation {number}: {operation.__name__} {app} {node.name}")
            operation(app, node)
            if self.random.random() < 0.5:
                self.cluster.settle()
            yield

    def apply(self, app, _):
        self.version += 1
        replicas, surge = self.random.randint(1, 4), self.random.choice(["25%", "100%"])
        self.cluster.put(
            app, http_app(self.version, replicas=replicas, max_surge=surge, **APPS[app])
        )

    def scale(self, app, _):
        self.cluster.call("POST", f"/v1/apps/{app}/scale", {"replicas": self.random.randint(1, 5)})

    def restart(self, app, _):
        self.cluster.call("POST", f"/v1/apps/{app}/restart")

    def rollback(self, app, _):
        # 409: there is no earlier revision yet.
        assert self.cluster.api("POST", f"/v1/apps/{app}/rollback").status in (200, 409)

    def drain(self, _, node):
        self.undrain()
        self.drained = node
        node.drain(wait=self.random.random() < 0.5)

    def undrain(self):
        if self.drained:
            self.drained.undrain()
            self.drained = None

    def reload(self, _, node):
        if node is self.drained:
            self.undrain()
        node.reload()


@pytest.mark.timeout(240 + 10 * OPERATIONS)
def test_random_changes_fail_no_request(cluster):
    cluster.start(nodes=3)
    cluster.apply({app: http_app(0, replicas=2, **fields) for app, fields in APPS.items()})
    operator, clients = Operator(cluster), []
    with ExitStack() as stack:
        balancer = stack.enter_context(Balancer(cluster.urls))
        for app in APPS:
            clients += [
                stack.enter_context(Load(balancer, f"/{app}?delay=0.02", app=app)),
                stack.enter_context(EventStream(balancer, f"/{app}", length=12)),
                stack.enter_context(WebSocket(balancer, f"/{app}", length=12)),
            ]
        for _ in operator.run():
            for client in clients:
                client.assert_clean()
        operator.undrain()
        cluster.settle()
    for client in clients:
        client.assert_clean()
    assert max(Counter(post["id"] for post in cluster.journal("post")).values()) == 1
    print(sum(len(c.outcomes) for c in clients if isinstance(c, Load)), "requests,", end=" ")
    print(sum(c.completed for c in clients if not isinstance(c, Load)), "streams")

    cluster.delete(*APPS)
    cluster.wait(lambda: len(cluster.leftovers()) == 2 * 3, "only a master and a worker per node")
    addresses = {node.address for node in cluster.nodes.values()}
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    assert not [at for at in listening if at.ip in addresses and at.port >= 30000]

    def ports_taken():
        lines = cluster.api("GET", "/metrics").text.splitlines()
        return {float(line.split()[-1]) for line in lines if line.startswith("towpath_ports_")}

    cluster.wait(lambda: ports_taken() == {0}, "every port to leave use and quarantine")
