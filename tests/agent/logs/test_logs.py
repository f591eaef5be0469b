"""Bounded logs, and pages of them."""

import errno
import itertools
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.agent.bench import SERVER, eventually
from towpath.agent.logs.mask import Mask
from towpath.agent.logs.node_logs import KEPT_FOR_S, KEPT_PER_APP, MAX_PAGE_BYTES, NodeLogs
from towpath.agent.logs.replica_log import MAX_LINE_BYTES, ReplicaLog
from towpath.system import logfile
from towpath.wire.report import LogQuery


def append(output, data):
    output.path.parent.mkdir(parents=True, exist_ok=True)
    with output.path.open("ab") as file:
        file.write(data)


async def test_a_log_stays_bounded_while_no_agent_runs(bench, tmp_path):
    flood = f"yes {'x' * 99} | head -c 50000000; echo last; touch done"
    script = f"(until [ -e go ]; do sleep 0.02; done; {flood}) & exec {SERVER}"
    report = await bench.serve(script, cwd=str(tmp_path))
    await bench.replicas.close()
    (tmp_path / "go").touch()
    await eventually((tmp_path / "done").exists)
    size = sum(path.stat().st_size for path in (bench.directory / "logs/chat").glob("*.log*"))
    assert size <= 2 * bench.settings.log_file_size + 256
    await bench.open()
    bench.assign()
    await eventually(lambda: bench.lines(tail=2) == ["x" * 99, "last"])
    assert bench.report() == report


async def test_a_follower_gets_each_line_once_across_rotations(bench, tmp_path):
    bench.settings = bench.settings.model_copy(update={"log_file_size": 4096})
    os.mkfifo(tmp_path / "ask")
    ask = os.open(tmp_path / "ask", os.O_RDWR)
    bench.run("while read n; do seq $n $((n + 59)); done <ask", cwd=str(tmp_path))
    query, got = LogQuery(tail=10_000), []

    def read():
        nonlocal query
        page = bench.replicas.logs("chat", query)
        query = LogQuery(tail=10_000, cursor=page.cursor)
        got.extend(page.lines)
        return len(got)

    began = time.time()
    for first in range(0, 3000, 60):
        os.write(ask, b"%d\n" % first)
        await eventually(lambda first=first: read() >= first + 60)
    os.close(ask)
    assert [line.text for line in got] == list(map(str, range(3000)))
    assert began <= got[0].time < got[-1].time <= time.time()


@pytest.mark.parametrize("out_of_descriptors", [False, True])
async def test_a_replica_outlives_its_keeper_and_is_logged_again(
    bench, tmp_path, monkeypatch, out_of_descriptors
):
    def fail_once(log):
        monkeypatch.setattr(ReplicaLog, "is_pumped", is_pumped)
        raise OSError(errno.EMFILE, "Too many open files")

    flood = "seq 100000; touch done"  # That is more than a pipe holds.
    script = f"(until [ -e go ]; do sleep 0.02; done; {flood}) & exec {SERVER}"
    report = await bench.serve(script, cwd=str(tmp_path))
    if out_of_descriptors:
        is_pumped = ReplicaLog.is_pumped
        monkeypatch.setattr(ReplicaLog, "is_pumped", property(fail_once))
        await eventually(lambda: ReplicaLog.is_pumped is is_pumped)
    psutil.Process(report.pid).parent().kill()
    (tmp_path / "go").touch()
    await eventually(lambda: bench.lines(tail=1) == ["100000"])
    assert bench.report() == report


async def test_logs_of_stopped_replicas_are_kept_for_a_while(bench):
    names = [f"r{number}" for number in range(KEPT_PER_APP + 2)]
    for name in names:
        bench.run("echo $TOWPATH_REPLICA; sleep 600", name=name)
        await eventually(lambda name=name: name in bench.lines())
        await bench.stop(name)
    await bench.reopen()
    page = bench.replicas.logs("chat", LogQuery())
    assert list(page.cursor) == names[2:]
    assert (page.lines[0].node, page.lines[0].replica, page.lines[0].text) == ("n1", "r2", "r2")


