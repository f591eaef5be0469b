"""What the supervised processes of one node share."""

from collections.abc import Callable
from dataclasses import dataclass

from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.logs.node_logs import NodeLogs
from towpath.agent.probes.sender import Probes
from towpath.agent.processes.process_list import ProcessLister
from towpath.agent.processes.run import Launcher
from towpath.config.settings import ClusterSettings


@dataclass
class NodeContext:
    node: str
    address: str
    probes: Probes
    logs: NodeLogs
    lister: ProcessLister
    launcher: Launcher
    gpus: GpuMonitor
    settings: ClusterSettings
    changed: Callable[[], object]
    """This is called when a report has changed."""
