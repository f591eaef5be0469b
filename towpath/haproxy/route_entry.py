"""The route entry: the map value that tells HAProxy how to serve a request.

This class is the only definition of its fields. The templates address them with `field("name")`,
and the Lua scripts get their names from the generated `route_fields.lua`.
"""

from typing import NamedTuple

SEPARATOR = "|"


class RouteEntry(NamedTuple):
    """Stored as its fields joined by `|`, because that is what HAProxy's rules can take apart.

    Add a new field at the end: a worker that an earlier release started is updated with these
    entries until it has been replaced. The first four must keep their order for Lua.
    """

    mode: str
    """`-` goes straight to the backend. The others start with `*`, and pass through Lua first:
    `*near`, `*model` and `*prefix` prefer a server, `*any` has no preference, and `*free` refuses
    the request if `server` is full."""
    backend: str
    prefix: str
    """The route prefix to strip from the path."""
    group: str
    server: str = ""
    """The one server that a pinned request may use."""
    max_queued: int | str = ""
    canary: str = ""
    """The backend that gets `canary_percent` of the requests."""
    canary_percent: float | str = ""
    busy_at: int | str = ""
    """The number of running requests at which a preferred server is passed over."""
    hold_ms: int | str = ""
    """Set while the group has no server: how long to hold a request for the entry to change."""
    grpc_status: int | str = ""
    reason: str = ""
    """The percent-encoded text of the refusal that follows an unsuccessful hold."""
    has_models: str = ""
    """Set if the backend's servers are model servers. They get `MODEL_HOST` as their Host, and a
    request from the gateway must go to a backend that serves its model's name."""
    timeout_ms: int | str = ""
    """The app's own `request_timeout`, if it has one."""
    reuse: str = ""
    """Set if requests of every method may share connections to the app's replicas."""
    down_hold_ms: int | str = ""
    """How long to hold a request while every server refuses connections."""
    hides: str = ""
    """Set if the app has paths that are never routed."""
    keyless: str = ""
    """Set for a way to a model that checks no key: `open` until a key exists, and then `closed`."""
    guarded: str = ""
    """Whether `some` or `all` of the targets are guarded."""
    https: str = ""
    """Set if a request in plain HTTP is redirected, once its host has a certificate."""
    internal: str = ""
    """Set if the public gRPC ports must not lead to it. It has no HTTP route anyway."""

    def __str__(self) -> str:
        return SEPARATOR.join(map(str, self)).rstrip(SEPARATOR)


def field_expression(name: str) -> str:
    """The HAProxy sample expression for one field of the current request's entry."""
    return f"var(txn.route),field({RouteEntry._fields.index(name) + 1},{SEPARATOR})"


HAS_OPTIONS = (
    f"{{ var(txn.route),field({RouteEntry._fields.index('group') + 2},{SEPARATOR},0) -m len 1: }}"
)
"""The HAProxy condition that the current request's entry has any field after `group`."""


def lua_module() -> str:
    """A Lua module that returns the names of the fields, in order."""
    names = ", ".join(f'"{name}"' for name in RouteEntry._fields)
    return f"return {{ {names} }}\n"
