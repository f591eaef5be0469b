"""What an agent leaves on disk about a command, so that the next agent can adopt it."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from towpath.agent.processes.process_list import list_processes
from towpath.agent.processes.process_tree import ProcessTree
from towpath.system.errors import DaemonError
from towpath.system.files import write_private
from towpath.system.process import ProcessId
from towpath.wire.report import Failure

VERSION = 3
"""The version that this release writes. It reads all earlier ones too."""


class Record(BaseModel):
    model_config: ClassVar = ConfigDict(
        defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    version: int = VERSION
    tree: ProcessTree = Field(alias="family")
    marker: str | None = None
    """Tells the last run's processes from those of earlier runs."""
    process: ProcessId | None = None
    output_from: str = ""
    """The cursor at which the last run's output begins."""
    secret_names: list[str] = []
    restarts: int = 0
    failures: int = 0
    failure: Failure | None = None

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(path, self.model_dump_json().encode(), durable=self.is_durable)

    @property
    def is_durable(self) -> bool:
        """Most need no fsync, because a power cut also ends the processes that they describe."""
        return False

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if the file is damaged and has no process left to adopt."""
        tree = ProcessTree.named_after(path)
        try:
            members = json.loads(path.read_bytes())
            if members["version"] > VERSION:
                raise DaemonError(
                    f"{path} was written by a newer Towpath; run that release or a later one."
                )
            # Version 1 of a preparation had no tree, and kept its outcome under `report`.
            members = {"family": tree} | members.get("report", {}) | members
            return cls.model_validate(members | {"version": VERSION})
        except OSError as error:
            raise DaemonError(
                f"Cannot read {path} ({error.strerror}); let the agent's user read it."
            ) from error
        except (ValueError, LookupError, TypeError):
            if pids := sorted(process.pid for process in tree.members(list_processes())):
                raise DaemonError(
                    f"{path} is damaged, and the replica that it describes still runs; "
                    f"end it with `kill {' '.join(map(str, pids))}`, then start the agent again."
                ) from None
            return None
