"""A cluster of real daemons on this machine.

    with Cluster().start(nodes=3, node_timeout=4) as cluster:
        cluster.deploy("chat", http_app(replicas=2))
        with Load(cluster.urls, "/chat") as load:
            cluster.deploy("chat", http_app("2", replicas=2))
        assert not load.failures

Calls block, and may be made from any thread.
"""

import atexit
import itertools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import psutil

from tests.harness import web
from tests.harness.apps import REPLICA
from tests.harness.daemons import Controller, Node
from tests.harness.loopback import Loopback
from tests.harness.processes import MARKER, Daemon, assert_only, describe, kill_marked, marked, send
from tests.harness.waiting import wait_for

# Short where a test would only wait; long where a busy machine would be taken for a dead one.
QUICK = {
    "report_interval": 1,
    "port_quarantine": 0.5,
    "min_drain_period": 1,
    "health_interval": 0.5,
    "info_interval": 0.2,
    "stats_interval": 0.3,
    "health_timeout": 4,
    "peer_timeout": 5,
    "connect_timeout": 5,
    "node_timeout": 20,
    "proxy_start_timeout": 30,
}


@dataclass(frozen=True)
class Replica:
    """A replica as status showed it, and a way to it that passes no proxy."""

    id: str
    node: Node
    state: str
    pid: int | None
    port: int
    revision: int

    def get(self, path) -> web.Reply:
        return self._request("GET", path)

    def _request(self, method, path, **options) -> web.Reply:
        ip, host = self.node.address, self.node.host
        with host.inside() if host else nullcontext():
            if host and web.accepts("127.0.0.1", self.port):  # It is guarded.
                ip = "127.0.0.1"
            return web.request(method, f"http://{ip}:{self.port}{path}", **options)

    def stats(self) -> dict:
        return self.get("/_stats").json

    def set(self, **values) -> None:
        """Change `healthy`, `info` or `holding` in a test server."""
        reply = self._request("POST", "/_set", json=values)
        assert reply.status == 200, reply

    def signal(self, number: signal.Signals) -> None:
        ours = [process for process in self.node.processes() if process.pid == self.pid]
        assert ours, f"{self.id} no longer has pid {self.pid}"
        send(ours, number)


