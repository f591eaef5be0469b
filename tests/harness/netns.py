"""Several hosts on one machine, and faults between them. It needs root, iproute2 and nftables.

The bridge has a namespace of its own, with no way out, so the machine's network is never touched.
No namespace has a name: each ends with its last process.

    with Network() as network, Cluster(network=network).start(nodes=3) as cluster:
        network.partition([cluster.nodes["n1"].host], [cluster.controller.host])

Inside the block, the calling thread is on the bridge, as is each thread and process that it starts.
Faults between hosts leave it in reach of all of them, unless they name `network.hub`.
"""

import ctypes
import os
import subprocess
from collections.abc import Iterable
from contextlib import contextmanager

CLONE_NEWNET = 0x40000000
SUBNET = "10.77.0"
FIRST_CLIENT_PORT = 32768  # Linux's default, which each new namespace starts with.
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"{os.strerror(number)}; network namespaces need root")


def _own_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _returning():
    origin = _own_namespace()
    try:
        yield
    finally:
        try:
            _checked(_libc.setns(origin, CLONE_NEWNET))
        finally:
            os.close(origin)


class Host:
    def __init__(self, name: str, address: str):
        self.name, self.address = name, address
        with _returning():
            _checked(_libc.unshare(CLONE_NEWNET))
            self._namespace = _own_namespace()
        self.path = f"/proc/{os.getpid()}/fd/{self._namespace}"

    def command(self, *words) -> list[str]:
        """A command line that runs `words` on this host, under the same pid."""
        return ["nsenter", f"--net={self.path}", *map(str, words)]

    def run(self, *words, input="") -> str:
        result = subprocess.run(self.command(*words), input=input, capture_output=True, text=True)
        assert result.returncode == 0, result
        return result.stdout

    @contextmanager
    def inside(self):
        """Move the calling thread here for a while."""
        with _returning():
            _checked(_libc.setns(self._namespace, CLONE_NEWNET))
            yield self

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(lines))

    def close(self) -> None:
        os.close(self._namespace)


class Network:
    def __init__(self):
        self.hub = Host("hub", f"{SUBNET}.254")
        self.hosts: dict[str, Host] = {}
        self._faulty: set[Host] = set()
        self.hub.ip(
            "link set lo up",
            # Left alone, a bridge changes its own address as ports are added.
            "link add bridge0 address 02:00:00:00:00:fe type bridge",
            f"address add {self.hub.address}/24 dev bridge0",
            "link set bridge0 up",
        )

    def __enter__(self):
        self._inside = self.hub.inside()
        self._inside.__enter__()
        return self

    def __exit__(self, *failure):
        self._inside.__exit__(*failure)
        for host in (self.hub, *self.hosts.values()):
            host.close()

    def add_host(self, name: str) -> Host:
        assert name not in self.hosts, f"There is already a host {name}"
        number = len(self.hosts) + 1
        host = self.hosts[name] = Host(name, f"{SUBNET}.{number}")
        self.hub.ip(
            f"link add port{number} type veth peer name eth0 netns {host.path}",
            f"link set port{number} master bridge0 up",
        )
        host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    def drop(self, source: Host, destination: Host, *, port: int | None = None) -> None:
        """Packets one way vanish, all or those to one TCP port. Those the other way arrive."""
        self._drop(source, destination, f"tcp dport {port}" if port else "")

    def block(self, source: Host, destination: Host) -> None:
        """`source` cannot use servers on `destination`, which can still use those on `source`."""
        self._drop(source, destination, f"tcp dport < {FIRST_CLIENT_PORT}")

    def partition(self, these: Iterable[Host], those: Iterable[Host]) -> None:
        """Packets vanish both ways between the two sides."""
        those = list(those)
        for one in these:
            for other in those:
                self.drop(one, other)
                self.drop(other, one)

    def isolate(self, host: Host) -> None:
        """Part it from every other host."""
        self.partition([host], [other for other in self.hosts.values() if other is not host])

    def heal(self) -> None:
        while self._faulty:
            self._faulty.pop().run("nft", "delete table ip faults")

    def _drop(self, source: Host, destination: Host, match: str) -> None:
        # Dropped on arrival: a drop on the way out would give the sender an error.
        self._faulty.add(destination)
        rules = [
            "add table ip faults",
            "add chain ip faults input { type filter hook input priority 0; }",
            f"add rule ip faults input ip saddr {source.address} {match} drop",
        ]
        destination.run("nft", "-f", "-", input="\n".join(rules) + "\n")
