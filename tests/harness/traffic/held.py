"""A request that stays on its replica until the test lets it go."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.harness import web
from tests.harness.cluster import Replica


class Held:
    def __init__(self, node, app: str):
        cluster, threads = node.cluster, ThreadPoolExecutor(1)
        replicas = cluster.replicas(app)
        self.future = threads.submit(node.post, f"/{app}/?hold", body=b"held")
        threads.shutdown(wait=False)
        self.replica: Replica = cluster.wait(
            lambda: next((replica for replica in replicas if replica.stats()["holding"]), None),
            "a replica to hold the request",
        )

    def release(self) -> web.Reply:
        self.replica.set(holding=False)
        return self.future.result()


@contextmanager
def in_use(cluster, app):
    """Keeps a request on an app of `FakeGpus`. A load would pause whenever the test does."""
    gate = cluster.directory / f"gate-{secrets.token_hex(4)}"
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(cluster.node.get, f"/{app}?gate={gate}", timeout_s=240)
        try:
            cluster.wait(lambda: cluster.app(app)["running"], f"the controller to see {app} in use")
            yield
        finally:
            gate.touch()
    assert reply.result().status == 200
