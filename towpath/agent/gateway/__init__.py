"""Runs this node's gateway while some app has `models`, and reports what it has counted.

The gateway outlives the agent, as the proxy does. `towpath.gateway.files` describes the files
through which the two talk.
"""

from towpath.agent.gateway.supervisor import Gateway

__all__ = ["Gateway"]
