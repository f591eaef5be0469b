"""A small program that starts the agent's processes, writes their logs, and records their ends.

Linux tells an exit code only to the parent, and an agent may be restarted. So the keeper is the
parent. It takes requests on its standard input until its agent has gone, and exits once its last
child has. It imports nothing of Towpath, so that it stays small and survives an upgrade.
"""

import fcntl
import json
import os
import select
import socket
import subprocess
import termios
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

PIPE_BYTES = 2**20


class Pump:
    """Copies a named pipe to a log file, with the time before each line, until no writer is left.

    A lock on the pipe lets one pump at a time read it, and tells the agent that one does.
    """

    def __init__(self, pipe: str, path: str, limit: int) -> None:
        self._pipe = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        self._path, self._limit = Path(path), limit
        self._mid_line, self._ended, self._turn = False, False, threading.Lock()
        threading.Thread(target=self._run).start()

    def flush(self) -> None:
        with self._turn, suppress(BlockingIOError):
            if not self._ended:
                fcntl.flock(self._pipe, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._copy()

    def _run(self) -> None:
        fcntl.flock(self._pipe, fcntl.LOCK_EX)
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        self.flush()
        while not self._ended:
            readable.poll()
            self.flush()
        # If another thread closed it, the poll could catch a new pipe with its number for good.
        with self._turn:
            os.close(self._pipe)

    def _copy(self) -> None:
        if not (data := os.read(self._pipe, PIPE_BYTES)):
            self._ended = True
            return fcntl.flock(self._pipe, fcntl.LOCK_UN)
        seconds, micros = divmod(time.time_ns() // 1000, 10**6)
        stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{micros:06}Z ", time.gmtime(seconds)).encode()
        text = b"" if self._mid_line else stamp
        text += data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]
        self._mid_line = not data.endswith(b"\n")
        with suppress(OSError):  # On a full disk the output is lost, and the process goes on.
            while text:
                text = self._write(text)
        return None

    def _write(self, text: bytes) -> bytes:
        """Write up to the end of the line that fills the file, and return the rest."""
        with open(self._path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            room = max(self._limit - file.tell(), 0)
            end = text.find(b"\n", room) + 1
            file.write(text[: end or None])
            is_full = end or file.tell() > 2 * self._limit
        if is_full:
            self._path.replace(f"{self._path}.1")
            self._path.touch(0o600)
        return text[end:] if end else b""


def take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def start(request: dict[str, Any], descriptors: list[int]) -> dict[str, object]:
    """After the three standard streams, the numbers of the descriptors become last arguments."""
    try:
        pump = Pump(*request["pump"]) if request.get("pump") else None
        if "arguments" not in request:
            return {}
        stdin, stdout, stderr, *passed = descriptors
        child = subprocess.Popen(
            [*request["arguments"], *map(str, passed)],
            cwd=request["cwd"],
            env=request["variables"],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=passed,
            start_new_session=True,
            preexec_fn=take_terminal if os.isatty(stdin) else None,
        )
    except OSError as error:
        return {"error": [error.errno, error.strerror, error.filename]}
    start_ticks = int(Path(f"/proc/{child.pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    threading.Thread(target=record_exit, args=(child, Path(request["exit_link"]), pump)).start()
    return {"pid": child.pid, "start_ticks": start_ticks}


def record_exit(child: subprocess.Popen[bytes], link: Path, pump: Pump | None) -> None:
    """Record the code before reaping the child, so that it is known once the pid has gone."""
    ending = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert ending is not None
    if pump:
        pump.flush()
    code = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
    with suppress(OSError):
        link.symlink_to(str(code))  # Unlike a file, a short link can be made on a full disk.
    child.wait()


def main() -> None:
    with socket.socket(fileno=0) as agent, agent.makefile("rb") as requests:
        while (message := socket.recv_fds(agent, 1, 4))[0]:
            reply = start(json.loads(requests.readline()), message[1])
            for descriptor in message[1]:
                os.close(descriptor)
            agent.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
