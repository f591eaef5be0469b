"""One run of a command, from its start to its end."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from towpath.agent.logs.replica_log import Pumping
from towpath.system import systemd
from towpath.system.process import ProcessId, boot_id
from towpath.wire.report import Failure

KEEPER_TIMEOUT_S = 30
RECORDED_WITHIN_S, POLL_S = 2, 0.002

_KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
_SHELL_CODES = {126: " (command cannot be run)", 127: " (command not found)"}


@dataclass(frozen=True)
class Run:
    process: ProcessId
    exit_link: Path
    """Where the keeper records the exit code."""

    async def ended(self) -> Failure:
        """Wait for the end. The result has the exit code 0 for a success."""
        await self.process.exited()
        for _ in range(int(RECORDED_WITHIN_S / POLL_S)):
            if self.exit_link.is_symlink() or not self.process.unreaped:
                break
            await asyncio.sleep(POLL_S)
        try:
            code = int(self.exit_link.readlink().name)
        except OSError:
            return Failure(cause="exited with an unknown code")
        if code >= 0:
            cause = f"exited with code {code}{_SHELL_CODES.get(code, '')}"
            return Failure(cause=cause, exit_code=code)
        names = {number.value: number.name for number in signal.Signals}
        name = names.get(-code, f"signal {-code}")
        return Failure(cause=f"was killed by {name}", exit_code=128 - code)


def own_variables() -> dict[str, str]:
    """The environment of the agent's helpers, which has no token and no way to speak to systemd."""
    withheld = ("TOWPATH_", *systemd.VARIABLES)
    return {name: value for name, value in os.environ.items() if not name.startswith(withheld)}


class Launcher:
    """Starts runs through `keeper.py`, which is itself started when it is first needed."""

    def __init__(self) -> None:
        self._keeper: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    def start(
        self,
        arguments: Sequence[str],
        *,
        cwd: Path,
        variables: Mapping[str, str],
        streams: Sequence[int],
        exit_link: Path,
        pump: Pumping | None = None,
    ) -> Run:
        """Raises `OSError`. `streams` are the descriptors of its input, output and errors, and the
        numbers of any further ones are added as its last arguments."""
        with suppress(OSError):
            exit_link.unlink()
        request = {
            "arguments": arguments,
            "cwd": str(cwd),
            "variables": variables,
            "exit_link": str(exit_link.absolute()),
            "pump": pump,
        }
        reply = self._ask(request, list(streams))
        if "error" in reply:
            raise OSError(*reply["error"])
        return Run(ProcessId(reply["pid"], reply["start_ticks"], boot_id()), exit_link)

    def start_keeper(self) -> None:
        """Let the keeper load while the agent does other work, as `start` waits for it."""
        with suppress(OSError):  # `start` tries again, and reports the failure.
            self._connect()

    def pump(self, pump: Pumping) -> None:
        """Have a log written again, after the keeper that did so was killed."""
        with suppress(OSError):
            self._ask({"pump": pump}, [])

    def close(self) -> None:
        """The keeper then exits as soon as it has no children."""
        if self._socket:
            self._socket.close()
        self._socket = None

    def _ask(self, request: object, descriptors: list[int]) -> Any:
        keeper = self._connect()
        try:
            socket.send_fds(keeper, [b"."], descriptors)
            keeper.sendall(json.dumps(request).encode() + b"\n")
            with keeper.makefile("rb") as replies:
                return json.loads(replies.readline())
        except (OSError, ValueError) as error:
            self.close()
            raise OSError(0, "the agent's keeper process did not answer") from error

    def _connect(self) -> socket.socket:
        if self._socket and self._keeper and self._keeper.poll() is None:
            return self._socket
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            # asyncio would kill its subprocesses when the agent exits, so Popen is used.
            self._keeper = subprocess.Popen(
                _KEEPER,
                env=own_variables(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        ours.settimeout(KEEPER_TIMEOUT_S)
        self._socket = ours
        return ours
