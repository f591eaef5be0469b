"""How a node's proxy and its gateway pass requests for the one endpoint to each other.

The proxy sends a client's request to the gateway. The gateway finds the app that has the request's
model and sends the request back to the proxy, which holds, limits and balances it like any other.
An app's own route takes the same way, unless the app has `needs_key: false`. The proxy then names
the app in `GROUP_HEADER` at once.

Both sockets are in the proxy's directory, which only the agent's user can enter.
"""

import hashlib
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A gateway must start quickly, and needs none of the app's schema.
    from towpath.wire.targets import TargetGroup

GATEWAY_SOCKET = "gateway.sock"
"""The gateway listens here."""
RETURN_SOCKET = "return.sock"
"""The proxy listens here, for the requests that the gateway sends back."""
API_PREFIX = "/v1"
"""The gateway sees every path under this prefix, whatever the setting `gateway_route` is."""
LISTED_AS = "-"
"""The app name under which the endpoint appears in `/-/routes` and in the access log."""
MODEL_HOST = "localhost"
"""The Host header of every request to an app with `models`, because Ollama refuses other names.

The last proxy sets it, and puts the client's name back into a redirect. It also drops an Origin
that equals the client's Host, since the server would now take that page for another site's.
"""

KEYS_PATH = "/-/keys"
"""The controller PUTs the `KeyRing` here, on the peer port, and the proxy passes it to the gateway.
A 204 means that the node has it on disk, or has no gateway."""
RELAY_HEADER = "x-towpath-relay"
"""Has `ClusterKeys.relay` on such a PUT, and on an admin's chat from the dashboard."""
RELAY_KEY = "(dashboard)"
"""The key name under which such chats are counted. No real key can have it."""

# A request that comes back has these headers.
GROUP_HEADER = "x-towpath-group"
"""The key of the app's target group."""
MODEL_HEADER = "x-towpath-model"
"""The `model_digest` of the model's name, as the replica will see that name."""
AFFINITY_HEADER = "x-towpath-affinity"
"""At least 8 hex digits, which are the same for every request of one conversation. Or `EXACTLY`
and the id of the target that has the request's stored response."""
EXACTLY = "="
QUEUE_HEADER = "x-towpath-queue"
"""How the request waits: its class, where lower goes first; the milliseconds by which it stands
back within that class; and its *patience*, the most milliseconds that it waits, or -1."""

REPLICA_HEADER = "x-towpath-replica"
"""On the reply to such a request: the target's id, and the milliseconds that it took to answer."""

ERROR_HEADER = "x-towpath-error"
"""Marks an error that a proxy made, and not a replica. Its body is one sentence of plain text."""
RENAMED = "renamed"
"""As the value of `ERROR_HEADER`: no replica serves the model under the name that was sent."""


def model_digest(name: str) -> str:
    """Any name as a header value of a fixed size. It equals HAProxy's `sha1,hex` of the name."""
    data = name.encode(errors="replace")
    return hashlib.sha1(data, usedforsecurity=False).hexdigest().upper()


def served_names(group: "TargetGroup") -> dict[str | None, float]:
    """The values of `served_model` among an app's replicas, each with its share of the requests.

    There are several only during a rollout that changes it. None means the name that was sent.
    """
    replicas = Counter(target.served_model for target in group.targets.values())
    if len(replicas) < 2:
        return {next(iter(replicas), group.served_model): 1.0}
    if canary := group.canary:
        for target in group.targets.values():
            if target.revision == canary.revision:
                share, new = canary.percent / 100, target.served_model
                others = replicas.total() - replicas[new]
                rest = {name: (1 - share) * count / others for name, count in replicas.items()}
                return rest | {new: share}
    return {name: count / replicas.total() for name, count in replicas.items()}
