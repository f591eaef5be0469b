"""What a replica's report says about its failures, in words for status and events."""

from collections.abc import Iterator

from towpath.wire.report import FailedCheck, Failure, ReplicaReport

FAILED_RUNS = 3
"""After this many failed runs in a row, a replica counts as one that cannot run."""


def recent_failure(report: ReplicaReport | None) -> Failure | None:
    """How the last run ended, unless the replica has been healthy for a minute since."""
    return report.failure if report and report.failures else None


def failed_start(report: ReplicaReport | None, runs: int) -> Failure | None:
    """The failure of a replica that is down, after `runs` failed runs or one `start_timeout`.

    An unhealthy replica is not down in this sense: its present run has started.
    """
    if report is None or report.phase not in ("starting", "backoff"):
        return None
    failure = recent_failure(report)
    return failure if failure and (report.failures >= runs or failure.timed_out) else None


def lasting_failure_in(report: ReplicaReport | None) -> Failure | None:
    """The failure of a replica that cannot start, or that starts and keeps dying."""
    if report and report.failures >= FAILED_RUNS:
        return report.failure
    return failed_start(report, FAILED_RUNS)


def describe_failure(failure: Failure, *, with_output: bool) -> str:
    """One line, which completes the words "the replica"."""
    line = f": {failure.error_line}" if with_output and failure.error_line else ""
    return failure.cause + line + (f"; {failure.remedy}" if failure.remedy else "")


def describe_check(check: FailedCheck) -> str:
    return f"{check.reason}; {check.remedy}" if check.remedy else check.reason


def why_not_ready(report: ReplicaReport, *, with_output: bool) -> str:
    """One line, which completes the words "the replica". Empty if there is nothing to say."""
    check, failure = report.failed_check, recent_failure(report)
    if report.phase == "unhealthy":
        return "fails its health check" + (f": {describe_check(check)}" if check else "")
    if report.waiting_for:
        return f"waits for {report.waiting_for}"
    # While a restarted replica does not listen yet, its last failure is more useful to show.
    if failure and not (check and check.listening):
        return describe_failure(failure, with_output=with_output)
    if check:
        return f"is not ready: {describe_check(check)}"
    return "is warming up" if report.warming_up else ""


def incidents(old: ReplicaReport | None, new: ReplicaReport) -> Iterator[tuple[str, str]]:
    """The action and reason of an event for each thing that went wrong between two reports."""
    failures, restarts = (old.failures, old.restarts) if old else (0, 0)
    if new.failure and new.failures > failures:
        yield "replica failed", f"it {describe_failure(new.failure, with_output=False)}"
    if new.restarts > restarts:
        yield "restart replica", f"its agent has started it again, for restart {new.restarts}"
    check = new.failed_check
    is_news = check != (old.failed_check if old else None)
    if check and check.listening and is_news and new.phase == "starting":
        yield "check failed", describe_check(check)
