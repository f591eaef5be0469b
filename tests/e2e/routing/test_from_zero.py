"""An idle app stops, and its next request is held until it has started again."""

import asyncio
import random
import time
import zlib
from concurrent import futures

from grpc import StatusCode

from tests.e2e.serving import (
    channel,
    deploy_asleep,
    flood,
    later,
    release,
    results,
    running,
    send_through,
    statuses,
    unary,
    unfinished,
    wait_idle,
    wait_waiting,
)
from tests.harness.apps import REPLICA, behind_gate, grpc_app, http_app
from tests.harness.waiting import holds

IDLE_AFTER_S = 0.5
SLEEPY = {"min": 0, "max": 1, "idle_after": IDLE_AFTER_S}
COLD = {"min": 0, "max": 1}
NODES = 2


def gated(cluster, closed: str, apps: dict, **once_asleep):
    """Put apps to sleep. Until the returned file exists, each start runs `closed` over and over."""
    gate = cluster.directory / f"gate-{time.monotonic_ns()}"
    gate.touch()
    command = behind_gate(REPLICA, gate, closed)
    specs = {name: http_app(command=command, replicas=COLD, **own) for name, own in apps.items()}
    deploy_asleep(cluster, specs, **once_asleep)
    gate.unlink()
    return gate


def test_cold_starts_are_all_served_even_as_the_last_replica_stops(shared):
    apps = {
        f"app{n}": http_app(replicas=SLEEPY, max_ongoing_requests=n % 2 or None) for n in range(4)
    }
    deploy_asleep(shared, apps)
    nodes = list(shared.nodes.values())

    def cycle(name):
        chance, replies = random.Random(name), []
        while len({reply.headers["x-replica"] for reply in replies}) < 5 and len(replies) < 40:
            replies.append(chance.choice(nodes).post(f"/{name}", body=b"x"))
            assert replies[-1].status == 200, replies[-1]
            if len(replies) % 3 == 0:
                wait_idle(shared, name)
            elif len(replies) % 3 == 1:
                # A long-poll, so that the request races the proxies' own news of the stop.
                feed = shared.watch(f"TARGET_GROUPS/{name}")
                while "value" not in feed or feed["value"][f"{name}/http"]["targets"]:
                    feed = shared.watch(f"TARGET_GROUPS/{name}", feed["cursor"])
            else:
                time.sleep(IDLE_AFTER_S * chance.uniform(0.8, 2))
        return len(replies)

    sent = sum(results([later(cycle, name) for name in apps]))
    assert len(shared.journal("start")) >= 20
    assert len(shared.journal("post")) == sent


def test_a_large_post_and_a_grpc_call_wake_an_app_from_any_node(shared):
    body = random.Random(0).randbytes(4 * 2**20)
    both = grpc_app(replicas=SLEEPY, protocols=["http", "grpc"], max_ongoing_requests=2)
    shared.apply({"web": http_app(replicas=SLEEPY), "rpc": both})
    for node in shared.nodes.values():
        wait_idle(shared, "web", "rpc")
        with channel(node.grpc_address) as entry:
            call = unary(entry, body, application="rpc")
            echo = node.post("/web", body=body).json
            assert (echo["body_size"], echo["body_crc"]) == (len(body), zlib.crc32(body))
            assert call.result() == body
    assert len(shared.journal("start")) == 2 + 4


def test_a_thousand_held_requests_are_served_and_abandoned_ones_are_not(shared):
    gate = gated(shared, "sleep 0.05", {"many": {}})
    gone = [unfinished(node, "/many") for node in shared.nodes.values()]
    wait_waiting(shared, "many", 2)
    for connection in gone:
        connection.close()
    answers = later(asyncio.run, flood(shared.urls, 1000, "/many"))
    shared.wait(lambda: shared.app("many")["waiting"] >= 1000, "all to be held")
    gate.touch()
    [answers] = results([answers])
    assert answers == {(200, shared.replicas("many")[0].id): 1000}
    assert len(shared.journal("post")) == 1000


def test_one_long_request_keeps_an_app_awake(shared):
    deploy_asleep(shared, {"long": http_app(replicas=SLEEPY)})
    held = send_through([shared.node], 1, "/long?hold")
    replicas = shared.wait(lambda: shared.replicas("long"), "it to wake")
    shared.wait(lambda: running(replicas) == [1], "the request to run")
    holds(lambda: shared.replicas("long") == replicas, "it is awake", for_s=4 * IDLE_AFTER_S)
    release(replicas)
    assert statuses(held) == {200}
    wait_idle(shared, "long")


def test_an_app_that_cannot_start_gives_a_503_with_the_cause_and_not_its_output(shared):
    apps = {
        "exits": {"command": "echo private-words; exit 7", "protocols": ["http", "grpc"]},
        "absent": {"command": ["/private-words/server"], "max_ongoing_requests": 1},
        "hangs": {"command": "echo private-words; sleep 600", "start_timeout": 2},
    }
    for name, spec in apps.items():
        shared.put(name, spec | {"replicas": COLD})
    for node in shared.nodes.values():
        shared.wait(lambda node=node: len(node.get("/-/routes").json) == len(apps), "the routes")
    sent = {name: send_through(shared.nodes.values(), 2, f"/{name}") for name in apps}
    with channel(shared.node.grpc_address) as entry:
        call = unary(entry, application="exits")
        assert call.code() == StatusCode.UNAVAILABLE
        assert "code 7" in call.details()
    for name, cause in {
        "exits": "code 7",
        "absent": "cannot find its command",
        "hangs": "not ready in 2s",
    }.items():
        for reply in results(sent[name]):
            assert reply.status == 503
            assert cause in reply.text
            assert "private-words" not in reply.text

    shared.deploy("exits", http_app(replicas=COLD))
    assert shared.node.post("/exits").status == 200


def test_an_app_that_broke_in_its_sleep_refuses_held_requests_and_recovers(shared):
    apps = {"free": {}, "limited": {"max_ongoing_requests": 1}}
    gate = gated(shared, "echo private-words; exit 7", apps)
    sent = [later(node.post, f"/{name}") for node in shared.nodes.values() for name in apps]
    for reply in results(sent):
        assert (reply.status, "code 7" in reply.text) == (503, True), reply
        assert "private-words" not in reply.text
    gate.touch()
    for name in apps:
        shared.wait(lambda name=name: shared.node.post(f"/{name}").status == 200, name)


def test_the_request_that_wakes_an_app_outlasts_its_start_and_hears_why_it_failed(shared):
    apps = {"free": {}, "limited": {"max_ongoing_requests": 1}}
    gated(shared, "sleep 0.05", apps, start_timeout=1)
    sent = [later(node.post, f"/{name}") for node in shared.nodes.values() for name in apps]
    for reply in results(sent):
        assert (reply.status, "not ready in 1s" in reply.text) == (503, True), reply


def test_a_start_may_take_longer_than_every_other_timeout(cluster):
    timeouts = ("queue", "request", "header", "keep_alive", "connect")
    cluster.start(nodes=2, **{f"{name}_timeout": 1.5 for name in timeouts})
    gate = gated(cluster, "sleep 0.05", {"free": {}, "limited": {"max_ongoing_requests": 2}})
    sent = [later(n.post, f"/{app}") for n in cluster.nodes.values() for app in ("free", "limited")]
    done, _ = futures.wait(sent, timeout=4, return_when=futures.FIRST_COMPLETED)
    assert results(done) == []
    gate.touch()
    assert statuses(sent) == {200}
