"""Autoscaling, and placement by GPUs, CPUs and memory. No test needs a real GPU."""

from collections import Counter

import pytest

from tests.e2e.serving import release, running, send_through, statuses, wait_waiting
from tests.harness.apps import http_app
from tests.harness.processes import alive
from tests.harness.waiting import holds

NODES = [
    {"gpus": ["0", "1", "2"], "cpus": 4, "memory": "8GiB"},
    {"gpus": [], "cpus": 1, "memory": "2GiB"},
]


def scaled(low, high, *, target=1, down_after=1, **fields):
    replicas = {"min": low, "max": high, "target_ongoing_requests": target}
    return http_app(replicas=replicas | {"scale_down_after": down_after}, **fields)


def wait_replicas(cluster, name, count):
    def reached():
        replicas = cluster.replicas(name, None)
        return [replica.state for replica in replicas] == ["RUNNING"] * count and replicas

    return cluster.wait(reached, f"{count} replicas of {name}")


def devices(replica) -> str | None:
    return replica.get("/env").json["env"].get("CUDA_VISIBLE_DEVICES")


def wait_short_of(cluster, name, resource):
    def explained():
        app = cluster.app(name)
        return app["blocked"] and resource in app["message"].lower()

    cluster.wait(explained, f"status to say that {name} is short of {resource}")


def test_running_and_waiting_requests_scale_an_app_up_to_max_and_back_to_min(shared):
    shared.deploy("chat", scaled(1, 4, target=2, max_ongoing_requests=1))
    sent = send_through(shared.nodes.values(), 6, "/chat?hold")
    wait_replicas(shared, "chat", 3)
    wait_waiting(shared, "chat", 3)
    sent += send_through(shared.nodes.values(), 20, "/chat?hold")
    replicas = wait_replicas(shared, "chat", 4)
    wait_waiting(shared, "chat", 22)
    release(replicas)
    assert statuses(sent) == {200}
    wait_replicas(shared, "chat", 1)
    assert len(shared.journal("start")) == 4


def test_slow_starts_cause_no_runaway_and_a_lull_stops_nothing(shared):
    shared.deploy("chat", scaled(1, 10, down_after=60, env={"START_DELAY": "1.5"}))
    sent = send_through(shared.nodes.values(), 3, "/chat?hold")
    replicas = wait_replicas(shared, "chat", 3)
    release(replicas)
    assert statuses(sent) == {200}
    holds(lambda: shared.replicas("chat", None) == replicas, "the same three run", for_s=1.5)


def test_scaling_down_stops_idle_replicas_and_spares_the_busy_one(shared):
    shared.deploy("chat", scaled(3, 3, target=4))
    replicas = shared.replicas("chat")
    held = send_through([shared.node], 1, "/chat?hold")
    [busy] = shared.wait(lambda: [r for r in replicas if running([r]) == [1]], "it to run")
    shared.wait(lambda: shared.app("chat")["running"] == 1, "the controller to hear of it")
    shared.put("chat", scaled(1, 3, target=4))
    assert wait_replicas(shared, "chat", 1) == [busy]
    release([busy])
    assert statuses(held) == {200}


def test_missing_figures_scale_nothing_down(shared):
    shared.deploy("chat", scaled(1, 3, cpus=1.1))  # All on n1.
    entry = shared.nodes["n2"]
    sent = send_through([entry], 3, "/chat?hold")
    replicas = wait_replicas(shared, "chat", 3)
    entry.pause()
    try:
        holds(lambda: shared.replicas("chat") == replicas, "all three run", for_s=4)
    finally:
        entry.resume()
    release(replicas)
    assert statuses(sent) == {200}


def test_whole_gpus_are_a_replicas_own_and_halves_share_one(shared):
    shared.apply({"whole": http_app(gpus=2), "halves": http_app(gpus=0.5, replicas=2)})
    [whole], halves = shared.replicas("whole"), shared.replicas("halves")
    [halved] = {devices(replica) for replica in halves}
    assert sorted([*devices(whole).split(","), halved]) == ["0", "1", "2"]
    assert {replica.node.name for replica in [whole, *halves]} == {"n1"}

    shared.put("more", http_app(gpus=0.25))
    wait_short_of(shared, "more", "gpu")
    assert not shared.replicas("more", None)
    shared.scale("halves", 1)
    shared.settle("more")
    assert devices(shared.replicas("more")[0]) == halved


def test_a_gpu_is_handed_on_only_after_the_last_process_has_exited(shared):
    # The command dies at SIGTERM, and leaves a child that only SIGKILL ends.
    child = shared.directory / "child.pid"
    spec = http_app(gpus=3, stop_timeout=2)
    line = '(trap "" TERM; exec sleep 600) & echo $! > "$0"; exec "$@"'
    shared.deploy("old", spec | {"command": ["sh", "-c", line, str(child), *spec["command"]]})
    pid = int(child.read_text())
    shared.put("new", http_app(gpus=3))
    wait_short_of(shared, "new", "gpu")
    shared.call("DELETE", "/v1/apps/old")
    shared.wait(lambda: shared.replicas("new", None), "the new replica to be placed")
    assert not alive(pid)
    shared.settle("new")
    assert devices(shared.replicas("new")[0]) == "0,1,2"


@pytest.mark.parametrize(("asks", "short"), [({"cpus": 1}, "cpu"), ({"memory": "2GiB"}, "memory")])
def test_what_does_not_fit_waits_and_status_says_what_is_short(shared, asks, short):
    shared.put("chat", http_app(replicas=6, **asks))
    replicas = wait_replicas(shared, "chat", 5)
    assert Counter(replica.node.name for replica in replicas) == {"n1": 4, "n2": 1}
    wait_short_of(shared, "chat", short)
    shared.wait(lambda: shared.node.get("/chat").status == 200, "the proxy to have the replicas")
