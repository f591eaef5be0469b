"""Replicas die, proxies reload or drain, and routes move, while requests queue or upload."""

import signal

from tests.e2e.serving import later, release, results, running, send_through, statuses, wait_waiting
from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.waiting import PATIENCE_S, holds

NODES = 2


def test_a_killed_replica_fails_only_the_requests_that_ran_on_it(shared):
    shared.deploy("kill", http_app(replicas=2, max_ongoing_requests=2))
    victim, survivor = shared.replicas("kill")
    held = send_through(shared.nodes.values(), 4, "/kill?hold")
    shared.wait(lambda: running([victim, survivor]) == [2, 2], "both replicas to be full")
    queued = send_through(shared.nodes.values(), 40, "/kill")
    wait_waiting(shared, "kill", 40)

    victim.signal(signal.SIGKILL)

    # The kernel may close a dying process's connections before its port. The request that takes a
    # freed slot in that instant looks to the proxy like one that ran, so it is not sent again.
    assert [reply.status for reply in results(queued)].count(200) >= 40 - 2
    release([survivor])
    served = [not each.exception(PATIENCE_S) and each.result().status == 200 for each in held]
    assert served.count(True) == 2


def test_a_queue_reaches_replicas_that_start_after_a_reload(shared):
    shared.deploy("grow", http_app(max_ongoing_requests=1))
    (first,) = shared.replicas("grow")
    sent = send_through(shared.nodes.values(), 11, "/grow?hold")
    wait_waiting(shared, "grow", 10)
    for node in shared.nodes.values():
        node.reload()

    shared.scale("grow", 2)
    release(replica for replica in shared.replicas("grow") if replica.id != first.id)

    wait_waiting(shared, "grow", 0)
    assert running([first])[0] <= 2  # The new worker did not know of the first request.
    release([first])
    assert statuses(sent) == {200}


def test_a_drain_waits_for_a_request_whose_body_is_still_arriving(shared):
    shared.deploy("slow", http_app(balance="model"))
    with web.Connection(shared.node.url) as connection:
        connection.raw.request("POST", "/slow", b"{", {"content-length": "2"})
        wait_waiting(shared, "slow", 1)
        shared.node.drain(wait=False)
        shared.wait(lambda: shared.node.get("/-/healthz").status == 503, "the proxy to drain")
        holds(lambda: shared.node.haproxy(), "the proxy runs", for_s=4)
        connection.raw.send(b"}")
        assert connection.raw.getresponse().status == 200
    shared.node.wait_drained()


def test_a_hundred_apps_swap_routes_in_one_apply(shared):
    app = {"targets": [shared.serve("swapped")]}
    shared.apply({f"s{n}": app | {"route": f"/r{n}"} for n in range(100)})
    done = later(shared.apply, {f"s{n}": app | {"route": f"/r{n ^ 1}"} for n in range(100)})

    def paths():
        with web.Connection(shared.node.url) as connection:
            seen = set()
            while not seen or not done.done():
                seen |= {connection.request("POST", f"/r{n}/x").json["path"] for n in range(100)}
            return seen

    assert results([later(paths) for _ in range(3)]) == [{"/x"}] * 3
    assert shared.node.get("/-/routes").json["/r0"] == "s1"
