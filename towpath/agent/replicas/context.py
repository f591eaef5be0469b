"""What the replicas of one node share."""

from collections.abc import Callable
from dataclasses import dataclass

from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.replicas.node_logs import NodeLogs
from towpath.agent.replicas.probes import Probes
from towpath.agent.replicas.process_list import ProcessLister
from towpath.config.settings import ClusterSettings


@dataclass
class NodeContext:
    node: str
    address: str
    probes: Probes
    logs: NodeLogs
    lister: ProcessLister
    gpus: GpuMonitor
    settings: ClusterSettings
    changed: Callable[[], object]
    """This is called when a replica's report has changed."""
