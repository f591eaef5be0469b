"""What the supervised processes of one node share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.logs.node_logs import NodeLogs
from towpath.agent.probes.sender import Probes
from towpath.agent.processes.process_list import ProcessLister
from towpath.agent.processes.run import Launcher
from towpath.agent.supplies.supplies import Supplies
from towpath.config.settings import ClusterSettings
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.proxy import GUARDED_HOST


@dataclass
class NodeContext:
    node: str
    address: str
    probes: Mapping[str, Probes]
    """By `host_of`."""
    logs: NodeLogs
    lister: ProcessLister
    launcher: Launcher
    gpus: GpuMonitor
    supplies: Supplies
    settings: ClusterSettings
    changed: Callable[[], object]
    """This is called when a report has changed."""

    def host_of(self, order: ReplicaOrder) -> str:
        """The IP on which a replica is to listen."""
        return GUARDED_HOST if order.guarded else self.address