def test_old_logs_go_but_not_those_of_running_replicas(tmp_path):
    logs = NodeLogs(tmp_path, "n1")
    running, stopped = logs.open("a", "r1"), ReplicaLog(tmp_path / "b/r2.log")
    for output in (running, stopped):
        append(output, b"line\n")
        long_ago = output.path.stat().st_mtime - KEPT_FOR_S - 1
        os.utime(output.path, (long_ago, long_ago))
    logs.prune()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "a", running.path]


@pytest.mark.parametrize("app", ["..", "../logs/a", "*", "", "\0", "other"])
def test_app_name_is_no_path(tmp_path, app):
    logs = NodeLogs(tmp_path / "logs", "n1")
    append(logs.open("a", "r1"), b"line\n")
    (tmp_path / "agent.log").write_text("line\n")
    assert logs.page(app, LogQuery()).lines == []


def test_page_is_bounded(tmp_path):
    logs = NodeLogs(tmp_path, "n1")
    for number in range(4):
        append(logs.open("a", f"r{number}"), (b"x" * 999 + b"\n") * 2000)
    page = logs.page("a", LogQuery(tail=10_000))
    assert {line.text for line in page.lines} == {"x" * 999}
    assert sum(len(line.text) for line in page.lines) <= MAX_PAGE_BYTES
    assert logs.page("a", LogQuery(cursor=page.cursor)).lines == []


def page(output, cursor, tail, limit):
    lines, cursor = output.page(cursor, tail, limit)
    return [line.text for line in lines], cursor


def test_odd_output_is_still_lines(tmp_path):
    output = ReplicaLog(tmp_path / "r.log")
    append(output, b"\xff\xfe\n10%\r20%\r\n" + b"x" * 20_000 + b"\nhalf")
    lines, cursor = page(output, "not a cursor", 10, 2**16)
    assert lines == ["\ufffd\ufffd", "10%", "20%", "x" * MAX_LINE_BYTES + "…"]
    append(output, b" done\r")
    lines, cursor = page(output, cursor, 10, 2**16)
    append(output, b"\nnext\n")
    assert lines + page(output, cursor, 10, 2**16)[0] == ["half done", "next"]


def test_reader_that_fell_behind_resumes_at_the_oldest_line(tmp_path):
    output = ReplicaLog(tmp_path / "r.log")
    append(output, b"seen\n")
    cursor = output.end()
    output.path.rename(tmp_path / "rotated away")
    append(output, b"older\n")
    output.path.rename(logfile.rotated(output.path))
    append(output, b"newer\n")
    assert page(output, cursor, 0, 1000)[0] == ["older", "newer"]


def test_secret_is_hidden_wherever_a_read_or_a_rotation_cuts_it(tmp_path):
    text = b"aaaaaaa SECRETKEY bbb\n"
    for cut in range(1, 22):
        output = ReplicaLog(tmp_path / f"{cut}.log")
        output.mask = Mask(["SECRETKEY"])
        cursor = output.end()
        logfile.rotated(output.path).write_bytes(text[:cut])
        append(output, text[cut:])
        shown = output.tail(cursor, 5, cut) + "".join(page(output, None, 5, cut)[0])
        assert shown and set(shown) <= set("ab* ")


def test_a_secret_that_the_keeper_writes_late_is_scrubbed_too(tmp_path, monkeypatch):
    def is_pumped(log):
        if (seconds := next(clock)) == 10:
            append(log, b"late SECRETKEY\n")
        return seconds < 10

    clock, output = itertools.count(), ReplicaLog(tmp_path / "r1.log")
    output.mask = Mask(["SECRETKEY"])
    monkeypatch.setattr(ReplicaLog, "is_pumped", property(is_pumped))
    fake = SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda _: None)
    monkeypatch.setattr("towpath.agent.logs.replica_log.time", fake)
    output.scrub()
    assert output.path.read_bytes() == b"late *********\n"


def test_a_follower_keeps_its_place_in_the_middle_of_a_rotation(tmp_path):
    logs = NodeLogs(tmp_path, "n1")
    log = logs.open("chat", "r1")
    log.note("first")
    cursor = logs.page("chat", LogQuery()).cursor
    log.path.replace(f"{log.path}.1")
    cursor = logs.page("chat", LogQuery(cursor=cursor)).cursor
    log.note("second")
    lines = logs.page("chat", LogQuery(cursor=cursor)).lines
    assert [line.text for line in lines] == ["[towpath] second"]
