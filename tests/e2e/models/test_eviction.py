"""More models than fit, on real processes. The stand-ins book a fake device of 24 GiB, and
record it if they find the memory taken or get a request while they sleep."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.cluster import Cluster
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.harness.shared import emptied
from tests.harness.traffic.held import in_use
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import WebSocket
from tests.harness.waiting import holds

FROM_ZERO = {"min": 0, "max": 1}


@pytest.fixture(scope="module")
def gpu_cluster():
    """Only n1 has a GPU, but requests are held on both nodes. Each has 1 GiB of memory."""
    with Cluster() as cluster:
        cluster.gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
        yield cluster.start(nodes=[{"env": cluster.gpus.env}, {}], agent={"memory": "1GiB"})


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
    apps["m0"] |= {"route": "/m0", "min_uptime": 0}  # Only its requests protect it.
    cluster.apply({"m0": apps["m0"]})
    with in_use(cluster, "m0"):
        result = cluster.cli("apply", cluster.app_file(apps), "--wait")
    starts = [entry["app"] for entry in cluster.gpus.journal("start")]
    assert sorted(starts) == sorted(apps)
    progress = result.stdout + result.stderr
    assert "waiting for room" in progress
    assert all(f"{name}: RUNNING" in progress or f"{name}: IDLE" in progress for name in apps)
    listed = json.loads(cluster.cli("models", "--json").stdout)
    assert sorted(each["state"] for each in listed) == ["IDLE"] * 7 + ["LOADED"] * 3
    idle = next(each for each in listed if each["state"] == "IDLE")
    assert idle["message"].startswith("evicted to make room for app m")
    reply = cluster.node.post("/v1/completions", json={"model": idle["model"]})
    assert reply.status == 200


def test_the_models_command_says_who_sleeps_for_whom_and_what_a_model_waits_for(cluster):
    def listing():
        return [" ".join(line.split()) for line in cluster.cli("models").stdout.splitlines()]

    cluster.apply({"a": model(cluster, models=["alpha"], sleep=SLEEP)})
    cluster.apply({"b": model(cluster, models=["beta"], route="/b", min_uptime="1h")})
    assert listing()[1:] == [
        "alpha a ASLEEP - n1",
        "beta b LOADED n1 -",
        "a: evicted to make room for app b",
    ]
    with ThreadPoolExecutor() as pool:
        with in_use(cluster, "b"):
            held = pool.submit(cluster.node.post, "/v1/completions", json={"model": "alpha"})
            cluster.wait(lambda: "min_uptime" in cluster.app("a")["message"], "a to wait")
            assert listing()[1:] == [
                "alpha a WAITING - n1 1",
                "beta b LOADED n1 - -",
                "a: waiting for room: on n1, app b is in use, and within its min_uptime",
            ]
        assert held.result().status == 200
    assert [entry["app"] for entry in cluster.gpus.journal("start")] == ["a", "b"]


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


def test_a_request_outlasts_drain_timeout_in_a_swap_and_a_websocket_does_not(cluster):
    spec = http_app(memory="1GiB", nodes=["n1"], replicas=FROM_ZERO, min_uptime=0, drain_timeout=1)
    cluster.apply({"b": spec})
    cluster.apply({"a": spec})
    (replica,) = cluster.replicas("a")
    replica.set(holding=True)
    socket = WebSocket(cluster.urls, "/a").start()
    with ThreadPoolExecutor() as pool:
        long = pool.submit(cluster.nodes["n2"].get, "/a?hold=1")
        cluster.wait(lambda: cluster.app("a")["running"] == 2, "both to run")
        held = pool.submit(cluster.node.get, "/b")
        cluster.wait(lambda: "once running requests have ended" in cluster.app("b")["message"])
        socket.more(60)  # That takes three times as long as drain_timeout.
        assert not socket.failures
        replica.set(holding=False)
        assert (long.result().status, held.result().status) == (200, 200)
    cluster.wait(lambda: socket.failures, "the WebSocket to be closed")
    socket.stop()


def test_an_eviction_is_called_off_when_its_client_leaves(cluster):
    spec = http_app(memory="1GiB", nodes=["n1"], replicas=FROM_ZERO, min_uptime=0)
    cluster.apply({"b": spec})
    cluster.apply({"a": spec})
    (replica,) = cluster.replicas("a")
    replica.set(holding=True)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(cluster.node.get, "/a?hold=1")
        cluster.wait(lambda: cluster.app("a")["running"], "the long request to run")
        with web.Connection(cluster.node.url) as leaving:
            leaving.raw.request("GET", "/b")
            cluster.wait(lambda: cluster.replicas("a", "DRAINING"), "a to be evicted")
        assert cluster.node.get("/a").json["replica"] == replica.id
        replica.set(holding=False)
        assert long.result().status == 200


def test_a_hung_load_that_nobody_asks_for_gives_way(cluster):
    cluster.apply({"dear": model(cluster, 12, priority=100)})
    cluster.put("large", model(cluster, 20, priority=-100, env={"START_S": 9999}))
    cluster.wait(lambda: cluster.app("large")["state"] == "IDLE", "its trial to be put off")
    cluster.put("small", model(cluster, 8, priority=-100, env={"START_S": 9999}))
    cluster.wait(lambda: cluster.gpus.journal("start")[-1]["app"] == "small", "it to load")
    (dear,) = cluster.replicas("dear")

    dear.signal(signal.SIGKILL)

    cluster.wait(lambda: cluster.replicas("dear")[0].pid != dear.pid, "its neighbour to restart")
    assert cluster.node.get("/dear").status == 200


def test_a_model_that_crashes_as_it_loads_evicts_a_busy_one_once(cluster):
    cluster.apply({"busy": model(cluster, min_uptime="1s")})
    began = time.time()
    with Load(cluster.urls, "/busy?seconds=0.5", workers=2, pause_s=0) as load:
        cluster.wait(lambda: cluster.app("busy")["running"], "the controller to see it in use")
        cluster.put("broken", model(cluster, env={"START_S": "no number"}))
        with Load(cluster.urls, "/broken", workers=1):
            cluster.wait(lambda: evictions(cluster, began)[1]["app"] == "broken", "it to fail")
            holds(lambda: len(evictions(cluster, began)) == 2, "no further swap", for_s=5)
    load.assert_clean()


def test_models_are_swapped_while_another_nodes_agent_is_dead(cluster):
    cluster.apply({"b": model(cluster)})
    cluster.apply({"a": model(cluster)})
    other = cluster.nodes["n2"]
    other.kill()
    try:
        assert [cluster.node.get(path).status for path in ("/b", "/a")] == [200, 200]
    finally:
        other.start()


def test_two_apps_with_one_fixed_port_evict_each_other(cluster):
    spec = http_app(port=8080, nodes=["n1"], replicas=FROM_ZERO)
    cluster.apply({"a": spec, "b": spec})
    assert [cluster.node.get(f"/{app}").json["app"] for app in "aba"] == list("aba")


def test_a_model_that_can_never_fit_is_refused_and_does_not_load_later(cluster):
    cluster.apply({"b": model(cluster)})
    cluster.apply({"fixed": model(cluster, replicas=1)})
    reply = cluster.node.get("/b")
    assert reply.status == 503 and "no node has room" in reply.text
    cluster.wait(lambda: cluster.app("b")["state"] == "IDLE", "b to give up")
    cluster.delete("fixed")
    assert not cluster.app("b")["replicas"]
    assert cluster.node.get("/b").status == 200


def test_a_second_replica_in_use_yields_to_the_first_of_another_app_on_any_node(cluster):
    cluster.apply({"b": http_app(memory="1GiB", replicas=FROM_ZERO)})
    spec = http_app(memory="1GiB", replicas=2, min_uptime=0)
    cluster.apply({"a": spec})
    with Load(cluster.urls, "/a") as load:
        cluster.apply({"a": spec | {"replicas": {"min": 0, "max": 2, "scale_down_after": "1h"}}})
        assert len(cluster.replicas("a")) == 2
        assert cluster.node.get("/b").status == 200
        assert (len(cluster.replicas("a")), len(cluster.replicas("b"))) == (1, 1)
    load.assert_clean()


def test_a_higher_priority_evicts_a_busy_model_and_yields_only_once_it_is_idle(cluster):
    cluster.apply({"high": model(cluster, priority=1, min_uptime=0)})
    cluster.apply({"low": model(cluster, min_uptime=0)})
    with Load(cluster.urls, "/low") as low:
        with in_use(cluster, "high"):
            cluster.wait(lambda: "higher priority" in cluster.app("low")["message"], "low to wait")
            assert not cluster.replicas("low")
        low.more(1)
    low.assert_clean()


def test_room_is_made_on_the_node_where_that_costs_least(cluster):
    spec = http_app(memory="1GiB", replicas=FROM_ZERO, min_uptime=0)
    cluster.apply({"new": spec})
    cluster.apply({"dear": spec | {"priority": 1}})
    cluster.apply({"cheap": spec})
    for app in ("dear", "cheap"):  # By recent use alone, `dear` would go.
        assert cluster.node.get(f"/{app}").status == 200
    (dear,), (cheap,) = cluster.replicas("dear"), cluster.replicas("cheap")
    assert cluster.node.get("/new").status == 200
    assert cluster.replicas("new")[0].node == cheap.node
    assert [replica.id for replica in cluster.replicas("dear")] == [dear.id]


def test_a_rollout_and_a_drain_evict_an_idle_model_and_no_request_fails(cluster):
    def fill_the_other_node():
        assert cluster.node.get("/idle").status == 200
        return cluster.replicas("idle")[0].node

    cluster.apply({"idle": http_app(memory="1GiB", replicas=FROM_ZERO)})
    cluster.apply({"fixed": http_app(memory="1GiB")})
    node = fill_the_other_node()
    with Load(cluster.urls, "/fixed") as load:
        cluster.deploy("fixed", http_app("2", memory="1GiB"))
    load.assert_clean()
    assert (cluster.replicas("fixed")[0].node, cluster.replicas("idle")) == (node, [])

    other = fill_the_other_node()
    with Load(other.url, "/fixed") as load:
        node.drain()
    load.assert_clean()
    assert (cluster.replicas("fixed")[0].node, cluster.replicas("idle")) == (other, [])


def test_a_drain_on_a_full_gpu_goes_as_far_as_max_unavailable_until_it_is_forced(cluster):
    cluster.apply({"fixed": model(cluster, 8, replicas=3, max_unavailable=1)})
    with Load(cluster.nodes["n2"].url, "/fixed") as load:
        cluster.cli("drain", "n1")
        cluster.wait(lambda: len(cluster.app("fixed")["replicas"]) == 2, "one replica to stop")
        cluster.wait(lambda: "--force" in cluster.node.status()["message"], "the drain to stall")
    load.assert_clean()
    assert len(cluster.replicas("fixed")) == 2
    cluster.cli("drain", "n1", "--force", "--wait")
    assert (cluster.app("fixed")["state"], cluster.app("fixed")["replicas"]) == ("PENDING", {})
