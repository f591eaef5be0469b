"""Starting and stopping a controller."""

import asyncio
import ipaddress
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
import structlog
from aiohttp import web
from yarl import URL

from towpath.config.settings import ControllerSettings
from towpath.config.units import join_address, split_address
from towpath.controller import tokens
from towpath.controller.api.server import make_app
from towpath.controller.controller import Controller
from towpath.controller.loop.checks import MOST_PER_S
from towpath.controller.nodes.membership import MAX_NODES
from towpath.controller.security.identity import Identity
from towpath.controller.store import StoreError, open_store
from towpath.system.descriptors import raise_file_limit
from towpath.system.errors import DaemonError
from towpath.system.files import own_directory
from towpath.system.listener import Listener
from towpath.system.network import listen, own_end
from towpath.system.tasks import first_of
from towpath.system.tls import upgrading

log = structlog.get_logger(__name__)

API_SHARE_OF_FILES = 0.7
"""The rest are for the store, for checks of proxies and for requests passed on to the leader."""
KEEP_ALIVE_S = 1.2 * MAX_NODES / MOST_PER_S
"""Even in the largest cluster, a proxy's next check finds its connection and needs no handshake."""


@dataclass(frozen=True)
class RunningController:
    url: str
    token: str
    _task: asyncio.Task[None]

    async def wait(self) -> None:
        """Raises `DaemonError` when the controller cannot go on."""
        await asyncio.shield(self._task)


@asynccontextmanager
async def run_controller(settings: ControllerSettings) -> AsyncIterator[RunningController]:
    assert settings.state_dir is not None
    shared = settings.store != "sqlite"
    if shared and not settings.token:
        raise DaemonError("Controllers on etcd need one admin token; set TOWPATH_TOKEN for each.")
    raise_file_limit()
    # While a thread works, the event loop waits this long each time that it needs the interpreter.
    sys.setswitchinterval(0.0005)
    async with AsyncExitStack() as stack:
        stack.enter_context(own_directory(settings.state_dir, "controller"))
        server_tls, leader_tls = _tls(settings)
        listener = stack.enter_context(_listen(settings))
        local_url, shared_url = _urls(settings, listener)
        token = settings.token or tokens.saved_admin_token(settings.state_dir)
        try:
            store = open_store(settings, shared_url)
        except StoreError as error:
            raise DaemonError(str(error)) from error
        # There is no limit, because a follower needs a connection for each forwarded poll.
        connector = aiohttp.TCPConnector(limit=0, ssl=leader_tls, keepalive_timeout=KEEP_ALIVE_S)
        identity = Identity([URL(shared_url).raw_host or ""])
        session = await stack.enter_async_context(
            aiohttp.ClientSession(
                connector=connector, request_class=upgrading(identity.toward_nodes)
            )
        )
        controller = Controller(settings, store, session, identity, token, shared_url)
        stack.enter_context(controller.collector.keeping_pauses_short())
        runner = web.AppRunner(
            make_app(controller), handler_cancellation=True, shutdown_timeout=0.5
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(store.close)
        task = asyncio.create_task(controller.run())
        stack.push_async_callback(_end, task)
        if not shared:
            await first_of(asyncio.shield(task), controller.settled.wait())
        assert runner.server is not None
        accepting = Listener(
            listener,
            runner.server,
            share=API_SHARE_OF_FILES,
            tls=lambda: server_tls or controller.identity.server(),
        )
        stack.push_async_callback(accepting.close)
        log.info("controller listening", url=local_url, state_dir=str(settings.state_dir))
        yield RunningController(local_url, token, task)


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError, DaemonError):
        await task


def _tls(settings: ControllerSettings) -> tuple[ssl.SSLContext | None, ssl.SSLContext | bool]:
    """The contexts for serving `--api-cert`, and for reaching a leader that serves one."""
    server = None
    try:
        if settings.api_cert:
            server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            server.load_cert_chain(settings.api_cert, settings.api_key, password="")
    except OSError as error:
        raise DaemonError(
            f"Cannot use {settings.api_cert} for the API ({error.strerror}); "
            "give --api-cert a PEM chain and --api-key its unencrypted key."
        ) from error
    try:
        needed = settings.ca_file or settings.store != "sqlite"
        client: ssl.SSLContext | bool = True
        if needed:
            client = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise DaemonError(
            f"Cannot use {settings.ca_file} ({error.strerror}); give --ca-file a PEM certificate."
        ) from error
    return server, client


def _listen(settings: ControllerSettings) -> socket.socket:
    try:
        return listen(*split_address(settings.listen))
    except OSError as error:
        raise DaemonError(
            f"Cannot listen on {settings.listen} ({error.strerror}); "
            "stop what uses that port, or choose another with --listen."
        ) from error


def _urls(settings: ControllerSettings, listener: socket.socket) -> tuple[str, str]:
    """The URL of the API for this machine, and its URL for other controllers."""
    host, port = listener.getsockname()[:2]
    ip, scheme = ipaddress.ip_address(host), "https" if settings.api_cert else "http"
    local = shared = split_address(settings.listen)[0]
    if ip.is_unspecified:
        local = shared = "::1" if ip.version == 6 else "127.0.0.1"
        if settings.store.startswith("etcd://") and not settings.advertise:
            member = settings.store.removeprefix("etcd://").split("/")[0].split(",")[0]
            try:
                shared = own_end(*split_address(member))
            except (OSError, ValueError) as error:
                raise DaemonError(
                    f"Cannot tell this controller's own address from the way to etcd ({error}); "
                    "check --store, or give --advertise."
                ) from error
    advertised = settings.advertise or f"{scheme}://{join_address(shared, port)}"
    return f"{scheme}://{join_address(local, port)}", advertised
