"""A small program that starts the agent's processes, and records how each one ends.

Linux tells an exit code only to the parent, and an agent may be restarted. So the keeper is the
parent. It takes requests on its standard input until its agent has gone, and exits once its last
child has. It imports nothing of Towpath, so that it stays small and survives an upgrade.
"""

import json
import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any


def start(request: dict[str, Any], output: int, *passed: int) -> dict[str, object]:
    """The numbers of the `passed` descriptors become the command's last arguments."""
    try:
        child = subprocess.Popen(
            [*request["arguments"], *map(str, passed)],
            cwd=request["cwd"],
            env=request["variables"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=passed,
            start_new_session=True,
        )
    except OSError as error:
        return {"error": [error.errno, error.strerror, error.filename]}
    start_ticks = int(Path(f"/proc/{child.pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    threading.Thread(target=record_exit, args=(child, Path(request["exit_link"]))).start()
    return {"pid": child.pid, "start_ticks": start_ticks}


def record_exit(child: subprocess.Popen[bytes], link: Path) -> None:
    """Record the code before reaping the child, so that it is known once the pid has gone."""
    ending = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert ending is not None
    code = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
    with suppress(OSError):
        link.symlink_to(str(code))  # Unlike a file, a short link can be made on a full disk.
    child.wait()


def main() -> None:
    with socket.socket(fileno=0) as agent, agent.makefile("rb") as requests:
        while descriptors := socket.recv_fds(agent, 1, 2)[1]:
            reply = start(json.loads(requests.readline()), *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            agent.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
