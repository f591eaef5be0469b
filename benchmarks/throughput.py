"""Requests a second through a proxy, with the load generator and nginx on the same cores."""

import re
import subprocess
from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.support.baselines import (
    GRPC_PORT,
    PORT,
    BareHAProxy,
    HandWrittenHAProxy,
    Traefik,
    nginx,
)
from benchmarks.support.measure import until_served
from tests.harness import web
from tests.harness.cluster import Cluster

ROUNDS, SECONDS, CONNECTIONS = 5, 3, 64
BARE, HAND = "Minimal HAProxy", "Hand-written HAProxy"
_MS = {"us": 0.001, "ms": 1, "s": 1000}


def _output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def wrk(url: str, *flags: object) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in milliseconds."""
    text = _output("wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "--latency", *flags, url)
    assert "Non-2xx" not in text and "Socket errors" not in text, text
    p99, unit = re.findall(r"99%\s+([\d.]+)(\w+)", text)[0]
    return float(re.findall(r"Requests/sec:\s+([\d.]+)", text)[0]), float(p99) * _MS[unit]


def h2load(address: str, body: object) -> float:
    headers = ["-H", "content-type: application/grpc", "-H", "te: trailers", "-H", "application: g"]
    load = ["-c", 8, "-m", CONNECTIONS // 8, "-D", SECONDS, "-d", body]
    text = _output("h2load", *load, *headers, f"http://{address}/bench.Echo/Say")
    assert " 0 failed" in text and " 0 4xx, 0 5xx" in text, text
    return float(re.findall(r"([\d.]+) req/s", text)[0])


def _seen_through(proxy_url: str, method: str) -> object:
    """What the server and the client see of a request with headers that a proxy must remove."""
    sent = dict.fromkeys(("forwarded", "x-forwarded-for", "x-real-ip", "x-towpath-key"), "x")
    sent |= {"host": "example.com", "x-request-id": "7"}
    reply = web.request(method, f"{proxy_url}/echo/x?y", headers=sent)
    return reply.json["path"], reply.json["headers"], reply.headers["x-request-id"]


def run() -> Iterator[Figure]:
    with Cluster(quick=False) as cluster, Cluster(quick=False) as quiet:
        backend = nginx(cluster)
        plain = {"targets": [f"{backend}:{PORT}"]}
        apps = {f"app{n:02}": plain for n in range(48)}
        apps["reusing"] = plain | {"reuse_connections": True}
        apps["echo"] = {"targets": [cluster.serve("echo")]}
        grpc = {"targets": [f"{backend}:{GRPC_PORT}"], "protocols": ["grpc"]}
        limited = plain | {"max_ongoing_requests": 4 * CONNECTIONS}
        cluster.start(nodes=2).apply(apps | {"g": grpc, "limited": limited})
        quiet.start(access_log=False).apply(apps)
        (away,) = (n for n in cluster.nodes.values() if n.name != cluster.app("limited")["home"])
        bare, by_hand = BareHAProxy(cluster, backend), HandWrittenHAProxy(cluster, apps)
        post = cluster.directory / "post.lua"
        post.write_text('wrk.method, wrk.body = "POST", string.rep("x", 256)')
        loads = {
            "bare": [f"{bare.url}/app25/x"],
            "ours": [f"{away.url}/app25/x"],
            "hand": [f"{by_hand.url}/app25/x"],
            "quiet": [f"{quiet.node.url}/app25/x"],
            "limited": [f"{away.url}/limited/x"],
            "traefik": [f"{Traefik(cluster, backend, list(apps)).url}/app25/x"],
            "ours, reusing": [f"{away.url}/reusing/x", "-s", post],
            "hand, reusing": [f"{by_hand.url}/reusing/x", "-s", post],
            "ours, closing": [f"{away.url}/app25/x", "-s", post],
            "hand, closing": [f"{by_hand.url}/app25/x", "-s", post],
        }
        for url, *_ in loads.values():
            until_served(url)
        for method in ("GET", "POST"):
            seen = [_seen_through(proxy.url, method) for proxy in (away, by_hand)]
            assert seen[0] == seen[1], f"handwritten.cfg.j2 no longer does the same work: {seen}"
        rounds = [{name: wrk(*load) for name, load in loads.items()} for _ in range(ROUNDS)]
        rate, p99 = ({name: [each[name][i] for each in rounds] for name in loads} for i in (0, 1))

        body = cluster.directory / "call"
        body.write_bytes(b"\0\0\0\0\5hello")
        ends = (away.grpc_address, f"{bare.ip}:{GRPC_PORT}")
        calls = [[h2load(address, body) for address in ends] for _ in range(ROUNDS)]

    per_s = "requests/s"
    yield Figure("HTTP", per_s, rate["ours"], BARE, rate["bare"])
    yield Figure("HTTP", per_s, rate["ours"], HAND, rate["hand"], at_least=0.9)
    yield Figure("HTTP, no access log", per_s, rate["quiet"], BARE, rate["bare"])
    yield Figure("HTTP through Traefik", per_s, rate["traefik"], BARE, rate["bare"])
    yield Figure("HTTP p99, defaults", "ms", p99["ours"], BARE, p99["bare"])
    yield Figure("HTTP p99, Traefik", "ms", p99["traefik"], BARE, p99["bare"])
    for work, how in (("with `reuse_connections`", "reusing"), ("a connection each", "closing")):
        ours, theirs = rate[f"ours, {how}"], rate[f"hand, {how}"]
        yield Figure(f"POSTs, {work}", per_s, ours, HAND, theirs, at_least=0.95)
    ours, theirs = map(list, zip(*calls, strict=True))
    yield Figure("gRPC", "calls/s", ours, BARE, theirs, at_least=0.9)
    work = "An app with a limit, away from its home"
    yield Figure(work, per_s, rate["limited"], "No limit", rate["ours"], at_least=0.5)
