"""Runs this node's replicas: starts, adopts, checks, logs, restarts and stops them.

The controller decides which replicas a node has, and the rest of the agent decides where requests
go. `supervisor.py` compares the assignment with what runs, and `replica.py` looks after one
replica. A *run* is one execution of a replica's command; a restart begins a new run.
"""

from towpath.agent.replicas.supervisor import Replicas

__all__ = ["Replicas"]
