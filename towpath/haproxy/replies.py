"""Parsers for what HAProxy prints."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from towpath.config.units import join_address
from towpath.haproxy.layout import (
    HANDOVER,
    NAMES,
    NOWHERE,
    PLACEHOLDER,
    REQUEUE,
    WAYS,
    Layout,
    Server,
    ServerState,
    in_pool,
    pool_of,
)
from towpath.wire.proxy import ProxyError, Way

CLASSES = ("1xx", "2xx", "3xx", "4xx", "5xx")
_ENDED = [f"hrsp_{name}" for name in CLASSES]


class Row(NamedTuple):
    """The traffic of a server or a backend. A backend's `running` includes all its queues."""

    running: int = 0
    queued: int = 0
    requests: int = 0
    failed: int = 0
    """Requests that got no reply."""
    responses: tuple[int, ...] = (0,) * len(CLASSES)
    latency_ms: int = 0
    grpc_errors: int = 0
    left: int = 0
    """Requests whose client left."""
    dropped: int = 0
    """Of a backend: requests that ended with no status."""


@dataclass
class BackendRows:
    total: Row = field(default_factory=Row)
    servers: dict[str, Row] = field(default_factory=dict)


@dataclass(frozen=True)
class Processes:
    current: int | None
    old: list[int]
    failed: int
    """The number of reloads that have failed since the last successful one."""


class Held(NamedTuple):
    waiting: int
    refused: int
    """The number of requests that Lua has refused since the previous reading."""


def unexpected(command: str, reply: str) -> ProxyError:
    return ProxyError(
        f"HAProxy answered {reply[:200]!r} to {command!r}; see haproxy.log in its directory."
    )


@lru_cache(maxsize=16)
def _places(header: str, names: tuple[str, ...]) -> list[int]:
    return [header[2:].split(",").index(name) for name in names]


def _columns(reply: str, *names: str) -> Iterator[tuple[str, ...]]:
    header, *lines = reply.splitlines() or [""]
    if not header.startswith("# pxname,"):
        raise unexpected("show stat", reply)
    places = _places(header, names)
    pick, needed = itemgetter(*places), max(places) + 1
    return (pick(line.split(",", needed)) for line in lines if line)


def activity(reply: str) -> dict[str, Row]:
    """From `show stat` of backends alone: the running, total and dropped requests of each."""
    found = {}
    for name, now, ever, *ended in _columns(reply, "pxname", "scur", "stot", *_ENDED):
        if ever != "0":
            dropped = int(ever) - int(now) - sum(int(count or 0) for count in ended)
            found[name] = Row(running=int(now), requests=int(ever), dropped=dropped)
    return found


def traffic(reply: str) -> dict[str, BackendRows]:
    """From `show stat`, by backend."""
    counts = ("scur", "qcur", "stot", "econ", "eresp", "cli_abrt", "qtime", "ctime", "rtime")
    found: dict[str, BackendRows] = {}
    for backend, name, *texts in _columns(reply, "pxname", "svname", "type", *counts, *_ENDED):
        kind, now, queued, ever, econ, eresp, left, *rest = (int(text or 0) for text in texts)
        row = Row(now, queued, ever, econ + eresp, tuple(rest[3:]), sum(rest[:3]), left=left)
        rows = found.setdefault(backend, BackendRows())
        if kind == 1:
            rows.total = row._replace(dropped=ever - now - sum(row.responses))
        elif kind == 2:
            rows.servers[name] = row
    return found


def ports(reply: str) -> set[int]:
    """From `show stat` of listeners alone: the TCP ports that they listen on."""
    rows = _columns(reply, "pxname", "addr")
    return {int(address.rpartition(":")[2]) for _, address in rows if ":" in address}


def entries(reply: str) -> dict[str, str]:
    """From `show map`. Of two entries with one key, HAProxy uses the older."""
    found: dict[str, str] = {}
    if reply.startswith("Unknown map"):  # The last release started this worker.
        return found
    for line in reply.splitlines():
        if not line.startswith("0x"):
            raise unexpected("show map", reply)
        key, _, value = line.partition(" ")[2].partition(" ")
        found.setdefault(key, value)
    return found


