"""Asks a run to end by the app's `stop_command`."""

import asyncio
import re
import signal
from collections.abc import Callable
from contextlib import suppress

from towpath.agent.logs.replica_log import ReplicaLog
from towpath.agent.processes.errors import CannotStart
from towpath.agent.processes.run import Run
from towpath.system.process import ProcessId

_USES_PID = re.compile(r"\$\{?PID\b")


async def ask_to_stop(
    command: str | list[str],
    process: ProcessId | None,
    timeout_s: float,
    launch: Callable[[dict[str, str]], Run],
    log: ReplicaLog,
) -> bool:
    """Return whether the command succeeded. `launch` starts it with some more variables."""
    # After a crash `stop_command` still runs, as a container outlives its client. It is skipped
    # if it needs the pid, which another program may have by now.
    if not (process and process.alive) and _USES_PID.search(str(command)):
        return False
    if process:
        with suppress(PermissionError):  # A stopped process could not act on the command.
            process.send(signal.SIGCONT)
    try:
        async with asyncio.timeout(timeout_s):
            ending = await launch({"PID": str(process.pid)} if process else {}).ended()
    except CannotStart as error:
        log.note(f"The stop_command did not start: {error.failure.output}")
        return False
    except TimeoutError:
        log.note("The stop_command did not finish within stop_timeout.")
        return False
    if ending.exit_code != 0:
        log.note(f"The stop_command {ending.cause}, so SIGTERM follows.")
    return ending.exit_code == 0