class Cluster:
    def __init__(self, directory: Path | None = None, *, network=None, quick=True):
        """With a `netns.Network`, each daemon gets a host of its own there.

        `quick=False` leaves the product's own timings, for benchmarks.
        """
        self._temporary = directory is None
        self.directory = Path(directory or tempfile.mkdtemp(prefix="towpath-"))
        self.directory.mkdir(parents=True, exist_ok=True)
        self.network = network
        self.token = secrets.token_hex(16)
        self.marker = f"{secrets.token_hex(8)}/"
        self.settings: dict = {"store": "sqlite", **(QUICK if quick else {})}
        self.agent_settings: dict = {}
        self.program = [sys.executable, "-m", "towpath"]
        """What runs the daemons that are added from now on."""
        self.system_ca_file: Path | None = None
        self.controllers: list[Controller] = []
        self.nodes: dict[str, Node] = {}
        self.others: list[Daemon] = []
        self.env = {
            **{name: value for name, value in os.environ.items() if "TOWPATH_" not in name},
            MARKER: self.marker,
            "HARNESS_JOURNAL": str(self.directory / "journal"),
            "XDG_STATE_HOME": str(self.directory / "xdg"),
            "TOWPATH_ACME_DIRECTORY": "https://127.0.0.1:1/no-ca-in-tests",
        }
        self._loopback = Loopback()
        self._numbers = itertools.count(1)
        atexit.register(self.close)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        if isinstance(error, Exception):
            error.add_note(self.report())
        self.close()

    # Its parts

    def start(self, nodes=1, *, controllers=1, agent=None, **settings):
        """Start controllers with `settings` and nodes n1, n2... with `agent`, and wait for them.

        `nodes` is a count, or a list with further settings for each.
        """
        self.settings |= settings
        self.agent_settings |= agent or {}
        started = [self.add_controller(wait=False) for _ in range(controllers)]
        for controller in started:
            controller.wait_listening()
        # An agent that starts first has the default timeouts, and would reload to get ours.
        self.wait(self.status, "a leader")
        each = [{}] * nodes if isinstance(nodes, int) else nodes
        joining = [self.add_node(wait=False, **own) for own in each]
        for node in joining:
            node.wait_ready()
        return self

    def trust(self, ca_file: Path) -> None:
        """Make this the system's authority, for all that starts from now on."""
        self.system_ca_file, self.env["SSL_CERT_FILE"] = ca_file, str(ca_file)

    def add_controller(self, *, wait=True, host=None, env=None, **settings) -> Controller:
        name = f"c{len(self.controllers) + 1}"
        host, address = self._place(name, host)
        settings = {"listen": f"{address}:7400", **self.settings, **settings}
        controller = Controller(self, name, address, settings, host=host, env=env)
        self.controllers.append(controller)
        return controller.start(wait=wait)

    def add_node(self, name=None, *, wait=True, host=None, env=None, **settings) -> Node:
        name = name or f"n{len(self.nodes) + 1}"
        host, address = self._place(name, host)
        urls = [controller.url for controller in self.controllers]
        own = {"node": name, "address": address, "controller": urls}
        own["ca_file"] = self.settings.get("ca_file")
        settings = {**own, **self.agent_settings, **settings}
        node = self.nodes[name] = Node(self, name, address, settings, host=host, env=env)
        node.start(wait=False)
        if wait:
            node.wait_ready()
        return node

    def spawn(self, name, *command, env=None) -> Daemon:
        """Run anything else, to be stopped with the cluster."""
        env = {**self.client_env, MARKER: f"{self.marker}{name}/", **(env or {})}
        daemon = Daemon(name, [str(word) for word in command], env, self.directory)
        self.others.append(daemon)
        daemon.spawn()
        return daemon

    def serve(self, name, *, ip=None, port=8080) -> str:
        """Run a test server that Towpath knows nothing of, and return its IP:PORT."""
        ip = ip or self.new_address()
        self.spawn(name, *REPLICA, env={"HOST": ip, "PORT": str(port), "TOWPATH_APP": name})
        wait_for(lambda: web.accepts(ip, port), f"{name} to listen")
        return f"{ip}:{port}"

    def new_address(self) -> str:
        """A loopback address that nothing else uses."""
        return self._loopback.ip(next(self._numbers))

    def _place(self, name, host):
        host = host or (self.network and self.network.add_host(name))
        return host, host.address if host else self.new_address()

    @property
    def controller(self) -> Controller:
        return self.controllers[0]

    @property
    def node(self) -> Node:
        return next(iter(self.nodes.values()))

    @property
    def urls(self) -> list[str]:
        return [node.url for node in self.nodes.values()]

    # The API and the CLI

    def api(self, method, path, **options) -> web.Reply:
        """Ask the first controller that is neither dead nor paused."""
        for controller in self.controllers:
            if controller.running and psutil.Process(controller.pid).status() != "stopped":
                return controller.api(method, path, **options)
        raise ConnectionError("no controller runs")

    def call(self, method, path, json=None, **options):
        """The JSON of a call that must succeed."""
        reply = self.api(method, path, json=json, **options)
        assert reply.status < 300, f"{method} {path}: {reply.status} {reply.text}"
        return reply.json

    @property
    def client_env(self) -> dict[str, str]:
        env = {**self.env, "TOWPATH_TOKEN": self.token}
        if self.controllers:
            env["TOWPATH_CONTROLLER"] = ",".join(each.url for each in self.controllers)
        if ca_file := self.settings.get("ca_file"):
            env["TOWPATH_CA_FILE"] = str(ca_file)
        return env

    def cli(self, *arguments, check=True, env=None, input="") -> subprocess.CompletedProcess:
        result = subprocess.run(
            [sys.executable, "-m", "towpath", *map(str, arguments)],
            env={**self.client_env, **(env or {})},
            cwd=self.directory,
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or result.returncode == 0, result
        return result

    def spawn_cli(self, *arguments, env=None) -> Daemon:
        name = f"{arguments[0]}-{len(self.others) + 1}"
        return self.spawn(name, sys.executable, "-m", "towpath", *arguments, env=env)

    def app_file(self, apps: dict, name="apps.yaml") -> Path:
        path = self.directory / name
        path.write_text(json.dumps({"apps": apps}, indent=2))
        return path

    def put(self, name, spec) -> dict:
        return self.call("PUT", f"/v1/apps/{name}", spec)

    def deploy(self, name, spec) -> dict:
        """`put`, and wait until every proxy serves it."""
        change = self.put(name, spec)
        self.settle(name)
        return change

    def apply(self, apps: dict, *, prune=False) -> dict:
        """Apply several apps at once, and wait."""
        changes = self.call("POST", "/v1/apply" + "?prune=1" * prune, {"apps": apps})["apps"]
        self.settle(*([] if prune else apps))
        return changes

    def scale(self, name, replicas) -> None:
        self.call("POST", f"/v1/apps/{name}/scale", {"replicas": replicas})
        self.settle(name)

    def delete(self, *names) -> None:
        for name in names:
            self.call("DELETE", f"/v1/apps/{name}")
        self.wait(lambda: not self.status()["apps"].keys() & names, f"{names} to be gone")

    def watch(self, key, cursor=None, *, wait=30, delta=False) -> dict:
        query = {"wait": wait, "delta": int(delta)} | ({"cursor": cursor} if cursor else {})
        return self.call("GET", f"/v1/watch/{key}?{urlencode(query)}", timeout_s=wait + 30)

    # What it looks like now

    def status(self) -> dict:
        return self.call("GET", "/v1/status", timeout_s=10)

    def app(self, name) -> dict:
        return self.status()["apps"][name]

    def replicas(self, app, state: str | None = "RUNNING") -> list[Replica]:
        return [
            Replica(id, self.nodes[r["node"]], r["state"], r.get("pid"), r["port"], r["revision"])
            for id, r in sorted(self.app(app)["replicas"].items())
            if state in (None, r["state"])
        ]

    def targets(self, app, protocol="http") -> dict:
        return self.watch("TARGET_GROUPS")["value"][f"{app}/{protocol}"]["targets"]

    def events(self) -> list[dict]:
        return sorted(self.watch("EVENTS")["value"].values(), key=lambda event: event["sequence"])

    def journal(self, event: str) -> list[dict]:
        """What test servers, dead ones too, have recorded: each `start` or each `post`."""
        path = Path(self.env["HARNESS_JOURNAL"])
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    # Waiting

    def wait(self, condition, what="a condition", **options):
        """`wait_for`, whose failure shows status."""
        __tracebackhide__ = True
        return wait_for(condition, what, explain=self._status_text, **options)

    def settle(self, *names, **options) -> None:
        """Until these apps, or all, are where their specs put them, on every live proxy."""
        __tracebackhide__ = True

        def settled():
            apps = self.status()["apps"]
            return all(apps[name]["settled"] for name in names or apps)

        self.wait(settled, f"{', '.join(names) or 'all apps'} to settle", **options)

    # The end

    def leftovers(self) -> list[str]:
        """Processes other than the daemons themselves, such as replicas and HAProxy."""
        daemons = {daemon.pid for daemon in self._daemons if daemon.running}
        return [describe(process) for process in marked(self.marker) if process.pid not in daemons]

    def assert_no_leftovers(self) -> None:
        assert_only(self.marker, *(daemon.pid for daemon in self._daemons if daemon.running))

    def report(self, lines=60) -> str:
        """Status and the end of each daemon's log."""
        parts = [f"--- status ({self.directory})\n{self._status_text()}"]
        for daemon in self._daemons:
            state = "running" if daemon.running else "ended"
            parts += [f"--- {daemon.name} ({state})", *daemon.log.splitlines()[-lines:]]
        return "\n".join(parts)

    def close(self) -> None:
        atexit.unregister(self.close)
        kill_marked(self.marker)
        for daemon in self._daemons:
            if daemon.process:
                daemon.kill()
        self._loopback.close()
        if self._temporary:
            shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def _daemons(self) -> list[Daemon]:
        return [*self.controllers, *self.nodes.values(), *self.others]

    def _status_text(self) -> str:
        with suppress(AssertionError, OSError):
            status = self.status()
            rows = [*status.pop("apps").items(), *status.pop("nodes").items(), ("cluster", status)]
            return "\n".join(f"{name}: {json.dumps(row)}" for name, row in rows[-40:])
        return "(no controller gives status)"
