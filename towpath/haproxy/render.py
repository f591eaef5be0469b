"""Renders the files that a worker starts from: its config, maps and Lua scripts."""

import hashlib
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

import jinja2

from towpath.config.settings import ClusterSettings
from towpath.config.units import join_address
from towpath.haproxy import route_entry
from towpath.haproxy.commands import OWN_CONNECTION, POOLING, health_checks, pool_naming
from towpath.haproxy.connection_limits import connection_limits
from towpath.haproxy.layout import (
    GATEWAY,
    HANDOVER,
    HELD,
    REQUEUE,
    UNLIMITED,
    Layout,
    Pool,
    pool_of,
)
from towpath.wire import endpoint, request_limits, targets
from towpath.wire.proxy import ProxySetup

CONFIG = "haproxy.cfg"
_ERROR_FILE = "large_head.http"


@cache
def _scripts() -> dict[str, str]:
    found = sorted(files(__package__).joinpath("lua").iterdir(), key=lambda file: file.name)
    scripts = {file.name: file.read_text("utf-8") for file in found if file.name.endswith(".lua")}
    return scripts | {"route_fields.lua": route_entry.lua_module()}


@cache
def _error_file() -> dict[str, str]:
    return {_ERROR_FILE: files(__package__).joinpath("templates", _ERROR_FILE).read_text("utf-8")}


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # An upgrade replaces the files under a running agent, which must keep to its own.
        auto_reload=False,
    )
    environment.filters["ms"] = lambda seconds: f"{max(round(seconds * 1000), 1)}ms"
    environment.globals["field"] = route_entry.field_expression
    return environment.get_template(f"{CONFIG}.j2")


def listeners(setup: ProxySetup) -> dict[str, tuple[str, int]]:
    """The IP and port of each frontend."""
    public = {name: (setup.public_ip, port) for name, port in setup.public_ports.items()}
    return public | {"peer": (setup.address, setup.peer_port)}


@dataclass(frozen=True)
class BaseConfig:
    """The config without the pools of backends. Only a reload can change this part."""

    text: str

    @classmethod
    def of(
        cls, setup: ProxySetup, settings: ClusterSettings, certificates: Sequence[str], threads: int
    ) -> "BaseConfig":
        _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        ports = len(setup.public_ports)
        text = _template().render(
            settings=settings,
            threads=threads,
            connections=connection_limits(setup.agent.max_connections, ports, file_limit),
            limits=request_limits,
            binds={name: join_address(*end) for name, end in listeners(setup).items()},
            certificates=certificates,
            trusted=" ".join(str(net) for net in settings.trusted_proxies if "%" not in str(net)),
            pooling=POOLING,
            pool_naming=pool_naming,
            own_connection=OWN_CONNECTION,
            headers=targets,
            endpoint=endpoint,
            gateway=GATEWAY,
        )
        return cls(text)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join([self.text, *_scripts().values()]).encode()).hexdigest()[:16]


def render(base: BaseConfig, layout: Layout) -> dict[str, str]:
    """Contents by file name. Servers that are leaving are left out."""
    maps = {
        name: "".join([f"{key} {value}\n" for key, value in entries.items()])
        for name, entries in layout.maps.items()
    }
    return maps | _scripts() | _error_file() | {HELD: "", CONFIG: base.text + _pools(layout)}


def _pools(layout: Layout) -> str:
    lines = []
    for backend, servers in layout.backends.items():
        pool = pool_of(backend)
        if pool.role == "home":
            lines.append(f"\nbackend {backend} from {pool.protocol}_homes")
        else:
            # HAProxy does not allow force-persist and use-server in a defaults section.
            lines += [
                f"\nbackend {backend} from {pool.protocol}_replicas",
                "    force-persist if { var(txn.pin) -m found }",
                "    use-server %[var(txn.server)] if { var(txn.server) -m found }",
                *_ways_back(pool),
            ]
        for name, server in servers.items():
            line = f"    server {name} {server.address} maxconn {server.maxconn}"
            if pool.role != "home":
                line += f" {health_checks(server)}"
            if server.state == "ready":
                lines.append(line)
            elif pool.placeholders:
                lines.append(f"{line} disabled")
    return "\n".join(lines) + "\n"


def _ways_back(pool: Pool) -> list[str]:
    """The servers that requeueing.lua describes. gRPC calls do not queue, so need no handover."""
    way = f"unix@requeue.sock maxconn {UNLIMITED} send-proxy-v2 proxy-v2-options unique-id"
    requeue = f"    server {REQUEUE} {way} backup"
    if pool.protocol == "grpc":
        return [f"{requeue} {OWN_CONNECTION}"]
    return [requeue, f"    server {HANDOVER} {way} weight 0"]
