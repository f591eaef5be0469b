"""Starts and ends an agent. The proxy and the replicas outlive it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import structlog
from aiohttp import web
from pydantic import ValidationError

from towpath.agent import doctor, listen_address
from towpath.agent.api import Api
from towpath.agent.link import credentials, state_file
from towpath.agent.link.membership import Membership
from towpath.agent.link.view import View
from towpath.agent.node import CREDENTIALS_FILE, Node
from towpath.agent.proxy.frozen import killing_if_frozen
from towpath.agent.proxy.routes import Routing
from towpath.agent.resources import discover
from towpath.config.settings import AgentSettings
from towpath.config.units import join_address
from towpath.system.descriptors import raise_file_limit
from towpath.system.errors import DaemonError
from towpath.system.files import own_directory
from towpath.system.listener import Listener
from towpath.system.network import try_bind
from towpath.system.tasks import wait_at_most
from towpath.system.tls import upgrading
from towpath.system.trust import ControllerConnector
from towpath.wire.proxy import Proxy, ProxyError, ProxySetup
from towpath.wire.report import PROTOCOL, NodeFacts

log = structlog.get_logger()

API_SHARE_OF_FILES = 0.2
"""Most of the agent's descriptors are for its replicas, its peers and the built-in proxy."""


class Agent:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loops = [asyncio.create_task(loop) for loop in node.loops()]

    @property
    def http_url(self) -> str:
        facts = self._node.facts
        return f"http://{join_address(facts.reachable_ip, facts.public_ports['http'])}"

    async def wait(self) -> None:
        """Raises what ended the agent: `DaemonError` if the controller will not let it join."""
        ended, _ = await asyncio.wait(self._loops, return_when=asyncio.FIRST_COMPLETED)
        try:
            ended.pop().result()
        except DaemonError:
            if self._node.view.membership.cluster is None:
                # The node never joined, so its proxy has no routes and need not outlive the agent.
                await self._node.driver.halt()
            raise

    async def stop_node(self) -> None:
        """Stop the proxy and every replica now, without a controller."""
        await self._node.stop()

    async def drain_and_stop_node(self) -> None:
        log.info("draining the node before it stops")
        await wait_at_most(self._node.settings.node_stop_timeout, self._node.drain())
        await self._node.stop()
        log.info("node stopped")

    async def _close(self) -> None:
        # Cancelling a loop in the middle of a call to the proxy would leave it half changed.
        async with self._node.driver.exclusive():
            for loop in self._loops:
                loop.cancel()
            await asyncio.gather(*self._loops, return_exceptions=True)
        await self._node.state_file.flush()


@asynccontextmanager
async def run_agent(settings: AgentSettings) -> AsyncIterator[Agent]:
    assert settings.state_dir is not None
    directory = settings.state_dir.absolute()
    raise_file_limit()
    if not (kernel := doctor.kernel()).ok:
        raise DaemonError(f"{kernel.detail} {kernel.remedy}")
    async with AsyncExitStack() as stack:
        stack.enter_context(own_directory(directory, "agent"))
        try:
            node = await _assemble(settings, directory, stack)
        except ProxyError as error:
            raise DaemonError(str(error)) from error
        agent = Agent(node)
        stack.push_async_callback(agent._close)
        log.info("agent started", node=settings.node, address=node.facts.address)
        yield agent


