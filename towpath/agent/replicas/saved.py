"""The record of a replica."""

from typing import Literal

from towpath.agent.processes.record import Record
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure, Phase
from towpath.wire.targets import ReplicaInfo


class SavedReplica(Record):
    order: ReplicaOrder
    phase: Phase = "starting"
    sleep_state: Literal["awake", "falling asleep", "asleep", "waking"] = "awake"
    """The state of the last run. It outlasts the run, so that a dead sleeper is known as one."""
    awake_gpu_use: dict[str, int] = {}
    """By device, the memory that the driver showed for it just before its last sleep."""
    started_s: float = 0
    """When the last run began, on the monotonic clock, which all processes of one boot share."""
    info: ReplicaInfo | None = None
    started_at: float | None = None
    """For a run: when it began. This is on disk before its process exists."""
    outcome: Failure | None = None
    unknowable: bool = False

    @property
    def is_durable(self) -> bool:
        return self.order.once is not None
