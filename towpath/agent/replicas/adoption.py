"""Finds what an earlier agent left running of a replica."""

import time
from contextlib import suppress

from towpath.agent.replicas.environment import read_env_file
from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.process_list import ProcessLister, variables_of
from towpath.agent.replicas.saved import SavedReplica
from towpath.system.process import ProcessId


async def find_process(saved: SavedReplica, lister: ProcessLister) -> ProcessId | None:
    """The last run's first process, if it lives. If its pid was never saved, update `saved`."""
    if saved.process and saved.process.alive:
        return saved.process
    if (leader := saved.tree.unsaved_leader(await lister.snapshot(), saved.marker)) is None:
        return None
    saved.process, saved.marker, saved.info = leader.process, leader.marker, None
    saved.phase, saved.started_s = "starting", time.monotonic()
    return leader.process


def find_secrets(
    saved: SavedReplica, process: ProcessId | None
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables of the `env_file` as the process has them, and as the file has them now.

    The file may have changed since the start, so the process's own values win. The file is read as
    well, because a process that sets its title overwrites its environment in /proc.
    """
    started_with = variables_of(process.pid) if process else {}
    in_use = {name: started_with[name] for name in saved.secret_names if name in started_with}
    with suppress(CannotStart):
        return in_use, read_env_file(saved.order.run)
    return in_use, {}
