"""A new revision held at a share of requests."""

from collections import Counter

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.traffic.load import Load


def canary_share(cluster, requests_per_node=400):
    """At these counts, chance stays within the ranges below by five standard deviations."""
    seen = Counter()
    for url in cluster.urls:
        with web.Connection(url) as connection:
            for _ in range(requests_per_node):
                seen[connection.request("GET", "/chat").json["version"]] += 1
    return seen["2"] / seen.total()


def test_the_share_holds_whatever_the_replica_counts(trio):
    trio.deploy("chat", http_app())
    trio.deploy("chat", http_app("2", canary="10%"))
    assert trio.app("chat")["state"] == "CANARY"
    assert 0.05 < canary_share(trio) < 0.15
    assert trio.deploy("chat", http_app("2", replicas=3, canary="40%"))["restarts"] == 0
    assert sorted(replica.revision for replica in trio.replicas("chat")) == [1, 2, 2]
    assert 0.32 < canary_share(trio) < 0.48


@pytest.mark.parametrize(("verdict", "version"), [("promote", "2"), ("rollback", "1")])
def test_a_verdict_ends_the_canary_and_fails_nothing(trio, verdict, version):
    trio.deploy("chat", http_app(replicas=3))
    old = trio.replicas("chat")
    with Load(trio.urls, "/chat?delay=0.02") as load:
        trio.deploy("chat", http_app("2", replicas=3, canary="30%"))
        trio.wait(lambda: load.answered("version")["2"])
        trio.call("POST", f"/v1/apps/chat/{verdict}")
        trio.settle()
        assert {outcome.version for outcome in load.more(40)} == {version}
    load.assert_clean()
    assert trio.app("chat")["state"] == "RUNNING"
    assert len(trio.replicas("chat", None)) == 3
    assert len({*trio.replicas("chat")} & {*old}) == (2 if verdict == "rollback" else 0)
    assert trio.api("POST", "/v1/apps/chat/promote").status == 409


def test_status_counts_requests_and_errors_by_revision(trio):
    trio.deploy("chat", http_app())
    trio.deploy("chat", http_app("2", canary="50%"))
    sent = {version: {"requests": 0, "errors": 0} for version in "12"}
    for node in trio.nodes.values():
        for status in (200, 404, 500) * 10:
            counts = sent[node.get(f"/chat?status={status}").json["version"]]
            counts["requests"] += 1
            counts["errors"] += status == 500

    def shown():
        revisions = trio.app("chat")["revisions"]
        return {n: {name: revisions[n][name] for name in sent[n]} for n in revisions}

    trio.wait(lambda: shown() == sent, f"status to show {sent}")
    assert [trio.app("chat")["revisions"][n]["role"] for n in "12"] == ["stable", "canary"]


def test_the_stable_revision_serves_while_the_canary_has_no_healthy_replica(trio):
    trio.deploy("chat", http_app())
    with Load(trio.urls, "/chat") as load:
        trio.deploy("chat", http_app("2", canary="90%", env={"START_DELAY": "0.5"}))
        (canary,) = [replica for replica in trio.replicas("chat") if replica.revision == 2]
        canary.set(healthy=False)
        trio.wait(lambda: {outcome.version for outcome in load.more()} == {"1"})
    load.assert_clean()
