"""A dead or frozen replica costs only the requests that were on it."""

import signal
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.disruptions import assert_no_post_ran_twice, shunned, starts
from tests.harness.apps import http_app
from tests.harness.processes import alive
from tests.harness.traffic.load import Load

LOST = [502, None]
"""When a reused connection to a replica closes, HAProxy closes the client's kept one too."""


def test_killing_one_of_three_fails_only_the_posts_on_it_and_none_runs_twice(cluster):
    cluster.start(nodes=3)
    cluster.deploy("chat", http_app(replicas=3))
    node, replicas = cluster.node, cluster.replicas("chat")
    victim = replicas[0]
    with Load(cluster.urls, "/chat?delay=0.02", workers=8) as load, ThreadPoolExecutor(24) as pool:
        held = {}
        for method in ("GET", "POST"):
            before = victim.stats()["holding"]
            while victim.stats()["holding"] == before:
                assert len(held) < 24
                name = f"held-{len(held)}"
                options = {"headers": {"x-request-id": name}}
                held[name] = method, pool.submit(node.request, method, "/chat?hold", **options)
                cluster.wait(lambda: sum(r.stats()["holding"] for r in replicas) == len(held))
        victim.signal(signal.SIGKILL)
        after = load.more(40)
        cluster.wait(lambda: starts(cluster, victim) == 2, "the replica to be restarted")
        for replica in replicas:
            replica.set(holding=False)
        cluster.wait(lambda: any(o.replica == victim.id for o in load.more()), "its return")

    ran_on = {entry["id"]: entry["replica"] for entry in cluster.journal("post")}
    for name, (method, future) in held.items():
        lost = method == "POST" and ran_on[name] == victim.id
        assert (None if future.exception() else future.result().status) in (LOST if lost else [200])
    for failure in load.failures:
        # One that was on its way to the replica as it died is in no journal.
        assert failure.method == "POST" and failure.status in LOST
        assert ran_on.get(failure.id, victim.id) == victim.id
    assert len(load.failures) <= 4, "each of the four POST workers had one request in flight"
    assert not [outcome for outcome in after[8:] if outcome.error]
    assert_no_post_ran_twice(cluster)


def test_a_frozen_replica_gets_no_request_and_is_replaced_only_after_unhealthy_after(cluster):
    cluster.start(nodes=2, health_timeout=1.5)
    cluster.deploy("chat", http_app(replicas=2, unhealthy_after="10m"))
    nodes, (frozen, _) = cluster.nodes.values(), cluster.replicas("chat")
    frozen.signal(signal.SIGSTOP)
    cluster.wait(lambda: frozen.id not in cluster.targets("chat"), "it to leave the targets")
    shunned(cluster, nodes, "/chat", frozen)
    with Load(cluster.urls, "/chat") as load:
        load.more(40)
        assert alive(frozen.pid)
        assert cluster.app("chat")["replicas"][frozen.id]["state"] == "UNHEALTHY"
        cluster.put("chat", http_app(replicas=2, unhealthy_after="1s"))
        cluster.wait(lambda: not alive(frozen.pid), "the frozen process to be ended")
        cluster.wait(lambda: len(cluster.targets("chat")) == 2, "its replacement")
    load.assert_clean()


def test_every_proxy_avoids_a_frozen_replica_without_a_controller_and_takes_it_back(cluster):
    cluster.start(nodes=2, health_timeout=1.5)
    cluster.deploy("chat", http_app(replicas=2, unhealthy_after="10m"))
    nodes, (frozen, _) = cluster.nodes.values(), cluster.replicas("chat")
    cluster.controller.kill()
    frozen.signal(signal.SIGSTOP)
    shunned(cluster, nodes, "/chat", frozen)
    with Load(cluster.urls, "/chat") as load:
        load.more(40)
        frozen.signal(signal.SIGCONT)
        for node in nodes:
            cluster.wait(lambda n=node: n.get("/chat").headers["x-replica"] == frozen.id)
    load.assert_clean()
    assert starts(cluster, frozen) == 1
