"""Which hosts need a certificate and when, and what is wrong with those that nodes serve."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from towpath.controller.nodes.reports import REPORTS, heard
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.controller.state.records import AppRecord, CertificateRecord
from towpath.spec.hosts import is_covered, is_wildcard
from towpath.wire.gateway import DAY_S
from towpath.wire.security import Https, TlsReport
from towpath.wire.status import CertificateInfo, Finding

NEAR_END_S = 14 * DAY_S
# Let's Encrypt allows a host five failed checks in an hour, and in the long run one a day. It
# allows an account 300 orders in three hours.
_RETRY_AFTER_S = (10, 300, 1200, 2400, *[3600] * 24, DAY_S)
_HURRIED_RETRY_AFTER_S = (10, 10, 10, 10, 3600)
_ORDERS, _ORDERS_WINDOW_S = 250, 3 * 3600
_MOST_TRIES_IN_WINDOW = 7
_NO_PORT_80 = (
    "no node listens on port 80, where a CA checks a host; unless that port is forwarded, "
    "give the agents --http-port 80 and --https-port 443"
)


def https(state: ClusterState) -> Https:
    account, certificates = state.cluster.acme, state.certificates
    hosts = {h: certificates[h].pem if h in certificates else "" for h in state.https_hosts}
    return Https(hosts=hosts, thumbprint=account.thumbprint if account and hosts else "")


def proxies(state: ClusterState) -> dict[str, TlsReport]:
    """What each node that serves clients has last reported."""
    nodes = (name for name, node in state.nodes.items() if node.runs_proxy and heard(state, name))
    return {name: REPORTS.of(state, name).proxy.tls for name in sorted(nodes)}


def next_order_at(record: CertificateRecord, directory: str) -> float:
    if record.directory != directory:
        return 0
    if not record.tries:
        return record.renew_at
    pauses_s = _HURRIED_RETRY_AFTER_S if record.hurried else _RETRY_AFTER_S
    return record.tried_at + pauses_s[min(record.tries, len(pauses_s)) - 1]


def hurry(state: ClusterState, apps: Iterable[AppRecord]) -> Effects:
    """Order again, as soon as the CA allows, for those hosts of these apps that have failed."""
    for host in (host for app in apps if app.spec.https for host in app.spec.hosts):
        if (record := state.certificates.get(host)) and record.error:
            yield record.but(hurried=True)


def hosts_to_order(state: ClusterState, directory: str) -> list[str]:
    """The hosts that are due, and that some HAProxy has no certificate of the user's own for."""
    if not state.https_hosts:
        return []
    reports = [r for n, r in proxies(state).items() if state.nodes[n].facts.proxy == "haproxy"]
    since = state.wall - _ORDERS_WINDOW_S
    recent = (record for record in state.certificates.values() if record.tried_at > since)
    if sum(min(record.tries + 1, _MOST_TRIES_IN_WINDOW) for record in recent) >= _ORDERS:
        return []
    due = []
    for host in sorted(state.https_hosts):
        record = state.certificates.get(host)
        if is_wildcard(host) or all(is_covered(host, report.own) for report in reports):
            continue
        if record is None or next_order_at(record, directory) <= state.wall:
            due.append(host)
    return due


def ends(state: ClusterState, report: TlsReport) -> dict[str, float]:
    """By each name that a node has a certificate for: when that ends."""
    issued = (state.certificates[host] for host in report.issued if host in state.certificates)
    return {record.host: record.ends_at for record in issued} | report.own


def listed(state: ClusterState) -> list[CertificateInfo]:
    found = {}
    for host in state.https_hosts:
        record = state.certificates.get(host) or CertificateRecord(host=host)
        found[host] = CertificateInfo(host=host, ends_at=record.ends_at or None, error=record.error)
    own = [each for report in proxies(state).values() for each in report.own.items()]
    found = {host: info for host, info in found.items() if not is_covered(host, dict(own))}
    for host, ends_at in sorted(own, reverse=True):
        found[host] = CertificateInfo(host=host, own=True, ends_at=ends_at)
    return [found[host] for host in sorted(found)]


def lacking(state: ClusterState) -> Iterator[tuple[str, str]]:
    """Each node that lacks a certificate for a name that others have, with that name."""
    names = {node: {*report.own, *report.issued} for node, report in proxies(state).items()}
    everywhere = sorted(set().union(*names.values()))
    return ((n, host) for n in names for host in everywhere if not is_covered(host, names[n]))


def findings(state: ClusterState) -> list[Finding]:
    def finding(detail: str, remedy: str, node: str | None = None) -> Finding:
        return Finding(check="certificates", ok=False, detail=detail, remedy=remedy, node=node)

    found = [
        finding(
            f"Node {node} lacks a certificate for {host}, which other nodes have.",
            "Give it the same --tls-cert files, and HAProxy with a free --https-port.",
            node,
        )
        for node, host in lacking(state)
    ]
    for node, report in proxies(state).items():
        for host, ends_at in sorted(report.own.items()):
            if ends_at < state.wall + NEAR_END_S:
                detail = f"The certificate for {host} on node {node} {_end(state, ends_at)}."
                found.append(finding(detail, "Renew its --tls-cert file.", node))
    for host in sorted(state.https_hosts.keys() & state.certificates.keys()):
        record = state.certificates[host]
        if record.pem and state.wall > (record.renew_at + record.ends_at) / 2:
            detail = f"The certificate for {host} {_end(state, record.ends_at)}."
            found.append(finding(detail, "`towpath status` shows why it has not been renewed."))
    return found


def warnings(state: ClusterState, app: AppRecord) -> list[str]:
    """Why some of the app's hosts have no certificate, or no new one."""
    found = []
    reports = proxies(state) if app.spec.https else {}
    for host in app.spec.hosts if app.spec.https else ():
        record = state.certificates.get(host) or CertificateRecord(host=host)
        if any(is_covered(host, report.own) for report in reports.values()):
            continue
        if is_wildcard(host):
            found.append(f"{host} has no certificate; a wildcard needs your own, in --tls-cert")
        elif record.error:
            retry = _date(next_order_at(record, record.directory))
            kind = "new certificate" if record.pem else "certificate"
            found.append(f"{host} has no {kind}: {record.error}; the next try is at {retry}")
            if all(state.nodes[node].facts.public_ports.get("http") != 80 for node in reports):
                found.append(_NO_PORT_80)
        elif not any(state.nodes[node].facts.proxy == "haproxy" for node in reports):
            found.append(f"{host} has no certificate, as no node serves clients with HAProxy")
        elif not record.pem:
            found.append(f"{host} has no certificate yet; one is being ordered")
    return list(dict.fromkeys(found))


def _date(wall: float) -> str:
    return f"{datetime.fromtimestamp(wall, UTC):%Y-%m-%d %H:%M} UTC"


def _end(state: ClusterState, ends_at: float) -> str:
    return f"{'ends' if ends_at > state.wall else 'ended'} at {_date(ends_at)}"
