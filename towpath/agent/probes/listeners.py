"""Finds out where a replica's processes listen, when it is not where they were told to."""

import ipaddress
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from towpath.config.units import join_address

MAX_SHOWN = 3
_LISTEN = "0A"

Address = tuple[str, int]


def listening_addresses(pids: Collection[int]) -> list[Address]:
    """The TCP addresses on which these processes listen. It reads /proc, so it may block."""
    open_files = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in os.scandir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    open_files.add(os.readlink(descriptor))  # noqa: PTH115 - it is no real path.
    if not any(name.startswith("socket:") for name in open_files):
        return []
    return sorted({address for inode, address in _listeners() if f"socket:[{inode}]" in open_files})


def _listeners() -> Iterator[tuple[str, Address]]:
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/net", table).open() as file:
            next(file)
            for fields in map(str.split, file):
                if fields[3] != _LISTEN:
                    break  # The kernel lists all listening sockets before the connections.
                ip, port = fields[1].split(":")
                # An address is printed as 32-bit words in the machine's byte order.
                words = [int(ip[start : start + 8], 16) for start in range(0, len(ip), 8)]
                packed = struct.pack(f"={len(words)}I", *words)
                yield fields[9], (str(ipaddress.ip_address(packed)), int(port, 16))


def _reachable(address: str) -> tuple[str, ...]:
    return (address, "0.0.0.0", "::") if ":" not in address else (address, "::")


def on_wrong_ip(found: list[Address], address: str, ports: Collection[int]) -> list[Address]:
    """The listeners that have one of the replica's ports, but cannot be reached at `address`."""
    return [(ip, port) for ip, port in found if port in ports and ip not in _reachable(address)]


def listener_remedy(found: list[Address], address: str, ports: Collection[int]) -> str:
    """Say where the replica listens instead, and what to do. Empty if there is nothing to say."""
    wrong_port = [each for each in found if each[1] not in ports]
    if wrong_ip := on_wrong_ip(found, address, ports):
        return f"it listens on {_listed(wrong_ip)}, not on {address}; make it listen on $HOST"
    if not wrong_port:
        return ""
    # The remedy is worded with "if", because a server may open internal ports while it loads.
    remedy = "if that is its server, make it listen on $HOST:$PORT"
    if usable := [port for ip, port in wrong_port if ip in _reachable(address)]:
        remedy += f", or set `port: {usable[0]}`"
    return f"it listens on {_listed(wrong_port)}; {remedy}"


def _listed(addresses: list[Address]) -> str:
    return ", ".join(join_address(*address) for address in addresses[:MAX_SHOWN])
