"""This tree beside the last release, and an agent at rest with the most keys."""

import json
import sys
import time
from collections.abc import Iterator

import psutil

from benchmarks.figure import Figure
from benchmarks.gateway import MODEL, SIZES, Subject, chat
from benchmarks.support import chat_server
from benchmarks.support.baselines import PORT
from benchmarks.support.measure import cpu_s, until
from tests.harness.cluster import Cluster
from tests.upgrade.released import COMMIT, Release
from towpath.controller import backup
from towpath.controller.serving.keys import MAX_KEYS
from towpath.controller.state.records import KeyRecord
from towpath.wire.gateway import KeyGrant, key_hash

ROUNDS, REST_S = 9, 5


def serve(cluster: Cluster) -> Subject:
    ips = [cluster.new_address() for _ in range(2)]
    cluster.spawn("server", sys.executable, chat_server.__file__, PORT, *ips)
    servers = [f"{ip}:{PORT}" for ip in ips]
    cluster.start().deploy("bench", {"targets": servers, "models": [MODEL]})
    key = cluster.call("POST", "/v1/keys", {"name": "bench"})["secret"]
    subject = Subject(cluster.node.url, key, cluster.node.processes, 6_000)
    until(subject.answers, 0.2)
    return subject


def add_keys(cluster: Cluster) -> str:
    """A restore adds them at once. Returns the secret of the last."""
    records = json.loads(cluster.api("GET", "/v1/backup").body)["records"]
    for number in range(1, MAX_KEYS):
        grant = KeyGrant(name=f"k{number}", requests_per_minute=60, tokens_per_day=10**6)
        record = KeyRecord(digest=key_hash(grant.name.encode()), grant=grant, created_at=0)
        records[record.path] = record.text()
    whole = backup._backup_of(records, time.time()).model_dump(mode="json")
    cluster.call("POST", "/v1/restore?force=1", whole)
    return grant.name


def resting_percent(process: psutil.Process) -> float:
    before = cpu_s([process])
    time.sleep(REST_S)
    return (cpu_s([process]) - before) / REST_S * 100


def run() -> Iterator[Figure]:
    with Cluster(quick=False) as now, Cluster(quick=False) as then:
        then.env |= Release(then.directory / "release").env
        subjects, body = [serve(now), serve(then)], now.directory / "body"
        for label, size in SIZES.items():
            body.write_bytes(chat(size))
            rounds = [[subject.cpu_us(body) for subject in subjects] for _ in range(ROUNDS)]
            ours, theirs = map(list, zip(*rounds, strict=True))
            yield Figure(
                f"CPU a request for a model, {label}", "µs", ours, COMMIT, theirs, at_most=1.05
            )

        subjects[0].key = add_keys(now)
        until(subjects[0].answers, 0.5)
        time.sleep(REST_S)
        resting = [resting_percent(psutil.Process(now.node.pid)) for _ in range(5)]
        yield Figure(
            "An agent at rest, with 10,000 limited keys", "% of a core", resting, at_most=2
        )
