"""The addresses of servers that someone else runs, some of which an app gives by host name.

Proxies and clients are told only IP addresses. What a name last resolved to is stored with its
app, so that the app is still served while DNS is down, also after a restart of the controller.
"""

from collections.abc import Iterable, Mapping

from towpath.config.app import MAX_REPLICAS
from towpath.config.targets import names_in
from towpath.config.units import join_address, split_address
from towpath.controller.nodes.protocol import is_of_last_release
from towpath.controller.nodes.reports import node_report
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.effects import AddEvent, Effects
from towpath.controller.state.records import AppRecord, Lookup
from towpath.spec.run import RunSpec

ALL_REFUSE = Wait("none of its targets accepts connections; start one, or correct targets", True)


def static_addresses(app: AppRecord, run: RunSpec) -> list[tuple[str, int]]:
    """The IP and port of each target of one of the app's revisions."""
    lookups, unknown = app.lookups or {}, names_in(run.targets)
    found: list[tuple[str, int]] = []
    for name, port in map(split_address, run.targets or ()):
        if name in lookups:
            found += [(ip, port) for ip in lookups[name].ips]
        elif name not in unknown:
            found.append((name, port))
    return found[:MAX_REPLICAS]


def names_in_use(app: AppRecord) -> set[str]:
    """The stable revision's targets serve until a rollout has replaced them."""
    return names_in(app.spec.targets) | names_in(app.run(app.stable or app.current).targets)


def with_lookups(app: AppRecord, lookups: Mapping[str, Lookup]) -> AppRecord:
    """A name whose lookup failed keeps its addresses, since the fault may be the resolver's."""
    merged = {}
    for name in sorted(names_in_use(app)):
        known = (app.lookups or {}).get(name, Lookup())
        new = lookups.get(name, known)
        merged[name] = Lookup(ips=new.ips or known.ips, error=new.error)
    return app.but(lookups=merged or None) if merged or app.lookups else app


def store_lookups(
    state: ClusterState, apps: Iterable[str], lookups: Mapping[str, Lookup]
) -> Effects:
    for app in filter(None, map(state.apps.get, apps)):
        yield (updated := with_lookups(app, lookups))
        yield from lookup_events(app, updated)


def lookup_events(old: AppRecord | None, new: AppRecord) -> Effects:
    known = (old and old.lookups) or {}
    for name, lookup in (new.lookups or {}).items():
        if lookup != known.get(name):
            reason = _failure(name, lookup) if lookup.error else _result(name, lookup)
            yield AddEvent("resolve target", reason, app=new.name)


def unresolved(app: AppRecord) -> Wait | None:
    """What the app waits for if one of its names has never had an address."""
    for name, lookup in (app.lookups or {}).items():
        if not lookup.ips and name in names_in(app.spec.targets):
            return Wait(f"{_failure(name, lookup)}; correct targets, or add the name to DNS", True)
    return None


def waiting_for(state: ClusterState, app: AppRecord) -> Wait | None:
    """What an app with static targets waits for, until some proxy can connect to one of them."""
    addresses = {join_address(*each) for each in static_addresses(app, app.run(app.current))}
    if not addresses:
        return None
    wait = None
    for name, node in state.nodes.items():
        if node.runs_proxy and not node.lost:
            report = node_report(state, name)
            found = report.static_targets.get(app.name, "") if report else ""
            if found in addresses or is_of_last_release(node.facts):
                return None
            wait = ALL_REFUSE if found is None else wait or Wait("no proxy has tried its targets")
    return wait


def lookup_notes(app: AppRecord) -> list[str]:
    return [
        f"{_failure(name, lookup)}, so it stays at {', '.join(lookup.ips)}"
        for name, lookup in (app.lookups or {}).items()
        if lookup.error and lookup.ips
    ]


def _result(name: str, lookup: Lookup) -> str:
    return f"{name} is at {', '.join(lookup.ips[:10]) or 'no known address'}"


def _failure(name: str, lookup: Lookup) -> str:
    return f"the controller cannot resolve {name} ({lookup.error or 'not yet looked up'})"
