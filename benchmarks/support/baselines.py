"""Other servers, to stand behind Towpath or beside it. Each ends with its cluster."""

import json
import os
import signal
from pathlib import Path

import jinja2

from benchmarks.support.measure import until
from tests.harness import web
from tests.harness.cluster import Cluster

PORT = 8080
GRPC_PORT = 8081
THREADS = min(len(os.sched_getaffinity(0)), 8)
"""As many as Towpath gives its HAProxy."""


def _listening(ip: str) -> None:
    until(lambda: web.accepts(ip, PORT), 0.02)


def nginx(cluster: Cluster) -> str:
    """The IP of a server that answers at once: in HTTP/1.1, and in HTTP/2 as gRPC would."""
    ip, directory = cluster.new_address(), cluster.directory
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 100000000;
            {" ".join(f"{kind}_temp_path {directory};" for kind in kinds)}
            server {{ listen {ip}:{PORT}; return 200 ok; }}
            server {{
                listen {ip}:{GRPC_PORT} http2; default_type application/grpc;
                add_trailer grpc-status 0; return 200 hello;
            }}
        }}""")
    cluster.spawn("nginx", "nginx", "-e", "stderr", "-c", directory / "nginx.conf")
    _listening(ip)
    return ip


class BareHAProxy:
    """The least config that keeps connections alive."""

    def __init__(self, cluster: Cluster, backend_ip: str) -> None:
        self.ip, self._backend_ip = cluster.new_address(), backend_ip
        self.url = f"http://{self.ip}:{PORT}"
        self._config = cluster.directory / "bare.cfg"
        self._write(None)
        self._daemon = cluster.spawn("bare", "haproxy", "-W", "-f", self._config)
        _listening(self.ip)

    def route(self, names: list[str]) -> None:
        """Rewrite the config with a backend for each name, and reload."""
        self._write(names)
        self._daemon.process.send_signal(signal.SIGUSR2)

    def _write(self, names: list[str] | None) -> None:
        server = f"  server s {self._backend_ip}:{PORT}"
        lines = ["global", f"  nbthread {THREADS}", "defaults"]
        lines += ["  mode http", "  http-reuse always"]
        lines += [f"  timeout {kind} 60s" for kind in ("connect", "client", "server")]
        lines += ["listen grpc", f"  bind {self.ip}:{GRPC_PORT} proto h2"]
        lines += [f"  server s {self._backend_ip}:{GRPC_PORT} proto h2"]
        lines += ["listen http", f"  bind {self.ip}:{PORT}"]
        if names is None:
            lines.append(server)
        for name in names or ():
            lines.append(f"  use_backend {name} if {{ path /{name} }}")
        for name in names or ():
            lines += [f"backend {name}", server]
        self._config.write_text("\n".join(lines) + "\n")


class HandWrittenHAProxy:
    """Does for each request what Towpath does, for apps that have one static target each."""

    def __init__(self, cluster: Cluster, apps: dict[str, dict]) -> None:
        ip = cluster.new_address()
        self.url = f"http://{ip}:{PORT}"
        routes, config = (cluster.directory / f"handwritten.{kind}" for kind in ("map", "cfg"))
        routes.write_text("".join(f"/{name}/ {name}\n" for name in apps))
        source = Path(__file__).with_name("handwritten.cfg.j2").read_text()
        template = jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)
        config.write_text(
            template.render(threads=THREADS, address=f"{ip}:{PORT}", routes=routes, apps=apps)
        )
        cluster.spawn("handwritten", "haproxy", "-f", config)
        _listening(ip)


class Traefik:
    """With its file provider, which by default takes at most one change in 2 s."""

    def __init__(self, cluster: Cluster, backend_ip: str, names: list[str]) -> None:
        ip, self._backend_ip = cluster.new_address(), backend_ip
        self.url = f"http://{ip}:{PORT}"
        self._routes = cluster.directory / "traefik" / "routes.yaml"
        self._routes.parent.mkdir()
        self.route(names)
        cluster.spawn(
            "traefik",
            "traefik",
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            f"--entryPoints.web.address={ip}:{PORT}",
            f"--providers.file.directory={self._routes.parent}",
        )
        _listening(ip)

    def route(self, names: list[str]) -> None:
        service = {"loadBalancer": {"servers": [{"url": f"http://{self._backend_ip}:{PORT}"}]}}
        routers = {name: {"rule": f"PathPrefix(`/{name}`)", "service": name} for name in names}
        text = json.dumps({"http": {"routers": routers, "services": dict.fromkeys(names, service)}})
        draft = self._routes.parent.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self._routes)
