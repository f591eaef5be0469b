"""What the fault tests share."""

import errno
import json
import shlex
from contextlib import suppress
from pathlib import Path

from tests.harness.traffic.load import Background

QUICK_LOSS = {"node_timeout": 5, "peer_timeout": 3}


class Feed(Background):
    """Every version of one app's targets that a subscriber gets, through any outage."""

    def __init__(self, cluster, app):
        super().__init__(self._follow)
        self._cluster, self._group = cluster, f"{app}/http"
        self.versions: list[set[str]] = []

    def _follow(self):
        cursor = None
        while self._rest(0.005):
            with suppress(AssertionError, OSError):
                reply = self._cluster.watch("TARGET_GROUPS", cursor, wait=0.5)
                cursor = reply["cursor"]
                if reply["kind"] == "snapshot":
                    self.versions.append(
                        set(reply["value"].get(self._group, {}).get("targets", ()))
                    )


class SmallDisk:
    """A daemon's state directory on a small file system that only its processes see. Needs root."""

    def __init__(self, daemon):
        self._daemon = daemon
        daemon.power_off()
        place = shlex.quote(str(daemon.state_dir))
        # After the mount, `.` is still the directory beneath it, so the disk starts as a copy.
        script = (
            f"cd {place} && mount -t tmpfs -o size=8m tmpfs {place} && cp -a . {place} && "
            'cd / && exec "$@"'
        )
        daemon.command = ["unshare", "--mount", "sh", "-c", script, "sh", *daemon.command]
        daemon.start()

    def path(self, name: str) -> Path:
        return Path(f"/proc/{self._daemon.pid}/root{self._daemon.state_dir}/{name}")

    def fill(self):
        with self.path("filler").open("ab", buffering=0) as file:
            for _ in range(4096):
                try:
                    file.write(bytes(4096))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    return
        raise AssertionError("the disk did not fill")

    def empty(self):
        self.path("filler").unlink()


def pids(cluster, app) -> dict[str, int]:
    return {replica.id: replica.pid for replica in cluster.replicas(app)}


def haproxy_pids(node) -> list[int]:
    return [process.pid for process in node.haproxy()]


def starts(cluster, replica) -> int:
    return sum(entry["replica"] == replica.id for entry in cluster.journal("start"))


def wait_saved(node) -> None:
    """Until the node would start from the present targets after a reboot."""
    cluster, path = node.cluster, node.state_dir / "agent.json"
    cluster.wait(
        lambda: json.loads(path.read_text())["cursor"] == cluster.watch("TARGET_GROUPS")["cursor"],
        f"{node.name} to save its state",
    )


def shunned(cluster, nodes, path, unwanted, *, in_a_row=12) -> None:
    """Wait until these proxies send nothing to the `unwanted` replica, not even as a first try."""

    def clear():
        replies = (node.post(path, timeout_s=1) for node in nodes for _ in range(in_a_row))
        return all(r.status == 200 and r.headers["x-replica"] != unwanted.id for r in replies)

    cluster.wait(clear, f"the proxies to avoid {unwanted.id}")


def assert_no_post_ran_twice(cluster) -> None:
    ids = [entry["id"] for entry in cluster.journal("post")]
    assert ids
    assert len(ids) == len(set(ids))
