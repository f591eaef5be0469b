"""Operations that tell what the cluster is doing."""

import asyncio
import gzip
import json
import math
from contextlib import suppress
from functools import lru_cache

from aiohttp import web
from yarl import URL

from towpath.config.units import join_address
from towpath.controller.api.agents import ask_agents
from towpath.controller.api.bodies import PollReply, ScrapeTargets
from towpath.controller.api.gate import caller_of
from towpath.controller.api.operations import Call, Operations
from towpath.controller.loop.shared_state import NOT_LEADING
from towpath.controller.nodes.encryption import uses_tls
from towpath.controller.publish.status import status
from towpath.controller.serving import certificates
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.refusals import Invalid, NotFound, TryAgain, Unauthenticated
from towpath.longpoll.publisher import PublisherClosed
from towpath.system.tls import is_loopback
from towpath.wire import targets
from towpath.wire.api import Findings
from towpath.wire.status import Finding, Status

operation = Operations()

_KEYS = (targets.TARGET_GROUPS, targets.PROXIES, targets.NODES, targets.EVENTS, targets.STATUS)
_FAMILIES = (targets.TARGET_GROUPS, targets.LOAD, targets.ASSIGNMENT)
_DEFAULT_WAIT_S = 30
_LONGEST_NAME = 63
_COMPRESS_BYTES = 16 * 1024
_TLS_RECORD_BYTES = 16 * 1024


@operation("GET /v1/status", "reader", Status, app="string", node="string")
async def get_status(call: Call) -> Status | web.Response:
    """The state of every app and node, or of only those named."""
    apps, nodes = (call.request.query.getall(name, []) for name in ("app", "node"))
    admin = call.role == "admin"

    def as_sent(found: Status) -> Status:
        if trouble := call.leader.trouble:
            return found.model_copy(update={"notes": [*found.notes, trouble]})
        return found

    if apps or nodes:
        return as_sent(
            await call.leader.read(lambda state: status(state, apps, nodes, with_output=admin))
        )
    return await call.long_reply(lambda state: as_sent(status(state, with_output=admin)))


@operation(
    "GET /v1/watch/{key:.+}",
    "reader",
    PollReply,
    cursor="string",
    wait="number",
    delta="boolean",
    node="string",
)
async def watch(call: Call) -> web.StreamResponse:
    """Long-poll one key."""
    key, query = call.request.match_info["key"], call.request.query
    family, _, name = key.partition("/")
    if key not in _KEYS and not (family in _FAMILIES and 0 < len(name) <= _LONGEST_NAME):
        keys = ", ".join([*_KEYS, f"{targets.TARGET_GROUPS}/APP", f"{targets.LOAD}/APP"])
        raise NotFound(f"There is no key {key[:100]!r}; use one of {keys}.")
    if family == targets.ASSIGNMENT:
        call.require_node(name)
    if family == targets.TARGET_GROUPS and not call.leader.routes_known:
        raise TryAgain("A backup was restored, and nodes have yet to report; try again.")
    wait_s = _seconds(query.get("wait", _DEFAULT_WAIT_S))
    await call.leadership.sampled.polled(key)
    try:
        reply = await call.leader.feeds.poll(key, query.get("cursor"), wait_s, call.flag("delta"))
    except PublisherClosed:
        raise TryAgain(NOT_LEADING) from None
    if query.get("node") in call.leader.lost_nodes:
        # A lost node is sent no new targets, so ports can be reused without its confirmation.
        raise TryAgain("This node is lost, and gets its routes again once it has reported.")
    if caller_of(call.request, call.leader.state) is None:
        raise Unauthenticated("The token has been revoked; use another.")
    headers = {"Content-Type": "application/json"}
    if len(reply) > _COMPRESS_BYTES and "gzip" in call.request.headers.get("Accept-Encoding", ""):
        headers["Content-Encoding"] = "gzip"
        reply = await asyncio.shield(_compressed(reply))
    if call.request.secure and len(reply) > _TLS_RECORD_BYTES:
        return await _send_in_pieces(call.request, reply, headers)
    return web.Response(body=reply, headers=headers)


