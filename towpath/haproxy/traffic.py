"""Turns one worker's counters into its part of a sample."""

from collections import Counter
from collections.abc import Container, Mapping

from towpath.haproxy.layout import GATEWAY, HANDOVER, OWNERS, REQUEUE, Layout, pool_of
from towpath.haproxy.replies import CLASSES, BackendRows, Held, Row
from towpath.wire.proxy import GroupSample, Sample, Tally


def _since(now: Row, before: Row) -> Row:
    """The growth of a row's counters. They restart at zero if a server is added again."""
    if now.requests < before.requests:
        return now
    return now._replace(
        requests=now.requests - before.requests,
        failed=max(now.failed - before.failed, 0),
        grpc_errors=max(now.grpc_errors - before.grpc_errors, 0),
        left=max(now.left - before.left, 0),
        dropped=max(now.dropped - before.dropped, 0),
        responses=tuple(
            max(a - b, 0) for a, b in zip(now.responses, before.responses, strict=True)
        ),
    )


def _less(total: Row, part: Row) -> Row:
    return total._replace(
        running=max(total.running - part.running, 0),
        requests=max(total.requests - part.requests, 0),
        responses=tuple(
            max(a - b, 0) for a, b in zip(total.responses, part.responses, strict=True)
        ),
    )


class CounterDeltas:
    """Remembers a worker's last counters, so that each sample has only the growth since."""

    def __init__(self, own_address: str) -> None:
        self._own_address = own_address
        self._before: dict[str, BackendRows] = {}
        self._refused: dict[int, int] = {}

    def changed(self, activity: Mapping[str, Row]) -> set[str]:
        """The backends that have had a request in them since they were last read."""
        return {
            backend
            for backend, row in activity.items()
            if row.running
            or (before := self._before.get(backend)) is None
            or before.total.running
            or before.total.requests != row.requests
        }

    def held(self, counts: Mapping[str, tuple[int, ...]]) -> dict[str, Held]:
        """The groups that have held requests, or new refusals."""
        before, self._refused = self._refused, {id_: refused for id_, _, refused in counts.values()}
        found = {
            group: Held(waiting, refused - before.get(id_, 0))
            for group, (id_, waiting, refused) in counts.items()
        }
        return {group: each for group, each in found.items() if any(each)}

    def skip(self, rows: Mapping[str, BackendRows]) -> None:
        self._before.update(rows)

    def forget(self, backend: str, server: str) -> None:
        if backend in self._before:
            self._before[backend].servers.pop(server, None)

    def add(self, sample: Sample, layout: Layout, readings: Mapping[str, BackendRows]) -> int:
        """Add what is new to the sample. Returns the number of running requests that are left
        out, because they are on their way to this same proxy and are counted there."""
        relayed = 0
        for backend, rows in readings.items():
            before = self._before.get(backend) or BackendRows()
            self._before[backend] = rows
            key = layout.maps[OWNERS].get(backend)
            if key is None and backend != GATEWAY:
                continue
            servers = layout.backends.get(backend, {})
            total = _since(rows.total, before.total)
            fresh = {
                name: _since(row, before.servers.get(name) or Row())
                for name, row in rows.servers.items()
                if row.requests
            }
            serves_targets = key is not None and pool_of(backend).role != "home"
            for name, row in fresh.items():
                to_own_home = name in servers and servers[name].address == self._own_address
                if name in (REQUEUE, HANDOVER) or (to_own_home and not serves_targets):
                    total = _less(total, row)
                    relayed += row.running
            sample.active += total.running
            sample.arrived += total.requests
            if key and serves_targets and (total.running or total.requests or any(total.responses)):
                group = sample.groups.setdefault(key, GroupSample())
                _add_total(group, total, sum(row.queued for row in rows.servers.values()))
                _correct_failures(total.dropped - total.left, fresh, before)
                for name in fresh.keys() & servers.keys():
                    _add_target(group, servers[name].target, fresh[name])
        return relayed


def _correct_failures(dropped: int, fresh: dict[str, Row], before: BackendRows) -> None:
    """Mend the servers' counts of requests that they closed without a reply.

    HAProxy 3.0 counts each twice. If it came on a kept connection, 2.6 counts it for no server, so
    the backend's `dropped` go to the servers that have ended more requests than they answered.
    """

    def unanswered(name: str) -> int:
        was_running = before.servers.get(name, Row()).running
        return max(was_running + fresh[name].requests - sum(fresh[name].responses), 0)

    for name in sorted(fresh, key=lambda name: fresh[name].running - unanswered(name)):
        row = fresh[name]
        share = max(min(unanswered(name) - row.running - row.failed, dropped), 0)
        if share or row.failed:
            fresh[name] = row._replace(failed=min(row.failed + share, unanswered(name)))
            dropped -= share


def _add_total(group: GroupSample, total: Row, pinned_waiting: int) -> None:
    group.waiting += total.queued + pinned_waiting
    group.requests += total.requests
    group.responses.update({name: n for name, n in zip(CLASSES, total.responses, strict=True) if n})
    if any(total.responses):
        group.latency_s = max(group.latency_s or 0, total.latency_ms / 1000)


def _add_target(group: GroupSample, target: str, row: Row) -> None:
    errors = row.failed + row.responses[-1] + row.grpc_errors
    if row.running or row.requests or errors:
        tally = group.targets.setdefault(target, Tally())
        tally.running += row.running
        tally.requests += row.requests
        tally.errors += errors


def add_waiting(sample: Sample, held: Mapping[str, Held], groups: Container[str]) -> None:
    for key, (waiting, refused) in held.items():
        sample.active += waiting
        sample.arrived += refused
        if key in groups and (waiting or refused):
            group = sample.groups.setdefault(key, GroupSample())
            group.waiting += waiting
            group.requests += refused
            if refused:
                group.responses["5xx"] += refused


def add_busy(
    sample: Sample, layout: Layout, readings: Mapping[str, BackendRows], websockets: Counter[str]
) -> None:
    """Add the addresses that have a request, or may get one that is queued."""
    requests: Counter[str] = Counter()
    for backend, rows in readings.items():
        for name, server in layout.backends.get(backend, {}).items():
            row = rows.servers.get(name) or Row()
            may_come = rows.total.queued if server.state == "ready" else 0
            requests[server.address] += row.running + row.queued + may_come
    sample.busy.update(+requests)
    sample.requested.update(requests - websockets)
