"""One controller's own certificate, and its TLS contexts."""

import socket
import ssl
import time
from collections.abc import Iterable

import psutil

from towpath.controller.security.authority import RENEW_AFTER_S, issue
from towpath.controller.state.records import Authority, ClusterRecord
from towpath.system.tls import CONTROLLER_NAME, NODE_NAME, client_context, server_context
from towpath.wire.base import Wire
from towpath.wire.security import Encryption


class Shared(Wire):
    """What a leader tells its followers through the store."""

    authority: Authority
    encryption: Encryption

    @classmethod
    def of(cls, cluster: ClusterRecord) -> "Shared":
        assert cluster.authority is not None
        return cls(authority=cluster.authority, encryption=cluster.encryption)


class Identity:
    """The certificate also names `hosts` and this machine's addresses, for clients like curl."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self.shared: Shared | None = None
        self._hosts = list(hosts)
        self._issued: tuple[Authority, float, ssl.SSLContext, ssl.SSLContext] | None = None

    @property
    def requires_tls(self) -> bool:
        return self.shared is None or self.shared.encryption == "required"

    def server(self) -> ssl.SSLContext | None:
        return self._contexts(self.shared.authority)[0] if self.shared else None

    def client(self) -> ssl.SSLContext | None:
        return self._contexts(self.shared.authority)[1] if self.shared else None

    def toward_nodes(self) -> ssl.SSLContext | None:
        return self.client() if self.shared and self.shared.encryption != "off" else None

    def _contexts(self, authority: Authority) -> tuple[ssl.SSLContext, ssl.SSLContext]:
        now, last = time.time(), self._issued
        # The clock may also have been set back, to before the certificate's start.
        if not last or last[0] != authority or not 0 <= now - last[1] < RENEW_AFTER_S:
            names = [CONTROLLER_NAME, NODE_NAME, *sorted({*self._hosts, *_own_names()})]
            pem = issue(authority, "controller", "controller", filter(str.isascii, names), now)
            client = client_context(authority.certificate, pem)
            last = self._issued = authority, now, server_context(pem), client
        return last[2:]


def _own_names() -> list[str]:
    found = (each for interface in psutil.net_if_addrs().values() for each in interface)
    ips = [each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
    return [socket.gethostname(), "localhost", *(ip for ip in ips if "%" not in ip)]
