"""One real controller or agent of a test cluster."""

import json
import signal
import ssl
from contextlib import suppress

import psutil

from tests.harness import web
from tests.harness.processes import MARKER, Daemon, assert_only, kill_marked, marked, send


class TowpathDaemon(Daemon):
    """`settings` and `env` may be changed between a stop and a start."""

    role: str

    def __init__(self, cluster, name, address, settings, *, host=None, env=None):
        self.cluster = cluster
        self.address = address
        self.host = host
        self.state_dir = cluster.directory / name
        self.settings = {"state_dir": self.state_dir, **settings}
        self._config = cluster.directory / f"{name}.json"
        self._marker = f"{cluster.marker}{name}/"
        command = [*cluster.program, self.role, "--config", str(self._config)]
        super().__init__(
            name,
            host.command(*command) if host else command,
            {**cluster.env, "TOWPATH_TOKEN": cluster.token, MARKER: self._marker, **(env or {})},
            cluster.directory,
        )

    def start(self, *, wait=True, **settings):
        """A setting of None goes back to its default."""
        self.settings |= settings
        given = {name: value for name, value in self.settings.items() if value is not None}
        self._config.write_text(json.dumps(given, default=str))
        self.spawn()
        if wait:
            self.wait_listening()
        return self

    def restart(self, *, kill=False, wait=True, **settings):
        self.stop(signal.SIGKILL if kill else signal.SIGTERM)
        return self.start(wait=wait, **settings)

    def wait_listening(self) -> None:
        self.cluster.wait(lambda: not self.running or self._answers(), f"{self.name} to listen")
        assert self.running, f"{self.name} exited with code {self.exit_code()}:\n{self.log}"

    def processes(self) -> list[psutil.Process]:
        """The daemon and all that it ever started."""
        return marked(self._marker)

    def assert_no_leftovers(self) -> None:
        """Nothing that it started is left."""
        assert_only(self._marker, *([self.pid] if self.running else []))

    def power_off(self) -> None:
        """Kill the daemon and all that it started, as if at once."""
        kill_marked(self._marker)
        self.exit_code()

    def freeze(self) -> None:
        """Stop the daemon and all that it started. Their ports still accept."""
        send(self.processes(), signal.SIGSTOP)

    def thaw(self) -> None:
        send(self.processes(), signal.SIGCONT)

    def _answers(self) -> bool:
        raise NotImplementedError


class Controller(TowpathDaemon):
    role = "controller"
    speaks_plain = False
    """Set this for a controller of the last release, which has no TLS of its own."""

    @property
    def url(self) -> str:
        scheme = "https" if self.settings.get("api_cert") else "http"
        return f"{scheme}://{self.settings['listen']}"

    def api(self, method, path, *, token=None, headers=None, **options) -> web.Reply:
        """Whatever this controller answers. The token is the admin's; "" sends none."""
        token = self.cluster.token if token is None else token
        headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
        ca_file = self.settings.get("ca_file") or self.cluster.system_ca_file
        tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        url = self.url
        if self.host and not (tls or self.speaks_plain):
            url, tls = url.replace("http:", "https:"), web.UNVERIFIED
        return web.request(method, url + path, headers=headers, tls=tls, **options)

    def _answers(self) -> bool:
        if self.settings["store"] == "sqlite":
            return self.api("GET", "/healthz", timeout_s=5).status == 200
        # A shared store may be out of reach on purpose.
        return bool(self.api("GET", "/healthz", timeout_s=5))


class Node(TowpathDaemon):
    """`kill`, `stop`, `pause` and `restart` reach the agent alone."""

    role = "agent"

    def _url(self, setting: str, default: int) -> str:
        return f"http://{self.address}:{self.settings.get(setting, default)}"

    @property
    def url(self) -> str:
        return self._url("http_port", 8000)

    @property
    def agent_url(self) -> str:
        return self._url("agent_port", 7401)

    @property
    def peer_url(self) -> str:
        return self._url("peer_port", 7402)

    @property
    def grpc_address(self) -> str:
        return self._url("grpc_port", 9000).removeprefix("http://")

    def request(self, method, path, **options) -> web.Reply:
        return web.request(method, self.url + path, **options)

    def get(self, path, **options) -> web.Reply:
        return self.request("GET", path, **options)

    def post(self, path, **options) -> web.Reply:
        return self.request("POST", path, **options)

    def status(self) -> dict:
        return self.cluster.status()["nodes"][self.name]

    def wait_ready(self) -> None:
        """Until it has joined and its proxy, if it is to run one, is healthy."""

        def ready():
            if not self.running:
                return True
            status, location = self.status(), self.cluster.controller.settings.get("proxy_location")
            if location == "disabled" or (location and not self._in(location)):
                return status["state"] == "ALIVE"
            # The controller may find it healthy before the agent has told of it.
            healthy = status["proxy"]["state"] == "HEALTHY" and status["proxy"]["pid"]
            return healthy and self.get("/-/healthz").status == 200

        self.cluster.wait(ready, f"{self.name} to be ready")
        assert self.running, f"{self.name} exited with code {self.exit_code()}:\n{self.log}"

    def haproxy(self) -> list[psutil.Process]:
        """The master, then its workers. It needs no controller."""
        found = {}
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if process.name() == "haproxy" and not {"-c", "-v", "-vv"} & {*process.cmdline()}:
                    found[process] = process.ppid()
        pids = {process.pid for process in found}
        return sorted(found, key=lambda process: (found[process] in pids, process.pid))

    def wait_gateway(self) -> list[int]:
        """Until the controller knows of a gateway that serves. Returns its workers' pids."""
        return self.cluster.wait(lambda: self.status()["gateway_pids"], "a gateway to serve")

    def reloads(self) -> int:
        """A new node may have one already, if its proxy started before the settings came."""
        return self.status()["proxy"]["reloads"]

    def reload(self) -> None:
        """Force a reload of its proxy, and wait for it."""
        before = self.reloads()
        self.cluster.call("POST", f"/v1/nodes/{self.name}/reload")
        self.cluster.wait(lambda: self.reloads() > before, "a reload")

    def drain(self, *, wait=True) -> None:
        self.cluster.call("POST", f"/v1/nodes/{self.name}/drain")
        if wait:
            self.wait_drained()

    def wait_drained(self) -> None:
        def drained():
            status = self.status()
            return status["state"] == "DRAINED" and status["settled"]

        self.cluster.wait(drained, f"{self.name} to drain")

    def undrain(self) -> None:
        self.cluster.call("POST", f"/v1/nodes/{self.name}/undrain")
        self.wait_ready()

    def signal_haproxy(self, number: signal.Signals) -> None:
        processes = self.haproxy()
        assert processes, f"{self.name} runs no HAProxy"
        send(processes, number)

    def _in(self, location: str) -> bool:
        return location == "every-node" or bool(self.settings.get("head"))

    def _answers(self) -> bool:
        return bool(web.request("GET", f"{self.agent_url}/healthz", timeout_s=5))