def layout(backends: str, servers: Iterable[str], maps: Mapping[str, str]) -> Layout:
    """From `show backend`, `show stat` of servers alone, and `show map` of each map."""
    found = {name: entries(reply) for name, reply in maps.items()}
    pools: dict[str, dict[str, Server]] = {name: {} for name in backends.split() if in_pool(name)}
    columns = ("pxname", "svname", "addr", "slim", "status", "weight")
    for backend, name, address, maxconn, status, weight in (
        row for reply in servers for row in _columns(reply, *columns)
    ):
        if backend not in pools or name in (REQUEUE, HANDOVER):
            continue
        drains = "DRAIN" in status or weight == "0"
        state: ServerState = "maint" if "MAINT" in status else "drain" if drains else "ready"
        target = found[NAMES].get(
            f"{backend}/{name}", "" if pool_of(backend).placeholders else name
        )
        server = Server(target, address or NOWHERE, int(maxconn or 0), state)
        if way := found[WAYS].get(f"{backend}/{name}"):
            own, tls_name, fresh = way.split("|")
            server = replace(server, address=own, way=Way(address, tls_name), fresh=bool(fresh))
        pools[backend][name] = PLACEHOLDER if server == PLACEHOLDER else server
    return Layout(pools, found)


def processes(reply: str) -> Processes:
    """From the master's `show proc`."""
    master = re.search(r"^\d+ +master +\d+(?: \[failed: *(\d+)\])?", reply, re.MULTILINE)
    if not master:
        raise unexpected("show proc", reply)
    current, old = (
        [int(pid) for pid in re.findall(r"^(\d+) +worker ", part, re.MULTILINE)]
        for part in reply.partition("# old workers")[::2]
    )
    return Processes(current[0] if current else None, old, int(master[1] or 0))


def pid(reply: str) -> int:
    """From `show info`."""
    if not (found := re.search(r"^Pid: (\d+)$", reply, re.MULTILINE)):
        raise unexpected("show info", reply)
    return int(found[1])


def held_counts(reply: str) -> dict[str, tuple[int, ...]]:
    """From `show map` of the Lua script's counts, by group."""
    return {group: tuple(map(int, value.split())) for group, value in entries(reply).items()}


def used_pins(reply: str) -> dict[str, bool]:
    """From `show table`: for each pin that a request has used, whether it is still in flight."""
    if not reply.startswith("# table:"):
        raise unexpected("show table", reply)
    return {pin: now != "0" for pin, now in re.findall(r"key=(\S+) .*conn_cur=(\d+)", reply)}


def sessions(reply: str) -> dict[str, str]:
    """From `show sess`: the backend/server of each request in flight, by HAProxy's id for it."""
    found = re.findall(r"(?m)^(0x[0-9a-f]+): .* be=(\S+) srv=(\S+) ", reply)
    return {session: f"{backend}/{server}" for session, backend, server in found}


def destination(reply: str) -> str | None:
    """From `show sess ID`: the IP that the request was sent to, or None if it has ended."""
    found = re.search(r"(?m)^  server=\S+ \(id=\d+\) addr=(\S+):\d+$", reply)
    return found[1] if found else None


def uploads(reply: str) -> dict[str, int]:
    """From `show table uploads`: by group, the requests whose body is being awaited."""
    awaited: Counter[str] = Counter()
    for group, mark, now in re.findall(r"key=(\S+)/(began|ended) .*conn_cur=(\d+)", reply):
        awaited[group] += int(now) if mark == "began" else -int(now)
    return dict(+awaited)


def websockets(reply: str, layout: Layout) -> Counter[str]:
    """From `show table websockets`: the open WebSockets, by their replica's address."""
    found: Counter[str] = Counter()
    for first, second, now in re.findall(r"key=(\S+)/(\S+) .*conn_cur=(\d+)", reply):
        if server := layout.backends.get(first, {}).get(second):
            found[server.address] += int(now)
        elif second.isdigit():
            found[join_address(first, int(second))] += int(now)
    return found


def add_grpc_errors(reply: str, rows: Mapping[str, BackendRows]) -> None:
    """From `show table grpc_errors`, which has a count for each backend and server."""
    for backend, name, count in re.findall(r"key=(\S+)/(\S+) .*conn_cnt=(\d+)", reply):
        if backend in rows and (row := rows[backend].servers.get(name)):
            rows[backend].servers[name] = row._replace(grpc_errors=int(count))


def alerts(output: str) -> str:
    """The cause of a failure, from HAProxy's standard error, as part of a sentence."""
    lines = re.findall(r"^\[ALERT\] +\(\d+\) *: *(.*)", output, re.MULTILINE)
    return (lines[0] if lines else output.strip()[-300:] or "no output").rstrip(".")
