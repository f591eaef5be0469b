"""The soak test's apps, and the random changes that it makes to them."""

import random

from tests.harness.apps import http_app
from tests.harness.chats import model_app

QUEUED_CLIENTS = 8
APPS = {
    "plain": {},
    "limited": {"max_ongoing_requests": 8},
    # It has more clients than slots, and a queue with room for just those clients.
    "queued": {"max_ongoing_requests": 1, "max_queued_requests": QUEUED_CLIENTS},
    "closing": {"max_ongoing_requests": 2, "env": {"CLOSE_AFTER_REPLY": "0.01"}},
    "model": {"command": model_app()["command"], "models": ["m"], "max_ongoing_requests": 2},
}
# These two swap their routes. Only one has a limit, so a swap also moves a route to a home proxy.
PAIR = {"left": {}, "right": {"max_ongoing_requests": 4}}
# This one comes and goes, on a route that "plain" serves meanwhile.
NESTED = http_app(route="/plain/nested", env={"START_DELAY": "0.5"})

WORKER = {"kind": "worker", "command": "sleep 3600", "replicas": 2, "min_healthy": "200ms"}


class Operator:
    """Makes changes, and half of the time does not wait for one before the next."""

    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.seed = seed
        self.random = random.Random(seed)
        self.version = 0
        self.drained = None
        self.runs, self.job_starts = [], cluster.directory / "job-starts"
        self.routes = [f"/{name}" for name in PAIR]

    def deploy(self):
        apps = {name: http_app(0, replicas=2, **fields) for name, fields in APPS.items()}
        job = {"kind": "job", "command": f"echo $TOWPATH_REPLICA >>{self.job_starts}; sleep 1"}
        self.cluster.apply(apps | self._pair() | {"job": job, "worker": WORKER})

    def run(self, count):
        """Yield after each change."""
        kinds = [self.apply, self.scale, self.restart, self.rollback]
        kinds += [self.drain, self.reload, self.swap, self.nest]
        plan = (kinds * count)[:count]
        self.random.shuffle(plan)
        for number, operation in enumerate(plan):
            app = self.random.choice(list(APPS))
            node = self.cluster.nodes[self.random.choice(list(self.cluster.nodes))]
            print(f"seed {self.seed}, operation {number}: {operation.__name__} {app} {node.name}")
            # 409: the last run goes on.
            if (run := self.cluster.api("POST", "/v1/apps/job/runs", json={})).status != 409:
                self.runs.append(run.json["id"])
            operation(app, node)
            if self.random.random() < 0.5:
                self.cluster.settle()
            yield
        self.undrain()
        self.cluster.settle()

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
        self.cluster.call("POST", "/v1/apps/worker/restart")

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

    def swap(self, *_):
        self.routes.reverse()
        self.cluster.call("POST", "/v1/apply", {"apps": self._pair()})

    def nest(self, *_):
        if "nested" in self.cluster.status()["apps"]:
            self.cluster.delete("nested")
        else:
            self.cluster.put("nested", NESTED)

    def _pair(self):
        return {
            name: http_app(route=route, **PAIR[name])
            for name, route in zip(PAIR, self.routes, strict=True)
        }
