"""A failure counts only while it says something about the replica's present run."""

import pytest

from towpath.controller.nodes.failures import failed_start, lasting_failure_in, why_not_ready
from towpath.wire.report import Failure, ReplicaReport

TIMEOUT = Failure(cause="was not ready in 10m", timed_out=True)


def report(phase, failures):
    """An agent of the first release keeps the failure, and its `timed_out`, for good."""
    return ReplicaReport(
        app="a", revision=1, ports={}, phase=phase, failures=failures, failure=TIMEOUT
    )


@pytest.mark.parametrize("phase", ["starting", "backoff"])
def test_one_start_timeout_is_a_failed_start(phase):
    assert failed_start(report(phase, 1), runs=2) == lasting_failure_in(report(phase, 1)) == TIMEOUT


@pytest.mark.parametrize(
    ("phase", "failures"), [("unhealthy", 2), ("unhealthy", 0), ("healthy", 1), ("starting", 0)]
)
def test_it_is_over_once_the_replica_has_started(phase, failures):
    later = report(phase, failures)
    assert failed_start(later, runs=2) is lasting_failure_in(later) is None
    assert phase == "healthy" or "10m" not in why_not_ready(later, with_output=True)
