"""Runs the shipped units' commands as systemd would, as far as that can be done without it.

Applied: the users, the environment, the directories, the read-only file system, the capabilities,
the system call filter and the notify socket. Not applied: control groups and kernel protections.
"""

import os
import shlex
import socket
import struct
import subprocess
from collections import defaultdict
from contextlib import suppress

from dotenv import dotenv_values

from tests.deploy.sandbox import ROOT, Sandbox, mount
from tests.deploy.seccomp import write_filter
from tests.harness.waiting import wait_for

UNITS = ROOT / "deploy/systemd"
SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CREDENTIALS = struct.Struct("iII")


def read_unit(name):
    lines = (UNITS / name).read_text().splitlines()
    return defaultdict(
        str, (line.split("=", 1) for line in lines if "=" in line and line[0] != "#")
    )


class Machine:
    def __init__(self, host, directory):
        self.host, self.directory, self.root = host, directory, directory / "root"
        self.services = []
        (self.root / "etc").mkdir(parents=True)
        users = (UNITS / "towpath.sysusers").read_bytes()
        subprocess.run(["systemd-sysusers", f"--root={self.root}", "-"], input=users, check=True)

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def account(self, user):
        """Its uid, its groups with its own first, and its home."""
        users, groups = (
            [line.split(":") for line in self.path(f"/etc/{name}").read_text().splitlines()]
            for name in ("passwd", "group")
        )
        _, _, uid, gid, _, home, _ = next(entry for entry in users if entry[0] == user)
        others = [int(entry[2]) for entry in groups if user in entry[3].split(",")]
        return int(uid), [int(gid), *others], home

    def install(self, unit, **settings):
        """`settings` are what an operator adds to the unit's environment file."""
        self.services.append(Service(self, unit, settings))
        return self.services[-1]

    def close(self):
        for service in self.services:
            service.destroy()
            service.socket.close()


class Service(Sandbox):
    def __init__(self, machine, name, settings):
        unit = read_unit(name)
        self.uid, groups, home = machine.account(unit["User"])
        self.socket = self._listen(f"{name}.notify")
        self._heard = []
        shipped = dotenv_values(UNITS / unit["EnvironmentFile"].rpartition("/")[2])
        env = {
            "PATH": SYSTEMD_PATH,
            "HOME": home,
            "USER": unit["User"],
            "NOTIFY_SOCKET": f"@{name}.notify",
            "WATCHDOG_USEC": f"{unit['WatchdogSec']}000000",
            **dict(word.split("=", 1) for word in shlex.split(unit["Environment"])),
            **shipped,
            **settings,
        }
        super().__init__(
            name,
            machine.host,
            machine.directory,
            shlex.split(unit["ExecStart"]),
            env=env,
            options=[*self._file_system(machine, unit, groups[0]), "--seccomp", "9"],
            uid=self.uid,
            groups=groups,
            capabilities=unit["AmbientCapabilities"].split(),
        )
        write_filter(unit, calls := machine.directory / f"{name}.bpf")
        self.command = ["sh", "-c", 'exec "$@" 9<"$0"', calls, *self.command]

    def start(self):
        self._heard.clear()
        self.spawn()
        self.wait_for_message("READY=1", self.main.pid)

    def wait_for_message(self, text, pid):
        """As with Type=notify, a message counts only if the main process sent it."""

        def heard():
            with suppress(BlockingIOError):
                while True:
                    data, [(_, _, sender)], _, _ = self.socket.recvmsg(4096, 64)
                    self._heard.append((data.decode(), *CREDENTIALS.unpack(sender)[:2]))
            return (text, pid, self.uid) in self._heard

        wait_for(lambda: heard() or not self.running, text, explain=lambda: self.log)
        assert heard(), self.log

    @staticmethod
    def _listen(name):
        """Abstract, and so private to the test's network namespace."""
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        listener.setblocking(False)
        listener.bind(f"\0{name}")
        return listener

    def _file_system(self, machine, unit, gid):
        assert unit["ProtectSystem"] == "strict"
        options = ["--chdir", unit["WorkingDirectory"] or "/"]
        for path in ("/etc/passwd", "/etc/group"):
            options += mount(machine.path(path), path)
        for kind, parent in (("State", "/var/lib"), ("Cache", "/var/cache")):
            if name := unit[f"{kind}Directory"]:
                own = machine.path(f"{parent}/{name}")
                own.mkdir(int(unit[f"{kind}DirectoryMode"] or "755", 8), parents=True)
                os.chown(own, self.uid, gid)
                options += mount(own, f"{parent}/{name}", writable=True)
        for path in unit["ReadWritePaths"].split():
            machine.path(path).mkdir(parents=True, exist_ok=True)
            machine.path(path).chmod(0o1777)
            options += mount(machine.path(path), path, writable=True)
        if unit["PrivateTmp"] == "yes":
            options += ["--perms", "1777", "--tmpfs", "/tmp"]
        return [*options, *mount(ROOT / "examples/hello", "/srv/hello")]