async def _assemble(settings: AgentSettings, directory: Path, stack: AsyncExitStack) -> Node:
    path = directory / "agent.json"
    saved = state_file.load(path)
    view = _restore(settings, saved, path)
    before = saved.identity if saved else None
    view.credentials = credentials.load(directory / CREDENTIALS_FILE, settings.node)
    controller_session = await stack.enter_async_context(_controller_session(settings, view))
    peer_session = await stack.enter_async_context(
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            request_class=upgrading(view.tls_toward_nodes),
        )
    )
    address = await listen_address.find_address(settings, before)
    listener = stack.enter_context(
        listen_address.listen(address, settings.agent_port, before.agent_port if before else None)
    )

    def notify() -> None:
        if node is not None:
            node.driver.sample_soon()

    node: Node | None = None
    setup, proxy, reserved = await _adopt_proxy(settings, directory, address, before, notify)
    stack.push_async_callback(proxy.detach)
    if proxy.pid is None and (view.assignment is None or view.assignment.proxy != "off"):
        proxy.preflight()
    agent_id = before.agent_id if before else secrets.token_hex(16)
    facts = _facts(setup, agent_id, listener.getsockname()[1])
    node = Node(settings, facts, path, view, proxy, controller_session, peer_session)
    node.reservations.adopt(reserved)
    node.state_file.changed()
    if saved is None:  # The new agent id must be on disk before the controller learns it.
        await node.state_file.flush()
        if trouble := node.state_file.trouble.sentence:
            raise DaemonError(trouble)
    stack.push_async_callback(node.replicas.close)
    await node.adopt()
    api = Api(node)
    runner = web.AppRunner(api.application(), shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    assert runner.server is not None
    accepting = Listener(listener, runner.server, share=API_SHARE_OF_FILES, tls=api.tls)
    stack.push_async_callback(accepting.close)
    return node


def _restore(settings: AgentSettings, saved: state_file.SavedState | None, path: Path) -> View:
    if saved is None or saved.cluster is None:
        return View(Membership(moving_to=settings.cluster), Routing({}))
    if (name := saved.identity.node) != settings.node:
        raise DaemonError(
            f"{path.parent} has the state of node {name}, not {settings.node}; "
            f"start with --node {name}, or give this node its own --state-dir."
        )
    view = View(Membership(saved.cluster, saved.term, settings.cluster), Routing(saved.home_terms))
    view.nodes, view.assignment = saved.nodes, saved.assignment
    try:
        if saved.cursor is not None:
            view.take_groups(saved.groups, None, saved.cursor)
    except ValidationError as error:
        raise state_file.damaged(path) from error
    view.behind = state_file.behind_marker(path).exists()
    return view


def _controller_session(settings: AgentSettings, view: View) -> aiohttp.ClientSession:
    given, own = (settings.token or "").strip(), view.credentials
    if not (given or own) or not given.isprintable():
        raise DaemonError(
            "The agent has no usable token; set TOWPATH_TOKEN to the controller's admin token, "
            "or to an agent token from `towpath token`."
        )
    try:
        connector = ControllerConnector(
            settings.controller,
            given,
            settings.ca_file,
            own.ca if own else None,
            relearn=settings.cluster is not None,
            other_ca_remedy="it is not of this node's cluster, so the node keeps serving as it "
            "was; restore the cluster's backup there, or restart this agent with --cluster ID",
        )
    except OSError as error:
        raise DaemonError(
            f"Cannot load certificates from {settings.ca_file} ({error.strerror}); "
            "give --ca-file a PEM file."
        ) from error
    return aiohttp.ClientSession(
        connector=connector,
        headers={"Authorization": f"Bearer {own.token if own else given}"},
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def _adopt_proxy(
    settings: AgentSettings,
    directory: Path,
    address: str,
    before: state_file.Identity | None,
    notify: Callable[[], None],
) -> tuple[ProxySetup, Proxy, dict[str, tuple[str, str]]]:
    port = settings.peer_port or (before.peer_port if before else try_bind(address, 0))
    setup = ProxySetup(settings, directory / "proxy", address, port, notify)
    setup.directory.mkdir(mode=0o700, exist_ok=True)
    proxy = _proxy(setup)
    try:
        with killing_if_frozen(proxy):
            reserved = await proxy.adopt()
    except ProxyError as error:  # The driver repairs or replaces it.
        log.warning("cannot read the running proxy", cause=str(error))
        reserved = {}
    if not settings.peer_port and proxy.pid is None and not listen_address.is_free(address, port):
        setup = replace(setup, peer_port=try_bind(address, 0))
        proxy = _proxy(setup)
    return setup, proxy, reserved


def _proxy(setup: ProxySetup) -> Proxy:
    """Imports only the kind of proxy that is in use, which saves memory and start time."""
    if setup.agent.proxy == "builtin":
        from towpath.builtin import BuiltinProxy

        return BuiltinProxy(setup)
    from towpath.haproxy import HAProxy

    return HAProxy(setup)


def _facts(setup: ProxySetup, agent_id: str, agent_port: int) -> NodeFacts:
    settings, resources = setup.agent, discover(setup.agent)
    return NodeFacts(
        agent_id=agent_id,
        address=setup.address,
        public_ip=setup.public_ip,
        public_ports=setup.public_ports,
        agent_port=agent_port,
        peer_port=setup.peer_port,
        proxy=settings.proxy,
        zone=settings.zone,
        labels=settings.label,
        head=settings.head,
        cpus=resources.cpus,
        memory=resources.memory,
        protocol=PROTOCOL,
    )