async def _send_in_pieces(
    request: web.Request, body: bytes, headers: dict[str, str]
) -> web.StreamResponse:
    """A TLS connection keeps a buffer as large as its largest write, and there are thousands."""
    response = web.StreamResponse(headers=headers)
    response.content_length = len(body)
    with suppress(ConnectionError):
        await response.prepare(request)
        for start in range(0, len(body), _TLS_RECORD_BYTES):
            await response.write(body[start : start + _TLS_RECORD_BYTES])
    return response


@lru_cache(maxsize=8)
def _compressed(reply: bytes) -> asyncio.Future[bytes]:
    """Compress once for all subscribers, since after a restart all want the same snapshot."""
    return asyncio.get_running_loop().run_in_executor(None, gzip.compress, reply, 3)


def _seconds(text: str | float) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise Invalid("The parameter wait takes seconds, like 30; correct it.", "wait")


@operation("GET /metrics", "reader", str)
async def metrics(call: Call) -> web.Response:
    """The leader's metrics, for Prometheus."""
    subscribers, histograms = call.leader.feeds.subscribers, call.leader.intake.histograms
    by_model = {name: dict(totals.by_model) for name, totals in histograms.items()}
    body = await call.leader.read_all(
        lambda state: call.controller.metrics.exposition(state, subscribers, by_model)
    )
    return web.Response(body=body, content_type="text/plain", charset="utf-8")


@operation("GET /v1/sd/prometheus", "reader", list[ScrapeTargets])
async def discovery(call: Call) -> web.Response:
    """Every address to scrape, for Prometheus's HTTP service discovery."""
    url = URL(call.controller.url)
    # The URL that reached a lone controller is known to work; its own may be on loopback.
    alone = call.controller.settings.store == "sqlite" and not call.controller.settings.advertise
    address = call.request.host if alone else join_address(url.host or "", url.port or 0)
    remote = not is_loopback(URL(f"//{address}").host or "")
    secure = url.scheme == "https" or (call.request.secure if alone else remote)
    labels = {"role": "controller", "__scheme__": "https" if secure else "http"}
    found = [ScrapeTargets(targets=[address], labels=labels)]

    def listing(state: ClusterState) -> str:
        scraped = [*found, *_agents_to_scrape(state), *_replicas_to_scrape(state)]
        return json.dumps([each.document() for each in scraped])

    return web.json_response(text=await call.leader.read_all(listing))


def _scheme(state: ClusterState, node: str) -> str:
    return "https" if uses_tls(state, state.nodes[node]) else "http"


def _agents_to_scrape(state: ClusterState) -> list[ScrapeTargets]:
    return [
        ScrapeTargets(
            targets=[node.agent_address],
            labels={"role": "agent", "node": name, "__scheme__": _scheme(state, name)},
        )
        for name, node in sorted(state.nodes.items())
    ]


def _replicas_to_scrape(state: ClusterState) -> list[ScrapeTargets]:
    """A replica is scraped through its agent, which alone knows the values of `probe_headers`.

    That also keeps Prometheus's token, which it sends to every target, away from the replica.
    """
    found = []
    for name in sorted(name for name, app in state.apps.items() if app.spec.metrics):
        for replica in state.replicas_of(name):
            if replica.ready and "http" in replica.ports:
                labels = {"role": "replica", "app": name, "replica": replica.id}
                labels |= {"node": replica.node, "revision": str(replica.revision)}
                labels["instance"] = join_address(replica.ip, replica.ports["http"])
                labels["__metrics_path__"] = f"/v1/replicas/{replica.id}/metrics"
                labels["__scheme__"] = _scheme(state, replica.node)
                address = state.nodes[replica.node].agent_address
                found.append(ScrapeTargets(targets=[address], labels=labels))
    return found


@operation("GET /v1/doctor", "reader", Findings)
async def doctor(call: Call) -> Findings:
    """Every agent's checks of its node."""
    findings: list[Finding] = []
    for node, answer in (await ask_agents(call, "/v1/doctor", Findings)).items():
        remedy = "Start its agent and open its --agent-port to the controller, or forget the node."
        findings.append(
            Finding(
                check="agent",
                ok=answer is not None,
                detail=f"The controller {'reaches' if answer else 'cannot reach'} this agent.",
                remedy=None if answer else remedy,
                node=node,
            )
        )
        for finding in answer.findings if answer else ():
            findings.append(finding.model_copy(update={"node": node}))
    return Findings(findings=findings + await call.leader.read(certificates.findings))
