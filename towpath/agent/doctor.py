"""This node's part of `towpath doctor`."""

import asyncio
import os
from pathlib import Path

from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.node import Node
from towpath.agent.peers import probes
from towpath.agent.wakeup import Wakeup
from towpath.config.settings import AgentSettings, ClusterSettings
from towpath.config.units import format_size, join_address, ports_in
from towpath.system import descriptors
from towpath.system.network import accepts
from towpath.system.syscalls import pidfd_open
from towpath.wire.status import Finding
from towpath.wire.targets import Peer

USUAL_REQUESTS = 1000
SPARE_FILES = 96
DEADLINE_S = 2.0
EPHEMERAL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


async def examine(node: Node) -> list[Finding]:
    checks = [_peer(node, peer) for _, peer in sorted(node.peers.others.items())]
    if node.driver.wanted:
        checks.insert(0, _ports(node))
        if node.settings.proxy == "haproxy":
            checks.insert(0, asyncio.to_thread(haproxy_version, node.settings.haproxy_binary))
    findings = [
        *await asyncio.gather(*checks),
        file_limit(node.settings, descriptors.file_limit(), models=bool(node.gateway.report())),
        replica_ports(node.view.settings, EPHEMERAL_PORTS.read_text()),
        _state(node),
        _credentials(node),
        gpus(node.gpus),
    ]
    return [finding.model_copy(update={"node": node.settings.node}) for finding in findings]


def _finding(check: str, ok: bool, detail: str, remedy: str) -> Finding:
    return Finding(check=check, ok=ok, detail=detail, remedy=None if ok else remedy)


def kernel() -> Finding:
    """Without pidfds, an agent could start replicas but neither watch nor stop them."""
    remedy = "Use Linux 5.3 or later; in a container, its seccomp profile must allow that call."
    try:
        os.close(pidfd_open(os.getpid()))
    except OSError as error:
        return _finding("kernel", False, f"pidfd_open failed ({error.strerror}).", remedy)
    return _finding("kernel", True, f"Linux is version {os.uname().release}.", remedy)


def haproxy_version(binary: str) -> Finding:
    from towpath.haproxy.processes.program import (
        Unfit,
        find_program,
    )  # The built-in proxy never needs it.

    remedy = "Install HAProxy 2.6 or later, or name it with --haproxy-binary."
    try:
        version = find_program(binary).version
    except Unfit as error:
        return _finding("haproxy", False, f"{error.cause}.", remedy)
    return _finding("haproxy", True, f"HAProxy is version {version}.", remedy)


def file_limit(settings: AgentSettings, limit: int, *, models: bool = False) -> Finding:
    """A connection needs two descriptors. A limited app's request needs two connections, and a
    request for a model up to three."""
    requests = max(settings.max_connections or 0, USUAL_REQUESTS)
    connections = requests * (3 if models else 2)
    needed = 2 * connections + SPARE_FILES
    return _finding(
        "file limit",
        limit >= needed,
        f"{limit} open files allow about {max(0, limit - SPARE_FILES) // 2} connections.",
        f"Raise it to {needed} or more with LimitNOFILE= or ulimit -Hn, and restart the agent.",
    )


def replica_ports(settings: ClusterSettings, ephemeral: str) -> Finding:
    first, last = map(int, ephemeral.split())
    ranges = (settings.http_port_range, settings.grpc_port_range)
    clash = any(ports.start <= last and first < ports.stop for ports in map(ports_in, ranges))
    return _finding(
        "replica ports",
        not clash,
        f"Replica ports {' and '.join(ranges)} {'overlap' if clash else 'lie outside'} "
        f"the range {first}-{last}, from which outgoing connections take theirs.",
        "Move --http-port-range and --grpc-port-range, or list them in the sysctl "
        "net.ipv4.ip_local_reserved_ports.",
    )


def gpus(monitor: GpuMonitor) -> Finding:
    if monitor.error:
        remedy = "Repair the driver, or offer devices without it, like --gpus 0=24GiB."
        if monitor.lost:
            remedy = "Reset that device or reboot, or name only the others with --gpus."
        return _finding("gpus", False, f"{monitor.error[0].upper()}{monitor.error[1:]}.", remedy)
    if monitor.missing:
        detail = f"The driver has no GPU {', '.join(monitor.missing)}, which --gpus names."
        return _finding("gpus", False, detail, "Use the ids that `nvidia-smi -L` lists.")
    offered = [
        f"{gpu} ({format_size(device.memory) if device.memory else 'size unknown'})"
        for gpu, device in monitor.devices.items()
    ]
    return _finding("gpus", True, f"GPUs offered: {', '.join(offered) or 'none'}.", "")


def gpu_driver(settings: AgentSettings) -> Finding:
    """Run the `gpus` check on a machine where no agent runs."""
    monitor = GpuMonitor(settings, Wakeup())
    asyncio.run(monitor.refresh())
    return gpus(monitor)


def _state(node: Node) -> Finding:
    trouble = node.state_file.trouble.sentence
    remedy = f"Make room in {node.settings.state_dir}, and check that the agent may write there."
    return _finding("state", trouble is None, trouble or "The agent's state is saved.", remedy)


def _credentials(node: Node) -> Finding:
    ok = bool(node.view.credentials) and node.connection.admitted.is_set()
    detail = f"The controller {'accepts' if ok else 'has not accepted'} this node's own token."
    return _finding("credentials", ok, detail, "The agent's log says why.")


async def _ports(node: Node) -> Finding:
    facts = node.facts
    listeners = [(facts.reachable_ip, port) for port in facts.public_ports.values()]
    listeners.append((facts.address, facts.peer_port))
    accepted = await asyncio.gather(*(accepts(*at, DEADLINE_S) for at in listeners))
    closed = [join_address(*at) for at, ok in zip(listeners, accepted, strict=True) if not ok]
    fault = node.driver.report.error
    if not fault and (closed or node.driver.proxy.pid is None):
        fault = f"The proxy does not listen on {', '.join(closed) or 'its ports'}."
    return _finding(
        "ports",
        not fault,
        fault or f"The proxy listens on {', '.join(join_address(*at) for at in listeners)}.",
        "Free these ports, or choose others with --http-port, --grpc-port and --peer-port; "
        "the agent's log has the proxy's own words.",
    )


async def _peer(node: Node, peer: Peer) -> Finding:
    async def proxy_answers() -> bool:
        port = peer.peer_port
        return port is None or await probes.proxy_answers(
            node.peer_session, peer.ip, port, DEADLINE_S
        )

    key = node.view.keys.peer if node.view.keys else ""
    (answered, gossip), proxied = await asyncio.gather(
        probes.ask_agent(node.peer_session, peer, key, DEADLINE_S), proxy_answers()
    )
    check = f"reaches {peer.node}"
    if answered and gossip is None:
        detail = (
            f"The agent at {join_address(peer.ip, peer.agent_port)} refuses this cluster's key."
        )
        return _finding(check, False, detail, f"Check that {peer.node} has joined this cluster.")
    silent = [
        f"{part} (port {port})"
        for part, port, ok in (
            ("agent", peer.agent_port, answered),
            ("proxy", peer.peer_port, proxied),
        )
        if not ok
    ]
    return _finding(
        check,
        not silent,
        f"No answer from the {' or the '.join(silent)} of {peer.node} at {peer.ip}."
        if silent
        else f"{peer.node} answers at {peer.ip}.",
        f"Check that {peer.node} runs, that its --address is right, and that no firewall "
        "blocks these ports or the replicas' between the nodes.",
    )
