"""TLS under the cluster's own CA: the names in its certificates, and the contexts that use them."""

import hashlib
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

import aiohttp
from yarl import URL

from towpath.system.syscalls import memfd_create

CONTROLLER_NAME = "controller.towpath"
"""Only controllers' certificates have this name."""
NODE_NAME = "node.towpath"
"""Every daemon's certificate has this name. No address is checked, since addresses change."""

NEEDS_TLS = (
    "This port needs TLS from other machines; use https:// with the CA that `towpath ca` prints, "
    "or allow your network with --plain-http."
)


def replica_name(node: str, port: int | str) -> str:
    """The TLS server name that leads through a node's peer port to the replica on this port."""
    return f"{port}.{hashlib.sha256(node.encode()).hexdigest()[:16]}.{NODE_NAME}"


@lru_cache(maxsize=2**13)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def load_certificate(context: ssl.SSLContext, pem: str) -> None:
    """Load a chain and its key. The `ssl` module reads them only from a file."""
    with os.fdopen(memfd_create("certificate"), "w") as file:
        file.write(pem)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")


@lru_cache(maxsize=4)
def client_context(ca: str, certificate: str | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ca)
    if certificate:
        load_certificate(context, certificate)
    return context


def server_context(certificate: str, client_ca: str | None = None) -> ssl.SSLContext:
    """With `client_ca`, a client may show a certificate too; see `serving.caller`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(context, certificate)
    if client_ca:
        context.load_verify_locations(cadata=client_ca)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context


def upgrading(context: Callable[[], ssl.SSLContext | None]) -> type[aiohttp.ClientRequest]:
    """A `request_class` that sends `http` URLs beyond loopback over TLS, if there is a context."""

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: URL, **options: Any) -> None:
            if url.scheme == "http" and not is_loopback(url.host or "") and (tls := context()):
                url = url.with_scheme("https").with_port(url.port)
                options |= {"ssl": tls, "server_hostname": options["server_hostname"] or NODE_NAME}
            super().__init__(method, url, **options)

    return Request
