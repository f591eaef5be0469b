"""What an agent leaves on disk about a replica, so that the next agent can adopt it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from towpath.agent.replicas.process_list import list_processes
from towpath.agent.replicas.process_tree import ProcessTree
from towpath.system.errors import DaemonError
from towpath.system.files import write_private
from towpath.system.process import ProcessId
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure, Phase
from towpath.wire.targets import ReplicaInfo

VERSION = 2
"""The version that this release writes. It reads all earlier ones too."""


class _Versioned(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: int


class SavedReplica(_Versioned):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    tree: ProcessTree = Field(alias="family")
    order: ReplicaOrder
    phase: Phase = "starting"
    sleep_state: Literal["awake", "falling asleep", "asleep", "waking"] = "awake"
    """The state of the last run. It outlasts the run, so that a dead sleeper is known as one."""
    awake_gpu_use: dict[str, int] = {}
    """By device, the memory that the driver showed for it just before its last sleep."""
    marker: str | None = None
    process: ProcessId | None = None
    started_s: float = 0
    """When the last run began, on the monotonic clock, which all processes of one boot share."""
    output_from: str = ""
    """The cursor at which the last run's output begins."""
    secret_names: list[str] = []
    restarts: int = 0
    failures: int = 0
    failure: Failure | None = None
    info: ReplicaInfo | None = None

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # There is no fsync, because a power cut also ends the processes that the file describes.
        write_private(path, self.model_dump_json().encode(), durable=False)


def load(path: Path) -> SavedReplica | None:
    """Return None if the file is damaged and its replica has no process left to adopt."""
    try:
        data = path.read_bytes()
        if _Versioned.model_validate_json(data).version > VERSION:
            raise DaemonError(
                f"{path} was written by a newer Towpath; run that release or a later one."
            )
        return SavedReplica.model_validate_json(data)
    except OSError as error:
        raise DaemonError(
            f"Cannot read {path} ({error.strerror}); let the agent's user read it."
        ) from error
    except ValidationError:
        if members := ProcessTree.named_after(path).members(list_processes()):
            pids = " ".join(str(pid) for pid in sorted(process.pid for process in members))
            raise DaemonError(
                f"{path} is damaged, and the replica that it describes still runs; "
                f"end it with `kill {pids}`, then start the agent again."
            ) from None
        return None
