"""The one endpoint with a key and usage on, beside LiteLLM and sglang-router."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

from benchmarks.figure import Figure
from benchmarks.support import chat_server, gateway_peers
from benchmarks.support.baselines import PORT
from benchmarks.support.measure import MIB, cpu_s, seconds_of, until
from tests.harness import web
from tests.harness.chats import CHAT, gateways
from tests.harness.cluster import Cluster
from tests.harness.daemons import Node
from tests.harness.netns import Host
from tests.harness.processes import Daemon

ROUNDS, CONNECTIONS, STREAMS = 5, 16, 150
MODEL = "bench"
SIZES = {"1 KB": 1_000, "200 KB": 200_000}


@dataclass
class Subject:
    url: str
    key: str
    processes: Callable[[], list[psutil.Process]]
    requests: int
    """Of 1 KB, in one round. A round of 200 KB has a quarter as many."""

    def answers(self) -> bool:
        return self.post(chat(100)).status == 200

    def post(self, body: bytes) -> web.Reply:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        return web.request("POST", self.url + CHAT, body=body, headers=headers)

    def load(self, body: Path, requests: int, connections: int, path: str = CHAT) -> list[int]:
        """Each request's microseconds."""
        log = body.with_suffix(".log")
        log.unlink(missing_ok=True)
        options = ["--h1", "-n", requests, "-c", connections, "-d", body, "--log-file", log]
        headers = [
            "-H",
            f"authorization: Bearer {self.key}",
            "-H",
            "content-type: application/json",
        ]
        command = ["h2load", *map(str, options), *headers, self.url + path]
        subprocess.run(command, check=True, capture_output=True, timeout=300)
        rows = [line.split() for line in log.read_text().splitlines()]
        assert [status for _, status, _ in rows] == ["200"] * requests, f"{self.url} failed"
        return [int(microseconds) for _, _, microseconds in rows]

    def cpu_us(self, body: Path) -> float:
        """For one request."""
        processes = self.processes()
        requests = self.requests if body.stat().st_size < 10_000 else self.requests // 4
        before = cpu_s(processes)
        self.load(body, requests, CONNECTIONS)
        return (cpu_s(processes) - before) / requests * 1e6

    def latency_ms(self, body: Path) -> float:
        return median(self.load(body, self.requests // 10, 1)) / 1000

    def stream_cpu_s(self, body: Path) -> dict[int, float]:
        """By pid, for one event."""
        before = {process: cpu_s([process]) for process in self.processes()}
        self.load(body, STREAMS, STREAMS, "/v1/completions")
        events = STREAMS * chat_server.EVENTS
        return {p.pid: (cpu_s([p]) - spent) / events for p, spent in before.items()}


def chat(size: int, **members: object) -> bytes:
    """A system prompt and one long question, with `model` last."""
    line = "Tell me about the towpaths of the Canal du Midi, and who walked them.\n"
    question = {"role": "user", "content": line * (size // len(line))}
    messages = [{"role": "system", "content": "Be brief."}, question]
    return json.dumps({"messages": messages, **members, "model": MODEL}).encode()


def tree(daemon: Daemon) -> Callable[[], list[psutil.Process]]:
    root = psutil.Process(daemon.pid)
    return lambda: [root, *root.children(recursive=True)]


def start(cluster: Cluster) -> dict[str, Subject]:
    ips = [cluster.new_address() for _ in range(2)]
    cluster.spawn("server", sys.executable, chat_server.__file__, PORT, *ips)
    servers = [f"{ip}:{PORT}" for ip in ips]
    cluster.start([{}, {"gateway_workers": 2}]).deploy(
        "bench", {"targets": servers, "models": [MODEL]}
    )
    key = cluster.call("POST", "/v1/keys", {"name": "bench"})["secret"]
    one, two = cluster.nodes.values()
    subjects = {
        "direct": Subject(f"http://{servers[0]}", key, list, 10_000),
        "ours": Subject(one.url, key, one.processes, 10_000),
        "two workers": Subject(two.url, key, two.processes, 10_000),
    }
    ip = cluster.new_address()
    daemon = gateway_peers.litellm(cluster, ip, servers, MODEL, "sk-bench")
    subjects["LiteLLM"] = Subject(f"http://{ip}:{PORT}", "sk-bench", tree(daemon), 320)
    for policy in ("round_robin", "cache_aware"):
        ip = cluster.new_address()
        daemon = gateway_peers.sglang_router(cluster, ip, servers, policy)
        subjects[policy] = Subject(f"http://{ip}:{PORT}", key, tree(daemon), 6_000)
    for subject in subjects.values():
        until(subject.answers, 0.2)
    return subjects


def per_request(subjects: dict[str, Subject], directory: Path) -> Iterator[Figure]:
    body, peers = directory / "body", ("ours", "LiteLLM", "round_robin", "cache_aware")
    body.write_bytes(chat(SIZES["1 KB"]))
    rounds = [{n: subjects[n].latency_ms(body) for n in ("direct", *peers)} for _ in range(ROUNDS)]
    added = {name: [each[name] - each["direct"] for each in rounds] for name in peers}
    yield Figure("Latency added, 1 KB", "ms", added["ours"], at_most=1)
    yield Figure("Latency added by LiteLLM", "ms", added["LiteLLM"])
    yield Figure("Latency added by sglang-router", "ms", added["round_robin"])
    for label, size in SIZES.items():
        body.write_bytes(chat(size))
        rounds = [{name: subjects[name].cpu_us(body) for name in peers} for _ in range(ROUNDS)]
        ours, litellm, round_robin, cache_aware = ([r[name] for r in rounds] for name in peers)
        work, bound = f"CPU a request, {label}", 1.0 if label == "200 KB" else 1.5
        yield Figure(work, "µs", ours, "LiteLLM", litellm, at_most=1 / 25)
        yield Figure(work, "µs", ours, "sglang-router", round_robin, at_most=bound)
        yield Figure(work, "µs", ours, "sglang-router, cache-aware", cache_aware)


def split(cluster: Cluster, subjects: dict[str, Subject]) -> Iterator[Figure]:
    """Where the CPU of a small request goes. The app gives up one default after another."""
    body, ours, router = cluster.directory / "body", subjects["ours"], subjects["round_robin"]
    body.write_bytes(chat(SIZES["1 KB"]))
    app = {"targets": cluster.app("bench")["targets"], "models": [MODEL]}
    gateway = replace(ours, processes=lambda: gateways(cluster.node))
    steps = {
        "1 KB: the gateway's Python alone": (gateway, {}),
        "1 KB, with `balance: least_requests`": (ours, {"balance": "least_requests"}),
        "1 KB, with `reuse_connections` too": (ours, {"reuse_connections": True}),
    }
    changed = dict(app)
    for work, (subject, fields) in steps.items():
        changed |= fields
        cluster.deploy("bench", changed)
        rounds = [[subject.cpu_us(body), router.cpu_us(body)] for _ in range(ROUNDS)]
        mine, theirs = map(list, zip(*rounds, strict=True))
        yield Figure(work, "µs", mine, "sglang-router", theirs)
    cluster.deploy("bench", app)


def per_event(subjects: dict[str, Subject], nodes: list[Node], body: Path) -> Iterator[Figure]:
    body.write_bytes(chat(SIZES["1 KB"], stream=True))
    pair = (subjects["ours"], subjects["two workers"])
    rounds = [[subject.stream_cpu_s(body) for subject in pair] for _ in range(ROUNDS)]
    one, two = (
        [1 / max(each[index][worker.pid] for worker in gateways(node)) for each in rounds]
        for index, node in enumerate(nodes)
    )
    whole = [1 / sum(spent.values()) for spent, _ in rounds]
    yield Figure("Streamed events for a second of CPU", "events", whole, at_least=15_000)
    work = "The same, for the busier of two workers alone"
    yield Figure(work, "events", two, "One worker alone", one, at_least=1)


def uploads(subject: Subject, node: Node) -> Figure:
    body = chat(50_000_000)
    with ThreadPoolExecutor(50) as threads:
        assert [reply.status for reply in threads.map(subject.post, [body] * 50)] == [200] * 50
    status = Path(f"/proc/{gateways(node)[0].pid}/status").read_text()
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    return Figure("Peak memory, 50 uploads of 50 MB", "MiB", [peak_kib * 1024 / MIB], at_most=300)


def restart_s(subject: Subject, node: Node) -> float:
    (worker,) = gateways(node)
    return seconds_of(worker.kill, lambda: until(subject.answers, 0.01))


def run() -> Iterator[Figure]:
    host = Host("benchmark", "127.0.0.1")
    host.ip("link set lo up")
    with host.inside(), Cluster(quick=False) as cluster:
        subjects, node = start(cluster), cluster.node
        yield from per_request(subjects, cluster.directory)
        yield from split(cluster, subjects)
        yield from per_event(subjects, list(cluster.nodes.values()), cluster.directory / "body")
        yield uploads(subjects["ours"], node)
        restarts = [restart_s(subjects["ours"], node) for _ in range(ROUNDS)]
        yield Figure("From killing the gateway to the next 200", "s", restarts, at_most=1)
        (row,) = cluster.call("GET", "/v1/usage")["usage"]
        assert row["key"] == "bench" and row["output_tokens"], row
    host.close()
