"""Puts a stripped route prefix back into a redirect, as HAProxy's redirects.lua does.

A server that is given /guide for /docs/guide redirects to /guide/, which the client must be told
as /docs/guide/.
"""

import re

from towpath.builtin.routing import RouteTable
from towpath.wire.endpoint import MODEL_HOST

REDIRECTS = frozenset({300, 301, 302, 303, 307, 308})

_URL = re.compile(r"(?P<origin>[A-Za-z]*:?//(?P<authority>[^/?#]*)|(?=/))(?P<path>[^?#]*)")


def with_host(location: str, host_header: str) -> str:
    """A model server redirects to the name by which the proxy called it."""
    return re.sub(f"^(https?://){MODEL_HOST}(?=/)", lambda url: url[1] + host_header, location)


def with_prefix(
    location: str, *, prefix: str, forwarded_prefix: str, host_header: str, routes: RouteTable
) -> str:
    """`forwarded_prefix` also has what a trusted proxy in front of this one has stripped."""
    url = _URL.match(location)
    if url is None or (url["origin"] and _site(url["authority"]) != _site(host_header)):
        return location
    path = f"{url['path']}/"
    if path.startswith(f"{forwarded_prefix}/") or routes.match(host_header, path):
        return location
    return url["origin"] + prefix + location[url.end("origin") :]


def _site(authority: str) -> str:
    return authority.lower().removesuffix(":80").removesuffix(":443")
