"""Records every packet between the hosts of a `netns.Network`, with tcpdump."""

import os
from contextlib import contextmanager

from tests.harness.processes import Daemon
from tests.harness.waiting import wait_for


@contextmanager
def wiretap(network, directory):
    """Yields a function that returns all packets so far, but for those of the test itself."""
    path = directory / "packets.pcap"
    command = ["tcpdump", "-i", "bridge0", "-Z", "root", "-B", "65536", "--immediate-mode", "-U"]
    command += ["-w", str(path), f"not host {network.hub.address}"]
    tcpdump = Daemon("tcpdump", command, {"PATH": os.environ["PATH"]}, directory)
    tcpdump.spawn()
    try:
        wait_for(lambda: "listening on" in tcpdump.log, "tcpdump", explain=lambda: tcpdump.log)
        yield path.read_bytes
    finally:
        tcpdump.stop()
    assert "\n0 packets dropped by kernel" in tcpdump.log, tcpdump.log
