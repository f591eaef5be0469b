"""A real controller and agent on a fake GPU: status, doctor, and sleep across restarts."""

from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest

from tests.harness.gpus import GIB, SLEEP, FakeGpus
from towpath.agent.link import state_file

ON_DEMAND = {"replicas": {"min": 0, "max": 1}, "min_uptime": 0}


def test_a_late_driver_is_found_and_status_shows_declared_against_measured(cluster):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
    gpus.set(error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    node = cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")
    assert "Driver Not Loaded" in node.status()["message"]
    doctor = cluster.cli("doctor", check=False)
    assert doctor.returncode == 1
    assert "n1: gpus: The GPU driver cannot be queried (Driver Not Loaded)" in doctor.stdout

    cluster.put("greedy", gpus.app(4 * GIB, env={"SIZE": 6 * GIB}))
    gpus.foreign("0", GIB)
    gpus.set(error=None)
    cluster.settle()
    cluster.deploy("honest", gpus.app(2 * GIB))
    (greedy,), (honest,) = cluster.replicas("greedy"), cluster.replicas("honest")
    cluster.wait(lambda: node.status()["devices"]["0"]["used"] == 9 * GIB, "a measurement")

    assert (node.status()["message"], cluster.app("honest")["warnings"]) == ("", [])
    lines = [" ".join(line.split()) for line in cluster.cli("status").stdout.splitlines()]
    assert lines[-3:] == [
        "NODE GPU NAME MEMORY USED BY OTHERS REPLICA DECLARED MEASURED",
        f"n1 0 Fake GPU 24GiB 9GiB 1GiB {greedy.id} 4GiB 6GiB",
        f"n1 0 - - - - {honest.id} 2GiB 2GiB",
    ]
    assert (
        f"greedy: replica {greedy.id} uses 6GiB on GPU 0 of node n1, more than the 4GiB that it "
        "declared; raise gpu_memory, or limit the server"
    ) in lines


def test_a_lost_gpu_loses_its_replica_and_gets_no_other_also_after_a_restart(cluster):
    gpus = FakeGpus(cluster.directory / "gpus", dict.fromkeys("012", 24 * GIB))
    node = cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")

    def devices_of(app):
        return [each["gpus"] for each in cluster.app(app)["replicas"].values()]

    cluster.deploy("a", gpus.app(20 * GIB))
    assert devices_of("a") == [["0"]]
    gpus.set(device_errors={"0": pynvml.NVML_ERROR_GPU_IS_LOST})
    cluster.wait(lambda: devices_of("a") == [["1"]], "a to leave the lost GPU")
    cluster.wait(
        lambda: "cannot reach GPU 0 (GPU is lost)" in node.status()["message"], "the cause"
    )

    node.restart(kill=True)
    node.wait_ready()
    cluster.deploy("b", gpus.app(20 * GIB))
    assert [node.get(f"/{app}").status for app in "ab"] == [200, 200]
    visible = [entry["visible"] for entry in gpus.journal("start")]
    assert visible == ["0", "GPU-fake-1", "GPU-fake-2"]


def test_a_replica_on_two_gpus_gets_no_mig_instances(cluster):
    sizes = {"0": {"MIG-a": 10 * GIB, "MIG-b": 10 * GIB}, "1": 24 * GIB, "2": 24 * GIB}
    gpus = FakeGpus(cluster.directory / "gpus", sizes)
    cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")
    pair = gpus.app(GIB, gpu_memory=0, gpus=2)
    cluster.deploy("a", pair)
    cluster.put("b", pair)
    cluster.wait(lambda: "cannot span MIG instances" in cluster.app("b")["message"], "b to wait")
    cluster.deploy("c", gpus.app(GIB, gpu_memory=0, gpus=1))
    assert [entry["visible"] for entry in gpus.journal("start")] == ["1,2", "MIG-a"]


def test_sleepers_swap_through_restarts_of_both_daemons_and_none_returns_after_a_reboot(cluster):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
    node = cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")
    sleep = SLEEP | {"gpu_memory": GIB, "request": {"request": "POST /sleep", "json": {}}}
    spec = gpus.app(20 * GIB, sleep=sleep, env={"ASLEEP_SIZE": GIB}, min_healthy=0, **ON_DEMAND)
    cluster.apply({"a": spec, "b": spec})

    def swap_twice():
        replies = [node.get(f"/{app}") for app in "abab"]
        assert [reply.status for reply in replies] == [200] * 4
        assert len(cluster.replicas("a", "SLEEPING")) == 1
        return [reply.json["pid"] for reply in replies]

    pids = swap_twice()
    assert pids[:2] == pids[2:]
    assert gpus.journal("sleep")[0]["body"] == "{}"  # SGLang refuses a request with no body.
    node.restart(kill=True)
    cluster.controller.restart(kill=True)
    node.wait_ready()
    assert swap_twice() == pids
    assert cluster.app("a")["warnings"] == []

    def last_swap_is_saved():
        saved = state_file.load(node.state_dir / "agent.json")
        return saved.assignment.sleep == [asleep.id] and saved.groups["b/http"]["targets"]

    (asleep,) = cluster.replicas("a", "SLEEPING")
    cluster.wait(last_swap_is_saved, "the agent to save the last swap")
    cluster.controller.kill()
    node.power_off()
    starts = len(gpus.journal("start"))
    node.start()
    cluster.wait(lambda: node.get("/b").status == 200, "b to serve without a controller")
    assert [entry["app"] for entry in gpus.journal("start")[starts:]] == ["b"]
    cluster.controller.start()
    assert node.get("/a").status == 200
    assert not gpus.journal("out of memory", "request while asleep")


@pytest.mark.parametrize(
    ("fault", "cause"), [("fail", " (request 1: HTTP 500)"), ("hang", " in 2s")]
)
def test_a_request_stays_held_through_a_failed_or_slow_sleep_and_wake(cluster, fault, cause):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
    node = cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")
    gpus.set(release_s=0.3)
    sleep = SLEEP | {"timeout": "2s"}
    cluster.apply(
        {
            name: gpus.app(20 * GIB, sleep=sleep, env={hook: fault}, min_healthy=0, **ON_DEMAND)
            for name, hook in (("a", "SLEEP"), ("b", "WAKE"))
        }
    )
    assert [node.get(f"/{app}").status for app in "babab"] == [200] * 5
    failed = {(entry["app"], entry["event"]) for entry in gpus.journal("sleep", "wake")}
    assert failed >= {("a", "sleep"), ("b", "wake")}
    reasons = " ".join(event["reason"] for event in cluster.events())
    assert f"did not fall asleep{cause}" in reasons
    assert f"did not wake{cause}" in reasons
    assert not gpus.journal("out of memory", "request while asleep")


@pytest.mark.parametrize("fields", [{}, {"sleep": SLEEP}], ids=["start", "wake"])
def test_a_model_moves_on_if_another_program_takes_the_memory_that_it_waits_for(cluster, fields):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB, "1": 24 * GIB})
    node = cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")
    spec = gpus.app(20 * GIB, **ON_DEMAND, **fields)
    cluster.put("a", spec | {"replicas": {"min": 0, "max": 1, "idle_after": "1s"}})
    cluster.wait(lambda: cluster.app("a")["state"] == "IDLE", "a to fall idle")
    cluster.deploy("a", spec)
    # This start has the turn on GPU 0, which keeps a waiting there until the memory has gone.
    cluster.put("slow", gpus.app(GIB, env={"START_S": 3600}))
    cluster.wait(lambda: gpus.journal("start")[1:], "slow to start")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(node.get, "/a")
        cluster.wait(lambda: "its turn on GPU 0" in cluster.app("a")["message"], "a to wait")
        gpus.foreign("0", 10 * GIB)
        cluster.delete("slow")
        assert held.result().status == 200
    assert [each["gpus"] for each in cluster.app("a")["replicas"].values()] == [["1"]]
    assert not gpus.journal("out of memory")
