"""Starting, checking, restarting and stopping."""

import os
import signal
import socket
import sys

import grpc
import psutil
import pytest

from tests.agent.bench import GRPC_SERVER, SERVER, eventually
from tests.harness.processes import alive


async def test_replica_serves_and_stops(bench):
    report = await bench.serve()
    assert bench.request("GET", "/")["pid"] == report.pid
    bench.assign()
    assert bench.report() == report
    stopped = await bench.stop()
    assert (stopped.app, stopped.pid, stopped.failures) == ("chat", None, 0)
    assert bench.phases() == ["starting", "healthy", "stopping", "stopped"]
    assert not psutil.pid_exists(report.pid)
    assert not bench.record().exists()
    bench.stopping.clear()
    bench.assign()
    assert bench.history[-1] == {}


async def test_a_check_passes_with_a_header_as_long_as_a_proxy_passes(bench, tmp_path):
    (tmp_path / "server.py").write_text(
        "import os\n"
        "from wsgiref.simple_server import make_server\n"
        "def app(environ, start):\n"
        "    start('200 OK', [('Content-Security-Policy', 'x' * 15_000)])\n"
        "    return []\n"
        "make_server(os.environ['HOST'], int(os.environ['PORT']), app).serve_forever()\n"
    )
    report = await bench.serve([sys.executable, str(tmp_path / "server.py")], health="/")
    assert report.failures == 0


async def test_unknown_replica_is_reported_stopped(bench):
    assert (await bench.stop("ghost")).app == "unknown"
    assert bench.history[-1].keys() == {"ghost"}


async def test_crash_loop_reports_code_and_output_of_the_last_run(bench, tmp_path):
    bench.run("echo x >> runs; echo run $(wc -l < runs) >&2; exit 7", cwd=str(tmp_path))
    report = await bench.until(phase="backoff", failures=3)
    assert (report.failure.cause, report.failure.exit_code) == ("exited with code 7", 7)
    assert (report.failure.output, report.restarts) == ("run 3", 2)
    assert bench.lines()[:3] == ["run 1", "[towpath] The replica exited with code 7.", "run 2"]
    await bench.stop()


@pytest.mark.parametrize(
    ("command", "fields", "cause", "detail"),
    [
        ("no-such-program --x", {}, "exited with code 127 (command not found)", "no-such-program"),
        (["no-such-program"], {}, "cannot find its command", "no-such-program"),
        (["/etc/passwd"], {}, "cannot run its command (Permission denied)", "/etc/passwd"),
        ("true", {"cwd": "/no/such"}, "cannot enter its cwd", "/no/such"),
        ("true", {"cwd": "~no-such-user/x"}, "cannot enter its cwd", "~no-such-user"),
        ("true", {"env_file": "/no/such"}, "cannot use its env_file", "/no/such"),
    ],
)
async def test_command_that_cannot_start_says_why(bench, command, fields, cause, detail):
    bench.run(command, **fields)
    failure = (await bench.until(phase="backoff")).failure
    assert failure.cause.startswith(cause)
    assert "/" not in failure.cause
    assert detail in failure.output
    assert detail in "\n".join(bench.lines())


async def test_killed_replica_is_restarted_on_its_port(bench):
    first = await bench.serve()
    os.kill(first.pid, signal.SIGKILL)
    second = await bench.until(phase="healthy", restarts=1)
    assert (second.failure.cause, second.failure.exit_code) == ("was killed by SIGKILL", 137)
    assert second.ports == first.ports
    assert bench.request("GET", "/")["pid"] == second.pid


async def test_lasting_health_clears_failures(bench, monkeypatch):
    monkeypatch.setattr("towpath.agent.probes.health.STABLE_AFTER_S", 0.1)
    os.kill((await bench.serve()).pid, signal.SIGKILL)
    await bench.until(failures=1)
    await bench.until(phase="healthy", failures=0, failure=None, restarts=1)


async def test_stranger_on_the_port_is_not_taken_for_the_replica(bench):
    with socket.create_server((bench.address, 30000)):
        bench.run()
        report = await bench.until(phase="port_taken")
        assert (report.taken_port, report.pid, bench.pids()) == (30000, None, set())
        report = await bench.serve(order={"ports": {"http": 30001}})
    assert (report.taken_port, report.failures, report.restarts) == (None, 0, 0)
    assert {r.ports["http"] for r in bench.seen() if r.phase == "healthy"} == {30001}


async def test_replica_that_never_gets_ready_times_out(bench):
    bench.run("echo loading; sleep 600", order={"start_timeout_s": 0.5})
    first = await eventually(lambda: bench.report().pid)
    assert alive(first)
    failure = (await bench.until(phase="backoff")).failure
    assert failure.timed_out
    assert failure.cause == "was not ready in 500ms (connection refused on port 30000)"
    await bench.until(restarts=1)
    assert not alive(first)


