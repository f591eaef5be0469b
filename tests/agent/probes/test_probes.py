"""Checks, `info` and `warmup` against a server that is particular about its requests."""

import asyncio
import json
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.agent.bench import GRPC_SERVER, SERVER, eventually
from tests.harness import web
from tests.harness.apps import SERVERS
from towpath.agent.probes.listeners import listener_remedy
from towpath.agent.replicas import monitor
from towpath.agent.replicas.monitor import Monitor

PICKY = shlex.join([sys.executable, "-S", str(SERVERS / "picky_replica.py")])
KEY = {"Authorization": "Bearer $KEY"}


def requests_seen(bench):
    return [json.loads(line) for line in bench.lines(tail=1000) if line.startswith('["')]


def change_order(bench, **fields):
    bench.orders["r1"] = bench.orders["r1"].model_copy(update=fields)
    bench.assign()


async def more_checks(bench, count=5):
    wanted = len(requests_seen(bench)) + count
    await eventually(lambda: len(requests_seen(bench)) >= wanted)


async def test_a_key_from_env_file_opens_checks_warmup_and_info(bench, tmp_path):
    (tmp_path / "env").write_text("KEY=hunter22\n")
    spec = {"health": "/health", "warmup": "POST /health", "env_file": str(tmp_path / "env")}
    report = await bench.serve(PICKY, probe_headers=KEY, order={"info": "/v1/models"}, **spec)
    assert (report.info.model_ids, report.info_error) == (["small"], None)
    assert "hunter22" not in bench.record().read_text()

    (tmp_path / "env").write_text("KEY=for-the-next-run\n")
    await bench.reopen()
    await more_checks(bench)
    assert bench.report() == report


async def test_info_behind_a_key_names_probe_headers(bench):
    report = await bench.serve(PICKY, env={"KEY": "k"}, order={"info": "/v1/models"})
    assert report.info_error == "the reply is HTTP 401; give the server's key in probe_headers"


@pytest.mark.parametrize(
    ("env", "detail"), [({}, "uses $KEY, which is not set"), ({"KEY": "a\nb"}, "not one line")]
)
async def test_a_header_that_cannot_be_made_keeps_the_replica_from_starting(bench, env, detail):
    bench.run(PICKY, probe_headers=KEY, env=env)
    assert detail in (await bench.until(phase="backoff")).failure.output
    assert not bench.pids()


async def test_probes_send_the_host_name_that_the_server_accepts(bench):
    order = {"hosts": ["a.example", "b.example"], "info": "/v1/models"}
    env = {"ALLOWED_HOST": "b.example"}
    report = await bench.serve(PICKY, health="/health", env=env, order=order)
    assert report.info.model_ids == ["small"]
    change_order(bench, hosts=["renamed.example"])  # Only the next revision will know this name.
    await more_checks(bench)
    assert bench.phases() == ["starting", "healthy"]


def redirecting(*flags):
    where = ["--app-dir", str(Path(__file__).parent), "--host", "$HOST", "--port", "$PORT"]
    return [sys.executable, "-B", "-m", "uvicorn", "redirecting_app:app", *where, *flags]


@pytest.mark.parametrize(
    ("flags", "order"),
    [([], {}), (["--root-path", "/api"], {"hosts": ["a.example"], "stripped_prefix": "/api"})],
)
async def test_the_answer_behind_a_redirect_decides_a_check(bench, tmp_path, flags, order):
    (tmp_path / "broken").touch()
    spec = {"health": "/health", "warmup": "POST /health", "cwd": str(tmp_path)}
    bench.run(redirecting(*flags), order=order, **spec)
    await eventually(lambda: getattr(bench.report().failed_check, "reason", "") == "HTTP 500")
    assert bench.phases() == ["starting"]
    (tmp_path / "broken").unlink()
    await bench.until(phase="healthy")
    (tmp_path / "broken").touch()
    assert (await bench.until(phase="unhealthy")).failed_check.reason == "HTTP 500"


async def test_endless_redirects_fail_a_check_and_another_site_is_not_asked(bench):
    bench.run(redirecting("--no-proxy-headers"), name="loops", health="/health/")
    await bench.serve(redirecting(), health="/login")
    check = await eventually(lambda: (c := bench.report("loops").failed_check) and c.remedy and c)
    assert (check.reason, bench.phases("loops")) == ("more than 5 redirects", ["starting"])
    assert "X-Forwarded-Proto" in check.remedy


async def test_grpc_checks_take_headers_and_a_host_name(bench):
    spec = {"protocols": ["grpc"], "health": "grpc", "env": {"KEY": "k"}, "probe_headers": KEY}
    assert (await bench.serve(GRPC_SERVER, order={"hosts": ["a.example"]}, **spec)).failures == 0


