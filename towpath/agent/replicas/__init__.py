"""Runs this node's replicas, and the `prepare` commands that come before them.

The controller decides which replicas a node has, and the rest of the agent decides where requests
go. `supervisor.py` compares the assignment with what runs, and `replica.py` looks after one.
"""

from towpath.agent.replicas.supervisor import Replicas

__all__ = ["Replicas"]
