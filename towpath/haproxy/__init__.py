"""Keeps a running HAProxy in step with the routes. Only the agent uses this package.

A change passes through these modules:

1. `entries` works out the servers and map entries that a route needs.
2. `diff` and `edits` turn the difference from the current `layout` into admin `commands`.
3. `proxy` sends them through `admin`. If commands cannot make the change, it has `render` write a
   new config and `process` reload HAProxy.

In the other direction, `workers` and `worker` read HAProxy's counters, `replies` parses them, and
`traffic` turns them into a sample. `templates/` and `lua/` are what runs inside HAProxy.
"""

from towpath.haproxy.proxy import HAProxy

__all__ = ["HAProxy"]