async def test_unhealthy_replica_may_recover_without_a_restart(bench):
    first = await bench.serve(health="/health")
    bench.set(healthy=False)
    await bench.until(phase="unhealthy")
    bench.set(healthy=True)
    assert await bench.until(phase="healthy") == first


async def test_frozen_replica_is_noticed_and_replaced(bench):
    first = await bench.serve(order={"unhealthy_after_s": 0.3, "stop_timeout_s": 600})
    os.kill(first.pid, signal.SIGSTOP)
    await bench.until(phase="unhealthy")
    second = await bench.until(phase="healthy", restarts=1)
    assert second.failure.cause == "failed its checks for 300ms (its process is frozen)"
    assert not alive(first.pid)


async def test_frozen_server_under_a_wrapper_fails_its_http_check(bench):
    report = await bench.serve(f"{SERVER}; exit", health="/health")
    server = bench.request("GET", "/")["pid"]
    assert server != report.pid
    bench.settings = bench.settings.model_copy(update={"health_timeout": 0.2})
    bench.assign()
    os.kill(server, signal.SIGSTOP)
    await bench.until(phase="unhealthy")
    await bench.stop()
    assert not bench.pids()


async def test_grpc_health_service_is_asked(bench):
    report = await bench.serve(GRPC_SERVER, protocols=["grpc"], health="grpc:test.Echo")
    with grpc.insecure_channel(f"{bench.address}:{report.ports['grpc']}") as channel:
        channel.unary_unary("/test.Echo/Set")(b'{"healthy": false}', timeout=60)
    await bench.until(phase="unhealthy")


async def test_every_port_must_accept(bench):
    bench.run(protocols=["grpc", "http"], order={"start_timeout_s": 0.5})
    report = await bench.until(phase="backoff")
    assert f"refused on port {report.ports['grpc']}" in report.failure.cause


async def test_sigterm_is_followed_by_sigkill(bench):
    await bench.serve(env={"IGNORE_SIGTERM": "1"}, order={"stop_timeout_s": 0.2})
    await bench.stop()
    assert not bench.pids()


async def test_replica_may_finish_its_work_after_sigterm(bench):
    await bench.serve(f"trap 'sleep 0.2; echo saved; exit' TERM; {SERVER} & wait")
    await bench.stop()
    assert "saved" in bench.lines()


DAEMONS = {
    "background": "sleep 600 &",
    "own session": "(setsid sleep 600 &)",
    "no environment": "(env -i HARNESS_OWNER=$HARNESS_OWNER sleep 600 &)",
    "neither": "sleep 0.2; (setsid env -i HARNESS_OWNER=$HARNESS_OWNER sleep 600 >&- 2>&- &)",
    "deaf": "(trap '' TERM; setsid sleep 600 &)",
}


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_descendants_end_with_their_replica(bench, ending):
    await bench.serve(name="other")
    others = bench.pids()
    script = "\n".join([*DAEMONS.values(), f"exec {SERVER}"])
    report = await bench.serve(script, order={"stop_timeout_s": 0.2})
    await eventually(lambda: len(bench.pids() - others) == len(DAEMONS) + 1)
    if ending == "stop":
        await bench.stop()
    else:
        bench.drain()
        os.kill(report.pid, signal.SIGKILL)
        await bench.until(phase="stopped")
    assert bench.pids() == others


async def test_draining_replica_is_left_alone_until_it_ends(bench):
    quick = {"health": "/health", "order": {"unhealthy_after_s": 0.01}}
    report = await bench.serve(**quick)
    await bench.serve(name="r2", **quick)
    bench.drain()
    bench.set(healthy=False)
    await bench.until(phase="unhealthy")
    bench.request("POST", "/_set", "r2", json={"healthy": False})
    await bench.until("r2", restarts=1)  # One that fails later, and does not drain, is restarted.
    assert bench.request("GET", "/")["pid"] == report.pid
    os.kill(report.pid, signal.SIGKILL)
    await bench.until(phase="stopped", restarts=0)
    bench.assign()
    assert bench.report().phase == "stopped"


async def test_replica_wanted_again_while_it_stops_starts_afresh(bench):
    first = await bench.serve()
    bench.replicas.assign({}, ["r1"], bench.settings)
    bench.assign()
    await eventually(lambda: bench.report().phase == "healthy" and bench.report().pid != first.pid)
    assert not alive(first.pid)


async def test_stop_all_ends_everything_and_ignores_later_orders(bench):
    await bench.serve()
    bench.run("exit 1", name="crashing")
    bench.run([sys.executable, "-c", "import time; time.sleep(600)"], name="starting")
    await bench.until("crashing", phase="backoff")
    await bench.replicas.stop_all()
    bench.run(name="late")
    assert {report.phase for report in bench.replicas.reports().values()} == {"stopped"}
    assert not bench.pids()
