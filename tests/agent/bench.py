"""One node's `Replicas`, with real child processes and no controller."""

import asyncio
import itertools
import json
import os
import re
import shlex
import sys

from tests.harness import web
from tests.harness.apps import SERVERS
from tests.harness.processes import describe, kill_marked, marked
from tests.harness.waiting import PATIENCE_S
from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.replicas import Replicas
from towpath.agent.wakeup import Wakeup
from towpath.config.app import AppInput
from towpath.config.settings import AgentSettings, ClusterSettings
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import LogQuery

SERVER = shlex.join([sys.executable, "-S", str(SERVERS / "replica.py")])
GRPC_SERVER = [sys.executable, str(SERVERS / "grpc_replica.py")]


async def eventually(condition):
    """The first true value of `condition`."""
    async with asyncio.timeout(PATIENCE_S):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


class Bench:
    def __init__(self, directory, address, owner):
        self.directory, self.address, self._owner = directory, address, owner
        self.settings = ClusterSettings(health_interval=0.05, health_timeout=10, info_interval=0.05)
        self.agent_settings = AgentSettings(gpus=["none"])
        self.orders, self.stopping, self.sleeping = {}, set(), set()
        self.history = []
        """What `reports` gave at each notification."""
        self._ports = itertools.count(30000)

    async def open(self):
        """Start an agent."""
        self.gpus = GpuMonitor(self.agent_settings, Wakeup())
        self.replicas = Replicas(
            self.directory,
            node="n1",
            address=self.address,
            gpus=self.gpus,
            notify=self._note,
            ask=None,
        )
        await self.replicas.adopt()
        await self.gpus.refresh()

    async def reopen(self):
        await self.replicas.close()
        await self.open()

    def _note(self):
        self.history.append(self.replicas.reports())

    def assign(self, **options):
        run = {name: order for name, order in self.orders.items() if name not in self.sleeping}
        self.replicas.assign(run, set(self.stopping), self.settings, set(self.sleeping), **options)

    def run(self, command=SERVER, *, name="r1", order=None, **fields):
        run = AppInput(command=command, **fields).to_spec().run
        ports = {protocol: next(self._ports) for protocol in run.protocols}
        given = {"app": "chat", "revision": 1, "run": run, "ports": ports, **(order or {})}
        self.orders[name] = ReplicaOrder(**given)
        self.assign()

    async def serve(self, *arguments, name="r1", **options):
        self.run(*arguments, name=name, **options)
        return await self.until(name, phase="healthy")

    def drain(self, name="r1"):
        del self.orders[name]
        self.assign()

    def sleep(self, name="r1"):
        self.sleeping.add(name)
        self.assign()

    def wake(self, name="r1"):
        self.sleeping.remove(name)
        self.assign()

    async def stop(self, name="r1"):
        self.orders.pop(name, None)
        self.stopping.add(name)
        self.assign()
        return await self.until(name, phase="stopped")

    def report(self, name="r1"):
        return self.replicas.reports()[name]

    def seen(self, name="r1"):
        return [reports[name] for reports in self.history if name in reports]

    def phases(self, name="r1"):
        return [phase for phase, _ in itertools.groupby(r.phase for r in self.seen(name))]

    async def until(self, name="r1", **wanted):
        """The first report from now on that has these values, however briefly."""
        start = len(self.seen(name))

        def found():
            reports = [*self.seen(name)[start:], self.report(name)]
            fitting = (r for r in reports if all(getattr(r, k) == v for k, v in wanted.items()))
            return next(fitting, None)

        try:
            return await eventually(found)
        except TimeoutError:
            raise AssertionError(f"{self.report(name)} never had {wanted}") from None

    def lines(self, app="chat", **query):
        return [line.text for line in self.replicas.logs(app, LogQuery(**query)).lines]

    def request(self, method, path, name="r1", **options):
        port = self.report(name).ports["http"]
        return web.request(method, f"http://{self.address}:{port}{path}", **options).json

    def set(self, **values):
        self.request("POST", "/_set", json=values)

    def variables(self, name="r1"):
        return self.request("GET", "/env", name)["env"]

    def pids(self):
        """A keeper that is just exiting has no command line to know it by."""
        found = {p.pid: describe(p).partition(" ")[2] for p in marked(self._owner)}
        others = {
            pid for pid, line in found.items() if not re.search(r"^(\(ended\))?$|keeper.py", line)
        }
        return others - {os.getpid()}

    def reboot(self):
        kill_marked(self._owner)

    def record(self, name="r1"):
        return self.directory / "replicas" / f"{name}.json"

    def edit_record(self, **changes):
        self.record().write_text(json.dumps(json.loads(self.record().read_text()) | changes))
