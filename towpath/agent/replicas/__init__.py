"""Private. This node's replicas: started, adopted, checked, logged and stopped."""

from towpath.agent.replicas.roster import Replicas

__all__ = ["Replicas"]
