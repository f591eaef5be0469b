"""Refused clients count as waiting requests."""

from towpath.agent.limits.waiting_clients import GONE_AFTER_S
from towpath.agent.proxy.traffic import Traffic


def waiting(traffic):
    return {app: counts.waiting for app, counts in traffic.take().items()}


def test_a_chooser_counts_once_until_it_is_served_or_falls_silent():
    traffic = Traffic()
    for chooser, app, now in [("a", "chat", 0), ("b", "chat", 0), ("a", "chat", 1), ("c", "x", 1)]:
        traffic.waiting_clients.refused(chooser, app, now)
    assert waiting(traffic) == {"chat": 2, "x": 1}
    traffic.waiting_clients.served("c")
    traffic.waiting_clients.expire(GONE_AFTER_S)
    assert waiting(traffic) == {"chat": 1}
    traffic.waiting_clients.expire(1 + GONE_AFTER_S)
    assert waiting(traffic) == {}
