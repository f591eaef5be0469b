"""Private. Target groups in, a running HAProxy out.

`records`, `layout`, `diff`, `render`, `replies` and `traffic` are pure. `admin`, `process`,
`worker` and `certificates` touch sockets, processes and files, and `proxy` joins the two.
"""

from towpath.haproxy.proxy import HAProxy

__all__ = ["HAProxy"]
