"""More models than fit, on real processes. The stand-ins book a fake device of 24 GiB, and
record it if they find the memory taken or get a request while they sleep."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.harness.cluster import Cluster
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.harness.load import Load
from tests.harness.shared import emptied

FROM_ZERO = {"min": 0, "max": 1}


@pytest.fixture(scope="module")
def gpu_cluster():
    """n1 has the GPU. n2 has only a proxy, so requests are held in two places."""
    with Cluster() as cluster:
        cluster.gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
        yield cluster.start(nodes=[{"env": cluster.gpus.env}, {}])


@pytest.fixture
def cluster(gpu_cluster):
    emptied(gpu_cluster)
    (gpu_cluster.gpus.directory / "journal").unlink(missing_ok=True)
    yield gpu_cluster
    assert not gpu_cluster.gpus.journal("out of memory", "request while asleep")


def model(cluster, gib=20, **fields):
    return cluster.gpus.app(gib * GIB, **{"replicas": FROM_ZERO, **fields})


def evictions(cluster, since):
    found = [event for event in cluster.events() if event["action"] == "evict replica"]
    return [event for event in found if event["time"] >= since]


def test_ten_models_of_which_three_fit_are_proven_and_then_served(cluster):
    apps = {f"m{number}": model(cluster, 8, models=[f"model{number}"]) for number in range(10)}
    result = cluster.cli("apply", cluster.app_file(apps), "--wait")
    assert "waiting for room" in result.stdout + result.stderr
    listed = json.loads(cluster.cli("models", "--json").stdout)
    assert sorted(each["state"] for each in listed) == ["IDLE"] * 7 + ["LOADED"] * 3
    idle = next(each for each in listed if each["state"] == "IDLE")
    assert idle["message"].startswith("evicted to make room for app m")
    reply = cluster.node.post("/v1/completions", json={"model": idle["model"]})
    assert reply.status == 200


@pytest.mark.parametrize(
    "fields",
    [{}, {"sleep": SLEEP}, {"max_ongoing_requests": 1}],
    ids=["stopping", "sleeping", "with full queues"],
)
def test_two_busy_models_take_turns_and_no_request_fails(cluster, fields):
    spec = model(cluster, min_uptime="1s", env={"REPLY_S": 0.2}, **fields)
    cluster.apply({"a": spec, "b": spec})
    began = time.time()
    with Load(cluster.urls, "/a") as a, Load(cluster.urls, "/b") as b:
        cluster.wait(lambda: len(evictions(cluster, began)) >= 4, "four swaps")
    a.assert_clean()
    b.assert_clean()
    times = [event["time"] for event in evictions(cluster, began)]
    assert min(later - earlier for earlier, later in pairwise(times)) >= 1
    if "sleep" in fields:
        assert len({entry["pid"] for entry in cluster.gpus.journal()}) == 2


def test_a_burst_for_each_of_two_models_is_served_with_one_start_each(cluster):
    spec = model(cluster, min_uptime=0, max_ongoing_requests=1, env={"REPLY_S": 0.1, "START_S": 1})
    cluster.apply({"a": spec, "b": spec})
    cluster.apply({"c": spec})
    began = time.time()
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(cluster.node.get, ["/a", "/b"] * 15))
    assert {reply.status for reply in replies} == {200}
    assert len(evictions(cluster, began)) == 2


def test_a_long_request_ends_whole_and_the_room_stays_reserved_through_a_restart(cluster):
    cluster.apply({"b": model(cluster)})
    cluster.apply({"a": model(cluster, min_uptime=0)})
    with ThreadPoolExecutor() as pool:
        long = pool.submit(cluster.node.get, "/a?seconds=6")
        cluster.wait(lambda: cluster.app("a")["running"], "the long request to run")
        held = pool.submit(cluster.node.get, "/b")
        cluster.wait(lambda: "app a must leave first" in cluster.app("b")["message"], "a to drain")
        cluster.controller.restart(kill=True)
        assert (long.result().status, held.result().status) == (200, 200)
    assert (len(cluster.replicas("a")), len(cluster.replicas("b"))) == (0, 1)


def test_a_model_that_can_never_fit_is_refused_and_does_not_load_later(cluster):
    cluster.apply({"b": model(cluster)})
    cluster.apply({"fixed": model(cluster, replicas=1)})
    reply = cluster.node.get("/b")
    assert reply.status == 503 and "no node has room" in reply.text
    cluster.wait(lambda: cluster.app("b")["state"] == "IDLE", "b to give up")
    cluster.delete("fixed")
    assert not cluster.app("b")["replicas"]
    assert cluster.node.get("/b").status == 200


def test_a_forced_drain_empties_a_node_whose_replica_has_nowhere_to_go(cluster):
    cluster.apply({"fixed": model(cluster, replicas=1)})
    cluster.cli("drain", "n1")
    assert "--force" in cluster.node.status()["message"]
    cluster.cli("drain", "n1", "--force", "--wait")
    assert (cluster.app("fixed")["state"], cluster.app("fixed")["replicas"]) == ("PENDING", {})
