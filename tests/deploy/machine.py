"""A Debian 12 under its own, real systemd, on the network of the thread that boots it."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.deploy.files import DEBIAN, ROOT, TOOLS
from tests.harness.processes import Daemon
from tests.harness.waiting import wait_for

CHECKOUT = "/srv/checkout"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


class Machine:
    def __init__(self, directory: Path, name="n1"):
        self.root = directory / name
        self.env = {"PATH": PATH, "HOME": "/root"}
        """What each command is given."""
        self.root.mkdir()
        subprocess.run(["tar", "-xf", DEBIAN / "machine.tar", "-C", self.root], check=True)
        shutil.copytree(DEBIAN / "wheels", self.path("/wheels"))
        for part in ("towpath", "deploy", "scripts", "examples"):
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / part, self.path(CHECKOUT) / part, ignore=skipped)
        for part in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / part, self.path(CHECKOUT))
        self.write("/etc/pip.conf", "[global]\nno-index = yes\nfind-links = /wheels\n")
        self.write("/etc/hostname", f"{name}\n")
        self.write("/etc/hosts", f"127.0.0.1 localhost {name}\n")

        cgroups = next(m for m in psutil.disk_partitions(all=True) if m.fstype == "cgroup2")
        self._cgroup = Path(cgroups.mountpoint, f"towpath-test-{os.getpid()}-{name}")
        boot = [Path(__file__).with_name("boot-systemd"), self.root, self._cgroup, TOOLS.parent]
        self._container = Daemon(name, boot, {"PATH": os.environ["PATH"]}, directory)
        self._systemd: psutil.Process | None = None

    def path(self, inside: str) -> Path:
        return self.root / inside.lstrip("/")

    def write(self, inside: str, text: str) -> None:
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def write_program(self, inside: str, text: str) -> None:
        self.write(inside, text)
        self.path(inside).chmod(0o755)

    def boot(self) -> None:
        self._cgroup.mkdir()
        self._container.spawn()

        def systemd():
            children = psutil.Process(self._container.pid).children()
            return next((child for child in children if child.name() == "systemd"), None)

        self._systemd = wait_for(systemd, "systemd", explain=lambda: self._container.log)
        wait_for(lambda: self.run("systemctl is-active multi-user.target"), "the boot to end")

    def run(self, script: str) -> str:
        """Run shell commands as root in the checkout. Each must succeed."""
        assert self._systemd.is_running()
        enter = f"echo $$ >/sys/fs/cgroup/init.scope/cgroup.procs; cd {CHECKOUT}\n"
        result = subprocess.run(
            ["nsenter", "--all", f"--target={self._systemd.pid}", "bash", "-ec", enter + script],
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def begin_poweroff(self) -> None:
        self.run("systemctl --no-block start poweroff.target")

    def wait_off(self) -> None:
        self._container.exit_code()

        def cgroups_removed():
            for directory, _, _ in os.walk(self._cgroup, topdown=False):
                Path(directory).rmdir()
            return True

        wait_for(cgroups_removed, "the machine's processes to end")

    def close(self) -> None:
        if self._container.process:
            self._container.kill()  # That kills systemd, and with it all in its namespace.
            self.wait_off()
