"""Ends the processes of one run: by `stop_command` or SIGTERM first, and by SIGKILL at last."""

import asyncio
import re
import signal
import time
from contextlib import suppress

from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.process_list import ProcessLister
from towpath.agent.replicas.process_tree import ProcessTree
from towpath.agent.replicas.replica_log import ReplicaLog
from towpath.agent.replicas.run import Run
from towpath.spec.run import RunSpec

LEFTOVER_GRACE_S = 1
"""The time between SIGTERM and SIGKILL for what is left after the command itself has exited."""

_USES_PID = re.compile(r"\$\{?PID\b")


async def end_run(
    run: Run,
    spec: RunSpec,
    timeout_s: float,
    tree: ProcessTree,
    lister: ProcessLister,
    log: ReplicaLog,
) -> None:
    """Return once no process of the run is left."""
    deadline_s = time.monotonic() + timeout_s
    alive = run.process is not None and run.process.alive
    stopper, asked = None, False
    # After a crash `stop_command` still runs, as a container outlives its client. It is skipped
    # if it needs the pid, which another program may have by now.
    if spec.stop_command and (alive or not _USES_PID.search(str(spec.stop_command))):
        try:
            stopper = _start_stop_command(run, spec, tree, log)
            asked = await _succeeds(stopper, timeout_s, log)
        except CannotStart as error:
            log.note(f"The stop_command did not start: {error.failure.output}")
    grace_s = deadline_s - time.monotonic()
    if not alive:
        grace_s, asked = min(grace_s, LEFTOVER_GRACE_S), False
    await tree.end(lister, run.process, grace_s, terminate=not asked)
    for each in filter(None, (run, stopper)):
        each.reap()


def _start_stop_command(run: Run, spec: RunSpec, tree: ProcessTree, log: ReplicaLog) -> Run:
    variables = dict(run.variables)
    if run.process:
        variables["PID"] = str(run.process.pid)
        with suppress(PermissionError):  # A stopped process could not act on the command.
            run.process.send(signal.SIGCONT)
    # It carries the run's marker, so the final SIGKILL reaches it too.
    return Run.start(spec.stop_command or "", spec, variables, log.path, tree)


async def _succeeds(stopper: Run, timeout_s: float, log: ReplicaLog) -> bool:
    try:
        async with asyncio.timeout(timeout_s):
            ending = await stopper.ended()
    except TimeoutError:
        log.note("The stop_command did not finish within stop_timeout.")
        return False
    if ending.exit_code != 0:
        log.note(f"The stop_command {ending.cause}, so SIGTERM follows.")
    return ending.exit_code == 0
