"""A request that stays on its replica until the test lets it go."""

from concurrent.futures import ThreadPoolExecutor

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
