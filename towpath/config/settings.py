"""Every setting of the daemons. Each field is a flag, a `TOWPATH_` variable and a config key."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, ConfigDict, Field, IPvAnyNetwork, model_validator

from towpath.config.endpoint import Origin
from towpath.config.gpus import GpuEntry
from towpath.config.names import Labels, Name, RoutePrefix
from towpath.config.strict import Strict
from towpath.config.units import (
    Duration,
    HostAndPort,
    IpAddress,
    Port,
    PortRange,
    PositiveDuration,
    Size,
    is_host,
    ports_in,
)

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["auto", "json", "text"]


def controller_url(text: str) -> str:
    url = (text.strip() if "://" in text else f"http://{text.strip()}").rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(url)
        reachable = is_host(parts.hostname or "") and parts.port != 0
        # A login in the URL would need the header that carries the token.
        plain = "@" not in parts.netloc and not parts.query
        if url.startswith(("http://", "https://")) and reachable and plain:
            return url
    raise ValueError(f"{text!r} is not a controller URL; write it like http://HOST:7400")


ControllerUrl = Annotated[str, AfterValidator(controller_url)]


class ClusterSettings(Strict):
    """Given to the controller, which passes them on to every agent."""

    # An agent may be older than the controller that sends these.
    model_config = ConfigDict(extra="ignore")

    proxy_location: Literal["every-node", "head-only", "disabled"] = Field(
        "every-node", description="Which nodes run a proxy: every-node, head-only or disabled."
    )
    encrypt: Literal["guarded", "all"] = Field(
        "guarded", description="Whose traffic between nodes is encrypted: guarded apps', or all."
    )
    http_port_range: PortRange = Field("30000-31000", description="Replicas' HTTP ports.")
    grpc_port_range: PortRange = Field("31500-32500", description="Replicas' gRPC ports.")
    port_quarantine: Duration = Field(
        10, description="Least time before a released port is used again."
    )

    report_interval: PositiveDuration = Field(2, description="Time between idle agents' reports.")
    node_timeout: PositiveDuration = Field(10, description="Silence after which a node is lost.")
    peer_check_interval: PositiveDuration = Field(0.5, description="Time between peer probes.")
    peer_timeout: PositiveDuration = Field(
        2, description="Silence after which other proxies avoid a node."
    )
    health_interval: PositiveDuration = Field(1, description="Time between checks of a replica.")
    health_timeout: PositiveDuration = Field(1.5, description="Time that one such check may take.")
    info_interval: PositiveDuration = Field(
        1, description="Time between polls of a replica's info path."
    )
    stats_interval: PositiveDuration = Field(
        2, description="Least time between two publications of replicas' stats."
    )
    proxy_check_interval: PositiveDuration = Field(
        2, description="Time between the controller's checks of a proxy, and each one's deadline."
    )
    proxy_start_timeout: PositiveDuration = Field(
        10, description="Time for a proxy to become ready; it gets as much again per restart."
    )
    min_drain_period: Duration = Field(
        15, description="Least time that a draining proxy keeps serving."
    )

    connect_timeout: PositiveDuration = Field(2, description="Time to connect to a replica.")
    header_timeout: PositiveDuration = Field(30, description="Time to send a request's headers.")
    keep_alive_timeout: PositiveDuration = Field(
        120, description="Time that an idle client connection stays open."
    )
    request_timeout: PositiveDuration = Field(
        3600, description="Longest silence within a request, a stream or a WebSocket."
    )
    queue_timeout: PositiveDuration = Field(60, description="Longest wait for a free replica.")
    retries: int = Field(3, ge=0, le=10, description="Further tries of a request that never ran.")
    buffer_size: Size = Field(
        ByteSize(16 * 2**10),
        ge=16 * 2**10,
        le=8 * 2**20,
        description="How much of a request HAProxy reads before a replica takes it, up to 8MiB.",
    )
    access_log: bool = Field(True, description="Log every request on its proxy's node.")
    log_file_size: Size = Field(
        ByteSize(10 * 2**20), ge=4096, description="Size at which a log file is rotated."
    )
    trusted_proxies: list[IPvAnyNetwork] = Field(
        [], max_length=50, description="Networks whose X-Forwarded headers are believed."
    )
    gateway_route: RoutePrefix = Field("/v1", description="Route of the endpoint for models.")
    gateway_origins: list[Origin] = Field(
        [], max_length=100, description="Origins from which browsers may call that endpoint, or *."
    )
    max_source_size: Size = Field(
        ByteSize(100 * 2**20),
        ge=1024,
        le=512 * 2**20,
        description="Largest source of an app, up to 512MiB.",
    )
    gateway_max_body: Size = Field(
        ByteSize(128 * 2**20),
        ge=1024,
        description="Largest request body that the endpoint for models takes.",
    )

    @model_validator(mode="after")
    def _related(self) -> Self:
        http, grpc = ports_in(self.http_port_range), ports_in(self.grpc_port_range)
        if http.start < grpc.stop and grpc.start < http.stop:
            raise ValueError("http_port_range and grpc_port_range overlap; move one of them")
        if self.node_timeout < 3 * self.report_interval:
            raise ValueError("node_timeout must be at least three times report_interval")
        if self.peer_timeout < 2 * self.peer_check_interval:
            raise ValueError("peer_timeout must be at least twice peer_check_interval")
        return self


class DaemonSettings(Strict):
    state_dir: Path | None = Field(None, description="Where state, sockets and logs are kept.")
    token: str | None = Field(
        None,
        repr=False,
        description="A controller's admin token, or the token that an agent joins with. Prefer "
        "the variable, since other users can read a flag.",
    )
    ca_file: Path | None = Field(None, description="CA that signed the controllers' --api-cert.")
    plain_http: list[IPvAnyNetwork] = Field(
        [], max_length=50, description="Networks that may call without TLS, as loopback may."
    )
    log_level: LogLevel = Field("info", description="debug, info, warning or error.")
    log_format: LogFormat = Field(
        "auto", description="text, json, or auto, which is text on a terminal."
    )


class ControllerSettings(ClusterSettings, DaemonSettings):
    model_config = ConfigDict(extra="forbid")

    listen: HostAndPort = Field("127.0.0.1:7400", description="Address of the API.")
    advertise: ControllerUrl | None = Field(
        None, description="URL at which other controllers reach this one."
    )
    api_cert: Path | None = Field(None, description="PEM certificate chain for the API.")
    api_key: Path | None = Field(None, description="Its key, if not in the same file.")
    acme_directory: str = Field(
        "https://acme-v02.api.letsencrypt.org/directory",
        pattern="^https://",
        description="URL of the CA that issues certificates for apps with https.",
    )
    acme_email: str | None = Field(None, description="Address at which that CA may write to you.")
    acme_ca_file: Path | None = Field(
        None, description="CA of that URL, if it is not a public one."
    )
    store: str = Field("sqlite", description="sqlite, or etcd://HOST:PORT[,HOST:PORT][/PREFIX].")
    etcd_ca_file: Path | None = Field(None, description="CA of etcd's certificates; turns TLS on.")
    etcd_cert: Path | None = Field(None, description="Client certificate for etcd.")
    etcd_key: Path | None = Field(None, description="Its key, if not in the same file.")
    etcd_user: str | None = Field(None, description="User to log in to etcd as.")
    etcd_password: str | None = Field(None, repr=False, description="That user's password.")
    lease_ttl: Duration = Field(5, ge=2, description="Time until a dead leader is replaced.")

    @property
    def cluster_settings(self) -> ClusterSettings:
        fields = {name: getattr(self, name) for name in ClusterSettings.model_fields}
        return ClusterSettings.model_construct(**fields)


class AgentSettings(DaemonSettings):
    controller: list[ControllerUrl] = Field(
        ["http://127.0.0.1:7400"], min_length=1, description="URLs of the controllers."
    )
    cluster: str | None = Field(
        None, description="Id of the cluster to move to, when the controller's has changed."
    )
    node: Name = Field(
        default_factory=socket.gethostname,
        description="This node's name; by default the host name.",
    )
    address: IpAddress | None = Field(
        None, description="This node's IP; by default its own end of the path to the controller."
    )
    bind: IpAddress | None = Field(
        None, description="IP of the public ports, if it is not --address."
    )
    http_port: Port = Field(8000, ge=1, description="Public HTTP port.")
    grpc_port: Port = Field(9000, description="Public gRPC port; 0 for none.")
    https_port: Port = Field(
        8443, description="Public HTTPS port, once there is a certificate; 0 for none."
    )
    grpc_tls_port: Port = Field(9443, description="Public gRPC port with TLS; 0 for none.")
    tls_cert: list[Path] = Field(
        [], max_length=64, description="PEM files, each a chain and its key; chosen by SNI."
    )
    agent_port: Port = Field(7401, description="The agent's own port; 0 picks a free one.")
    peer_port: Port = Field(
        7402, description="Port for traffic between proxies; 0 picks a free one."
    )
    zone: Name | None = Field(None, description="Failure domain that replicas spread over.")
    label: Labels = Field({}, description="KEY=VALUE for an app's node_labels to match.")
    head: bool = Field(False, description="Run a proxy here under proxy location head-only.")
    gpus: list[GpuEntry] | None = Field(
        None, description="GPUs to use, like 0,1 or 0=24GiB, or none; by default all."
    )
    gpu_vendor: Literal["nvidia", "amd"] | None = Field(
        None, description="nvidia or amd; by default amd if only its driver is loaded."
    )
    cpus: float | None = Field(None, ge=0, description="CPUs to offer; by default all.")
    memory: Size | None = Field(None, description="Memory to offer; by default all.")
    proxy: Literal["haproxy", "builtin"] = Field(
        "haproxy", description="Which proxy to run: haproxy or builtin."
    )
    haproxy_binary: str = Field("haproxy", description="Name or path of the HAProxy program.")
    threads: int | None = Field(
        None, ge=1, le=64, description="HAProxy's threads; by default one per CPU, up to 8."
    )
    max_connections: int | None = Field(
        None, ge=10, description="Connections on each public port; by default from the file limit."
    )
    gateway_workers: int = Field(
        1, ge=1, le=64, description="Processes that serve the endpoint for models on this node."
    )
    node_stop_timeout: Duration = Field(
        60, description="Longest drain before the node stops on SIGUSR1, as at a reboot."
    )
    spare_backends: int = Field(
        64, ge=1, le=30_000, description="Apps per protocol that fit before the first reload."
    )
