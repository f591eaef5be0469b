"""The processes of one cluster, found by a variable that all of them inherit."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness.waiting import PATIENCE_S, wait_for

# Holds the cluster's id and the daemon's name, each with a slash after it.
MARKER = "HARNESS_OWNER"


def marked(prefix: str) -> list[psutil.Process]:
    """Live processes whose marker starts with `prefix`, however far they have detached."""
    wanted = f"\0{MARKER}={prefix}".encode()
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if wanted in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                found.append(psutil.Process(pid))
    return found


def assert_only(prefix: str, *pids: int) -> None:
    """No other process has this marker. Only a keeper may take a moment more to exit."""

    def others():
        return [describe(process) for process in marked(prefix) if process.pid not in pids]

    # A process that is exiting has no command line.
    late = [line for line in others() if not line.endswith(("keeper.py", "(ended)", " "))]
    assert not late, late
    wait_for(lambda: not others(), "the keepers to exit", explain=lambda: "\n".join(others()))


def send(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_marked(prefix: str) -> None:
    """Kill all as if at once. It takes rounds, since one may start another as it dies."""
    killed: set[psutil.Process] = set()
    empty_rounds = 0

    def all_gone():
        nonlocal empty_rounds
        found = marked(prefix)
        send(found, signal.SIGSTOP)
        send(found, signal.SIGKILL)
        killed.update(found)
        # In the middle of an exec, a process shows no environment.
        empty_rounds = 0 if found else empty_rounds + 1
        return empty_rounds >= 2 and not any(p.is_running() and alive(p.pid) for p in killed)

    wait_for(all_gone, "killed processes to end", interval_s=0.02)


def describe(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return f"{process.pid} {' '.join(process.cmdline())}"
    return f"{process.pid} (ended)"


class Daemon:
    """A command that can be killed, paused and started again, with its output in one file."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str], directory: Path):
        self.name = name
        self.command = list(command)
        self.env = dict(env)
        self.directory = directory
        self.log_path = directory / f"{name}.log"
        self.process: subprocess.Popen | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def spawn(self) -> None:
        assert not self.running, f"{self.name} already runs"
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env=self.env,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def exit_code(self) -> int:
        """Wait for it to end."""
        return self.process.wait(PATIENCE_S)

    def stop(self, number: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        self.resume()
        return self.exit_code()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)
