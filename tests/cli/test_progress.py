"""When `--wait` ends, and how."""

import pytest

from towpath.cli.progress import Tracker, Verdict, app_verdicts, node_verdict, shutdown_verdict
from towpath.wire.status import Change, Status


def status(**fields):
    return Status(
        **{"cluster": "c", "state": "RUNNING", "time": 0, "apps": {}, "nodes": {}} | fields
    )


@pytest.mark.parametrize(
    ("action", "app", "verdict"),
    [
        ("rollout", {"settled": True}, "done"),
        ("rollout", {"state": "CANARY", "settled": True}, "done"),
        ("rollout", {}, "moving"),
        ("rollout", {"blocked": True}, "blocked"),
        ("rollout", {"settled": True, "revision": 1, "failed_revision": 2}, "failed"),
        ("rollout", {"settled": True, "revision": 3}, "failed"),
        ("rollout", None, "failed"),
        ("deleted", {"state": "DELETING", "settled": True}, "moving"),
        ("deleted", {"settled": True}, "failed"),
        ("deleted", None, "done"),
    ],
)
def test_a_change_is_done_only_when_it_is_what_is_served(action, app, verdict):
    apps = {} if app is None else {"a": {"state": "RUNNING", "replicas": {}, "revision": 2} | app}
    verdicts = app_verdicts(status(apps=apps), {"a": Change(action=action, revision=2)})
    assert verdicts["a"].kind == verdict


@pytest.mark.parametrize(
    ("goal", "state", "proxy", "verdict"),
    [
        ("DRAINED", "DRAINED", "DRAINED", "done"),
        ("DRAINED", "DRAINING", "DRAINED", "moving"),
        ("DRAINED", "ALIVE", "HEALTHY", "failed"),
        ("ALIVE", "ALIVE", "STARTING", "moving"),
        ("ALIVE", "ALIVE", "HEALTHY", "done"),
        ("ALIVE", "ALIVE", "DISABLED", "done"),
        ("ALIVE", "LOST", "HEALTHY", "blocked"),
        ("ALIVE", "DRAINING", "HEALTHY", "failed"),
    ],
)
def test_a_node_must_reach_its_goal(goal, state, proxy, verdict):
    proxy = {"state": proxy, "pid": None, "reloads": 0}
    node = {"state": state, "address": "127.0.0.1", "proxy": proxy, "settled": True}
    assert node_verdict(status(nodes={"n": node}), "n", goal).kind == verdict


def test_nothing_is_served_by_a_cluster_that_is_shut_down():
    apps = {"a": {"state": "STOPPED", "replicas": {}, "settled": True}}
    changes = {"a": Change(action="updated"), "b": Change(action="deleted")}
    verdicts = app_verdicts(status(state="SHUT_DOWN", apps=apps), changes)
    assert [verdict.kind for verdict in verdicts.values()] == ["failed", "done"]


def test_a_shutdown_that_was_called_off_is_not_a_success():
    assert shutdown_verdict(status(settled=True)).kind == "failed"
    assert shutdown_verdict(status(state="SHUT_DOWN", settled=True)).kind == "done"


def test_a_block_fails_the_wait_only_once_it_has_lasted():
    tracker, blocked = Tracker(), {"a": Verdict("blocked", "no room")}
    assert tracker.see(blocked, 0).failure is None
    assert tracker.see({"a": Verdict("moving", "starting")}, 9).failure is None
    assert tracker.see(blocked, 11).failure is None
    assert tracker.see(blocked, 20).failure is None
    assert tracker.see(blocked, 21).failure == "a cannot go on: no room"


def test_a_wait_without_news_says_once_how_long_it_may_take():
    tracker, slow = Tracker(), {"a": Verdict("moving", "HTTP 404", hint="it may take long")}
    told = [tracker.see(slow, now).new_lines for now in (0, 19, 20, 50)]
    assert told == [["a: HTTP 404"], [], ["a: it may take long"], []]


def test_progress_is_told_once_and_every_app_must_finish():
    tracker, first = Tracker(), {"a": Verdict("done", "2/2"), "b": Verdict("moving", "0/1")}
    assert tracker.see(first, 0).new_lines == ["a: 2/2", "b: 0/1"]
    again = tracker.see(first, 1)
    assert (again.new_lines, again.done) == ([], False)
    last = tracker.see(first | {"b": Verdict("done", "1/1")}, 2)
    assert (last.new_lines, last.done) == (["b: 1/1"], True)


@pytest.mark.parametrize("stamp", ["0.00.0{}5.237", "2026-01-02 10:00:0{},250"])
def test_the_same_crash_at_a_later_time_is_not_told_again(stamp):
    def told(at, error):
        text = f"exited with code 1: {stamp.format(at)} {error}"
        return len(tracker.see({"a": Verdict("moving", text)}, at).new_lines)

    tracker = Tracker()
    assert [told(1, "no file"), told(2, "no file"), told(3, "no memory")] == [1, 0, 1]


def test_a_traceback_is_shown_once_when_the_wait_fails():
    def crashed(output):
        return {"a": Verdict("blocked", f"exited with code 3; last output: {output}")}

    tracker = Tracker()
    assert tracker.see(crashed("Traceback\npid 1"), 0).new_lines == ["a: exited with code 3"]
    assert tracker.see(crashed("Traceback\npid 2"), 1).new_lines == []
    assert (
        tracker.see(crashed("no such file"), 2).new_lines[0].endswith("last output: no such file")
    )
    assert tracker.see(crashed("Traceback\npid 3"), 10).failure.endswith("Traceback\npid 3")
