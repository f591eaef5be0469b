"""Renders the files that a worker starts from: its config, maps and Lua scripts."""

import hashlib
import resource
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

import jinja2

from towpath.config.units import join_address
from towpath.haproxy import route_entry
from towpath.haproxy.commands import (
    CA_PEM,
    MUTUAL_TLS,
    NODE_PEM,
    OWN_CONNECTION,
    POOLING,
    health_checks,
    pool_naming,
    word,
)
from towpath.haproxy.connection_limits import connection_limits
from towpath.haproxy.entries import digest
from towpath.haproxy.grpc_retries import RETRY_REFUSED_CALLS
from towpath.haproxy.layout import (
    GATEWAY,
    HANDOVER,
    HELD,
    REQUEUE,
    TLS_PLACEHOLDER,
    UNLIMITED,
    WAYS,
    Layout,
    Pool,
    pool_of,
)
from towpath.spec.hosts import is_covered
from towpath.system.tls import NEEDS_TLS
from towpath.wire import endpoint, request_limits, targets
from towpath.wire.proxy import ProxyOptions, ProxySetup, tls_report
from towpath.wire.security import ACME_PATH, TlsReport

CONFIG = "haproxy.cfg"
ISSUED_PREFIX = "issued-"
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
        optimized=False,  # Compiling takes longer than the few renderings could gain from it.
    )
    environment.filters["ms"] = lambda seconds: f"{max(round(seconds * 1000), 1)}ms"
    environment.globals["field"] = route_entry.field_expression
    return environment.get_template(f"{CONFIG}.j2")


def _issued(setup: ProxySetup, options: ProxyOptions) -> dict[str, str]:
    hosts = sorted(options.https.hosts.items()) if setup.agent.https_port else ()
    return {host: pem for host, pem in hosts if pem}


def _public_ports(setup: ProxySetup, options: ProxyOptions | None) -> dict[str, int]:
    has_issued = options and _issued(setup, options)
    return setup.public_ports | ({"https": setup.agent.https_port} if has_issued else {})


def listeners(setup: ProxySetup, options: ProxyOptions | None) -> dict[str, tuple[str, int]]:
    """The IP and port of each frontend that has one."""
    ports = _public_ports(setup, options) if options is None or options.public else {}
    public = {name: (setup.public_ip, port) for name, port in ports.items()}
    links = {f"link to {app}": end for app, end in options.links.items()} if options else {}
    return public | links | {"peer": (setup.address, setup.peer_port)}


@dataclass(frozen=True)
class BaseConfig:
    """The config without the pools of backends. Only a reload can change this part."""

    text: str
    files: Mapping[str, str]
    """The certificates and lists that the text names."""
    tls: TlsReport

    @classmethod
    def of(
        cls,
        setup: ProxySetup,
        options: ProxyOptions,
        own_files: Sequence[str],
        own_ends: dict[str, float],
        threads: int,
    ) -> "BaseConfig":
        _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        ports, settings = _public_ports(setup, options), options.settings
        issued = _issued(setup, options)
        own_ends = own_ends if "https" in ports else {}
        tls = tls_report(options).model_copy(update={"issued": list(issued), "own": own_ends})
        # A certificate of the user's own wins, even one with a wildcard.
        sites = {
            f"{ISSUED_PREFIX}{digest(host)}.pem": pem
            for host, pem in issued.items()
            if not is_covered(host, own_ends)
        }
        secured = [h for h in sorted(options.https.hosts) if h in issued or is_covered(h, own_ends)]
        lists = {"ordered.lst": tls.challenges, "secured.lst": secured}
        files = sites | {name: _lines(hosts) for name, hosts in lists.items() if hosts}
        if own := options.credentials:
            files |= {NODE_PEM: own.certificate, CA_PEM: own.ca}
        if own_files or sites:
            files["certificates.lst"] = _lines([*own_files, *sites])
        text = _template().render(
            settings=settings,
            options=options,
            threads=threads,
            connections=connection_limits(setup.agent.max_connections, len(ports), file_limit),
            limits=request_limits,
            ports=ports,
            binds={name: join_address(*end) for name, end in listeners(setup, options).items()},
            files=files,
            trusted=_networks(settings.trusted_proxies),
            plain=_networks([setup.address, *setup.agent.plain_http]),
            pooling=POOLING,
            pool_naming=pool_naming,
            own_connection=OWN_CONNECTION,
            retry_refused_calls=RETRY_REFUSED_CALLS,
            mutual_tls=MUTUAL_TLS,
            needs_tls=NEEDS_TLS,
            acme_path=ACME_PATH,
            thumbprint=tls.challenges and word(options.https.thumbprint),
            has_options=route_entry.HAS_OPTIONS,
            headers=targets,
            endpoint=endpoint,
            gateway=GATEWAY,
        )
        return cls(text, files, tls)

    @cached_property
    def fingerprint(self) -> str:
        parts = [self.text, *self.files.values(), *_scripts().values()]
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _lines(words: Iterable[str]) -> str:
    return "".join(f"{word(each)}\n" for each in words)


def _networks(networks: Iterable[object]) -> str:
    return " ".join(text for text in map(str, networks) if "%" not in text)


def render(base: BaseConfig, layout: Layout) -> dict[str, str]:
    """Contents by file name. Servers that are leaving are left out."""
    maps = {
        name: "".join([f"{key} {value}\n" for key, value in entries.items()])
        for name, entries in layout.maps.items()
    }
    fixed = {**base.files, **_scripts(), **_error_file(), HELD: ""}
    return maps | fixed | {CONFIG: base.text + _pools(layout, has_tls=NODE_PEM in base.files)}


def _pools(layout: Layout, *, has_tls: bool) -> str:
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
        if pool.protocol == "grpc":
            lines.append(RETRY_REFUSED_CALLS)
        for name, server in servers.items():
            line = f"    server {name} {server.connects_to} maxconn {server.maxconn}"
            if has_tls and (server.has_tls or (pool.placeholders and name[0] == TLS_PLACEHOLDER)):
                tls_name = f"str({backend}/{name}),map_str({WAYS}),field(2,|)"
                line += f' {MUTUAL_TLS} sni {tls_name} "$POOL_KEYWORD" {tls_name}'
                line += " alpn h2" if pool.protocol == "grpc" else ""
            elif server.fresh:
                line += " pool-max-conn 0"
            if pool.role != "home":
                observe = '"$GRPC_OBSERVE"' if pool.protocol == "grpc" else "layer4"
                line += f" {health_checks(server, observe)}"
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
