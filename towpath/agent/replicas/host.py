"""What the replicas of one node share."""

from collections.abc import Callable
from dataclasses import dataclass

from towpath.agent.replicas.census import Census
from towpath.agent.replicas.logbook import Logbook
from towpath.agent.replicas.probes import Probes
from towpath.config.settings import ClusterSettings


@dataclass
class Host:
    node: str
    address: str
    probes: Probes
    logbook: Logbook
    census: Census
    settings: ClusterSettings
    changed: Callable[[], object]
    """Called when a replica's report has changed."""
