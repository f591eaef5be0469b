"""Bounded logs, and pages of them."""

import asyncio
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


async def test_replica_writes_50_mb_with_no_agent_and_the_next_one_bounds_it(bench, tmp_path):
    flood = f"yes {'x' * 99} | head -c 50000000; echo last; touch done"
    script = f"(until [ -e go ]; do sleep 0.02; done; {flood}) & exec {SERVER}"
    report = await bench.serve(script, cwd=str(tmp_path))
    await bench.replicas.close()
    (tmp_path / "go").touch()
    await eventually((tmp_path / "done").exists)

    def size():
        return sum(path.stat().st_size for path in (bench.directory / "logs/chat").iterdir())

    assert size() > 50_000_000
    await bench.open()
    bench.assign()
    await eventually(lambda: size() <= bench.settings.log_file_size)
    assert bench.lines(tail=2) == ["x" * 99, "last"]
    assert bench.report() == report


async def test_slow_rotation_blocks_neither_the_event_loop_nor_a_reader_for_good(
    bench, monkeypatch
):
    began, released, write = threading.Event(), threading.Event(), logfile.write_private

    def slow_write(*arguments, **options):
        began.set()
        assert released.wait(10), "the event loop did not run during the rotation"
        write(*arguments, **options)

    monkeypatch.setattr(logfile, "write_private", slow_write)
    bench.settings = bench.settings.model_copy(update={"log_file_size": 4096})
    bench.run("seq 5000; sleep 600")
    await eventually(began.is_set)
    reader = asyncio.create_task(asyncio.to_thread(bench.lines, tail=1))
    await asyncio.wait([reader], timeout=0.1)  # Without the lock, it would now find no line.
    released.set()
    assert await reader == ["5000"]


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


def test_odd_output_is_still_lines(tmp_path):
    output = ReplicaLog(tmp_path / "r.log")
    append(output, b"\xff\xfe\n10%\r20%\r\n" + b"x" * 20_000 + b"\nhalf")
    lines, cursor = output.page("not a cursor", 10, 2**16)
    assert lines == ["\ufffd\ufffd", "10%", "20%", "x" * MAX_LINE_BYTES + "…"]
    append(output, b" done\r")
    lines, cursor = output.page(cursor, 10, 2**16)
    append(output, b"\nnext\n")
    assert lines + output.page(cursor, 10, 2**16)[0] == ["half done", "next"]


def test_reader_that_fell_behind_resumes_at_a_whole_line(tmp_path):
    output = ReplicaLog(tmp_path / "r.log")
    cursor = output.end()
    append(output, b"".join(b"line %d\n" % number for number in range(100)))
    output.rotate_if_large(20)
    assert output.page(cursor, 0, 1000)[0] == ["line 98", "line 99"]


def test_secret_is_hidden_wherever_a_read_or_a_rotation_cuts_it(tmp_path):
    for limit in range(1, 22):
        output = ReplicaLog(tmp_path / f"{limit}.log")
        output.mask = Mask(["SECRETKEY"])
        cursor = output.end()
        append(output, b"aaaaaaa SECRETKEY bbb\n")
        shown = output.tail(cursor, 5, limit)
        output.rotate_if_large(limit)
        shown += "".join(output.page(None, 5, 1000)[0]) + output.tail(cursor, 5, 1000)
        assert set(shown) <= set("ab* ")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.binary(max_size=30).map(bytes.hex), st.integers(0, 60)), max_size=30))
def test_follower_gets_each_line_once_across_rotations(tmp_path_factory, writes):
    output = ReplicaLog(tmp_path_factory.mktemp("log") / "r.log")
    output.mask = Mask(["not in the text"])
    cursor, got = output.end(), []
    for text, cut in writes:
        line = f"{text}\n".encode()
        for piece in (line[:cut], line[cut:]):
            append(output, piece)
            output.rotate_if_large(100)
            lines, cursor = output.page(cursor, 0, 1000)
            got += lines
    assert got == [text for text, _ in writes]
