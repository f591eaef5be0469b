"""Reasons for a restart, and delays, on a fake clock."""

from towpath.agent.probes.health import Health, restart_delay_s
from towpath.spec.run import RunSpec
from towpath.wire.assignment import ReplicaOrder

ORDER = ReplicaOrder(app="a", revision=1, run=RunSpec(command="x"), ports={"http": 1})


def test_restart_delays_grow_up_to_a_cap():
    delays = [restart_delay_s(failures) for failures in (1, 2, 3, 8, 9, 10**6)]
    assert delays == [0.2, 0.4, 0.8, 25.6, 30, 30]


def test_one_failed_check_is_forgiven():
    health = Health("healthy", 0)
    for now_s in range(0, 100, 2):
        health.failed_check(now_s, "HTTP 500", True)
        assert (health.phase, health.restart_reason(now_s, ORDER)) == ("healthy", None)
        health.passed_check(now_s + 1)
    assert not health.stable(100)
    assert health.stable(159)


def test_unhealthy_time_counts_from_the_first_failed_check():
    health = Health("healthy", 0)
    health.failed_check(100, "HTTP 500", True)
    health.failed_check(101, "HTTP 503", True)
    assert (health.phase, health.restart_reason(129, ORDER)) == ("unhealthy", None)
    assert health.restart_reason(130, ORDER).cause == "failed its checks for 30s (HTTP 503)"


def test_slow_start_gets_all_of_its_timeout():
    health = Health("starting", 0)
    for now_s in range(600):
        health.failed_check(now_s, "HTTP 503", True)
        assert (health.phase, health.restart_reason(now_s, ORDER)) == ("starting", None)
    assert health.restart_reason(600, ORDER).timed_out