async def test_a_server_that_is_busy_with_one_request_is_left_alone(bench, tmp_path):
    order = {"unhealthy_after_s": 0.2, "info": "/v1/models"}
    report = await bench.serve(PICKY, cwd=str(tmp_path), order=order)
    bench.settings = bench.settings.model_copy(update={"health_timeout": 0.05})
    bench.assign()
    url = f"http://{bench.address}:30000"
    slow = asyncio.create_task(asyncio.to_thread(web.request, "GET", f"{url}/slow"))
    await eventually(lambda: ["GET", "/slow", None] in requests_seen(bench))
    with patch.object(Monitor, "check", autospec=True, side_effect=Monitor.check) as check:
        await eventually(lambda: check.call_count >= 30)
    assert bench.report().info_error == "no answer in 50ms"
    assert web.accepts(bench.address, 30000), "probes have filled the backlog"
    (tmp_path / "go").touch()
    assert (await slow).status == 200
    assert (bench.report().pid, bench.phases()) == (report.pid, ["starting", "healthy"])


async def test_a_server_that_stops_listening_is_still_noticed(bench, tmp_path):
    script = f"{SERVER} & until [ -e go ]; do sleep 0.02; done; kill $!; sleep 600"
    await bench.serve(script, cwd=str(tmp_path))
    (tmp_path / "go").touch()
    report = await bench.until(phase="unhealthy")
    assert report.failed_check.reason == "connection refused on port 30000"


async def test_warmup_requests_succeed_in_order_before_the_replica_is_healthy(bench, tmp_path):
    body = {"prompt": "é", "max_tokens": 1, "stop": None}
    warmup = ["GET /v1/models", {"request": "POST /warm", "json": body}]
    bench.run(PICKY, warmup=warmup, cwd=str(tmp_path))
    await eventually(lambda: bench.report().warming_up and bench.report().failed_check)
    assert bench.report().failed_check.reason == "warmup request 2: HTTP 500"
    assert bench.phases() == ["starting"]
    (tmp_path / "warm").touch()
    report = await bench.until(phase="healthy")
    assert (report.warming_up, report.failed_check, report.restarts) == (False, None, 0)
    first, *others = requests_seen(bench)
    assert first == ["GET", "/v1/models", None]
    assert others == [["POST", "/warm", body]] * len(others)


async def test_a_slow_warmup_outlasts_health_timeout_and_an_agents_restart(bench, tmp_path):
    bench.settings = bench.settings.model_copy(update={"health_timeout": 0.05})
    bench.run(PICKY, warmup="GET /slow", cwd=str(tmp_path))
    await bench.until(warming_up=True, failed_check=None)
    await bench.reopen()
    bench.assign()
    assert bench.report().phase == "starting"
    (tmp_path / "go").touch()
    assert (await bench.until(phase="healthy")).restarts == 0


async def test_warmup_counts_toward_start_timeout(bench, tmp_path):
    bench.run(PICKY, warmup="GET /warm", cwd=str(tmp_path))
    await bench.until(warming_up=True)
    await eventually(lambda: bench.report().failed_check)
    change_order(bench, start_timeout_s=0.5)
    failure = (await bench.until(phase="backoff")).failure
    assert failure.cause == "was not ready in 500ms (warmup request 1: HTTP 500)"


async def test_a_wrong_path_or_ip_is_a_mistake_but_a_slow_start_is_not(
    bench, tmp_path, monkeypatch
):
    monkeypatch.setattr(monitor, "EXPLAIN_INTERVAL_S", 0.1)
    monkeypatch.setattr(monitor, "MISCONFIGURED_AFTER_S", 0.3)
    bench.run(PICKY, name="slow", warmup="GET /warm", cwd=str(tmp_path))
    bench.run(f"PORT=0 {PICKY}; exit", name="internal-port")
    for name in ("slow", "internal-port"):
        await eventually(lambda n=name: getattr(bench.report(n).failed_check, "listening", False))
    bench.run(PICKY, name="path", health="/helth")
    bench.run(f"HOST=127.0.0.1 {PICKY}; exit", name="ip")
    await bench.until("path", misconfigured=True)
    await bench.until("ip", misconfigured=True)
    assert not any(r.misconfigured for r in bench.seen("slow") + bench.seen("internal-port"))


@pytest.mark.parametrize(
    ("found", "remedy"),
    [
        ([], ""),
        ([("10.0.0.1", 80)], ""),
        ([("::", 80)], ""),
        ([("127.0.0.1", 80), ("::", 9)], "127.0.0.1:80, not on 10.0.0.1; make it listen on $HOST"),
        ([("::1", 8080)], "[::1]:8080; if that is its server, make it listen on $HOST:$PORT"),
        ([("0.0.0.0", 8080)], "$HOST:$PORT, or set `port: 8080`"),
    ],
)
def test_the_remedy_fits_where_the_process_listens(found, remedy):
    said = listener_remedy(found, "10.0.0.1", [80])
    assert said.endswith(remedy) if remedy else not said
