"""Private. Target groups in, a running HAProxy out.

`layout`, `entries`, `diff`, `commands`, `render`, `replies`, `routes` and `traffic` are pure. The
others touch sockets, processes and files, and `proxy` joins the two.
"""

from towpath.haproxy.proxy import HAProxy

__all__ = ["HAProxy"]
