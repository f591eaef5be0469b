"""Workers, jobs, and commands in an app's setting."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.e2e.shipping.projects import SERVER, Project, listed
from tests.harness.apps import http_app
from tests.harness.gpus import GIB, FakeGpus
from tests.harness.processes import alive
from tests.harness.waiting import holds


def gated_job(cluster, **fields):
    """It notes each start, and ends with the code that is written to the gate."""
    starts, gate = cluster.directory / "starts", cluster.directory / "gate"
    wait = f"until [ -s {gate} ]; do sleep 0.05; done; exit $(cat {gate})"
    cluster.deploy("job", {"kind": "job", "command": f"echo $$ >>{starts}; {wait}", **fields})
    return gate, lambda: list(map(int, starts.read_text().split()))


def start(cluster):
    return cluster.call("POST", "/v1/apps/job/runs", {})["id"]


def wait_state(cluster, run, state):
    cluster.wait(lambda: cluster.call("GET", f"/v1/runs/{run}")["state"] == state, state)


def test_the_old_worker_has_ended_before_the_new_one_starts(cluster):
    cluster.start(nodes=2)
    notes = cluster.directory / "notes"
    script = f'trap "sleep 1; echo end $V >>{notes}; exit" TERM; echo start $V$PORT >>{notes}'
    spec = {"kind": "worker", "command": f"{script}; while :; do sleep 0.05; done"}
    spec |= {"max_surge": 0, "max_unavailable": 1, "min_healthy": "300ms"}
    for number in "12":
        cluster.deploy("w", spec | {"env": {"V": number}})
    cluster.replicas("w")[0].node.drain()
    cluster.settle("w")
    cluster.wait(lambda: len(notes.read_text().splitlines()) >= 5, "the last one's first line")
    assert notes.read_text().splitlines() == ["start 1", "end 1", "start 2", "end 2", "start 2"]
    assert not cluster.watch("TARGET_GROUPS")["value"] and cluster.app("w")["route"] is None
    cluster.put("w", spec | {"command": "true", "min_healthy": "1m"})
    cluster.wait(lambda: cluster.app("w")["failed_revision"] == 3, "a rollback")


def test_a_job_gives_its_output_and_exit_code_and_a_failure_shows(cluster):
    cluster.start(report_interval=3)  # A node that is late with a report fails the check too.
    cluster.deploy("job", {"kind": "job", "command": "echo one; echo two >&2; exit $(cat code)"})
    assert cluster.app("job")["state"] == "IDLE" and cluster.cli("status", "--check")
    for code, state in [(3, "FAILED"), (0, "IDLE")]:
        (cluster.directory / "code").write_text(str(code))
        result = cluster.cli("run", "job", check=False)
        assert (result.returncode, result.stdout) == (code, "one\ntwo\n")
        assert cluster.app("job")["state"] == state
        assert cluster.cli("status", "--check", check=False).returncode == bool(code)
        assert (
            f'towpath_job_failed{{app="job"}} {code and 1}' in cluster.api("GET", "/metrics").text
        )
    cluster.deploy("counter", {"kind": "job", "command": "seq 12000"})
    assert cluster.cli("run", "counter").stdout.split() == list(map(str, range(1, 12001)))
    assert "run failed" in cluster.cli("events", "job").stdout
    cluster.deploy("job", {"kind": "job", "command": "sleep 600", "job_timeout": "500ms"})
    assert "TIMED_OUT" in cluster.cli("run", "job", check=False).stderr
    runs = [(r["state"], r["exit_code"], r["by"]) for r in listed(cluster, "runs", "job")]
    assert runs == [("FAILED", 3, "admin"), ("SUCCEEDED", 0, "admin"), ("TIMED_OUT", None, "admin")]


def test_a_run_starts_once_whatever_is_killed_and_outlasts_deployments_and_drains(cluster):
    cluster.start(nodes=2, node_timeout=3)
    node, (gate, starts) = cluster.node, gated_job(cluster, nodes=["n1"])
    run = start(cluster)
    cluster.wait(starts, "its start")
    assert cluster.api("POST", "/v1/apps/job/runs", json={}).status == 409
    cluster.controller.restart(kill=True)
    node.restart(kill=True)
    gated_job(cluster, nodes=["n1"], env={"NEW": "revision"})
    node.drain(wait=False)
    node.kill()
    wait_state(cluster, run, "LOST")
    gate.write_text("0")
    cluster.wait(lambda: not alive(starts()[0]), "its end")
    node.start()
    wait_state(cluster, run, "SUCCEEDED")
    node.wait_drained()
    node.undrain()

    gate.unlink()
    run = start(cluster)
    cluster.wait(lambda: len(starts()) == 2, "the next start")
    cluster.cli("backup", "backup")
    node.power_off()
    node.start().wait_ready()
    wait_state(cluster, run, "LOST")
    cluster.wait(lambda: not list(node.state_dir.glob("replicas/*.json")), "its record to go")
    cluster.cli("restore", "backup", "--force")
    wait_state(cluster, run, "LOST")
    holds(lambda: len(starts()) == 2, "no run starts again", for_s=1)


def test_a_job_takes_the_gpu_of_an_idle_model(cluster):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
    cluster.start(nodes=[{"env": gpus.env}])
    cluster.deploy("model", gpus.app(20 * GIB, replicas={"min": 0, "max": 1}, min_uptime=0))
    cluster.deploy("job", {"kind": "job", "command": "echo on $CUDA_VISIBLE_DEVICES", "gpus": 1})
    assert cluster.cli("run", "job").stdout.startswith("on ")
    assert "to make room for app job" in cluster.cli("events", "model").stdout
    assert cluster.node.get("/model").status == 200


def test_a_command_has_the_apps_setting_and_the_clients_streams(cluster):
    cluster.start(nodes=2, report_interval=3)
    cluster.cli("secret", "set", "KEY", input="the-secret")
    project = Project(cluster)
    project.define(web=SERVER | {"secrets": ["KEY"], "env": {"A": "b"}, "links": {"SELF": "web"}})
    project.apply("--wait")
    script = (
        'echo $TOWPATH_NODE $A $KEY $(cat version); curl -s --noproxy "*" $SELF/health >&2; exit 7'
    )
    result = cluster.cli("run", "web", "--node", "n2", "--", "sh", "-c", script, check=False)
    # The command says this after a second of waiting.
    errors = re.sub(r"\Aweb-run-\w+: it waits for a node\n", "", result.stderr)
    assert (result.returncode, result.stdout, errors) == (7, "n2 b the-secret 1\n", "ok")
    text = os.urandom(2**19).hex()
    assert cluster.cli("run", "web", "--", "cat", input=text).stdout == text
    assert "no-such" in cluster.cli("run", "web", "--", "no-such", check=False).stderr
    assert "the-secret" not in cluster.cli("logs", "web").stdout
    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    assert cluster.api("POST", "/v1/apps/web/runs", json={}, token=reader).status == 403
    assert "cat" not in cluster.api("GET", "/v1/runs", token=reader).text


def test_a_command_whose_prepare_fails_says_so(cluster):
    cluster.start().put("web", http_app(prepare="exit 127"))
    result = cluster.cli("run", "web", "--", "true", check=False)
    assert result.returncode == 1 and "prepare" in result.stderr


def test_a_command_on_a_terminal_is_interactive(cluster):
    cluster.start().deploy("web", http_app())
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "towpath", "run", "web", "--", sys.executable, "-q"]
    client = subprocess.Popen(command, env=cluster.client_env, stdin=theirs, stdout=theirs)
    os.set_blocking(ours, False)
    shown = bytearray()

    def see(text):
        with suppress(BlockingIOError):
            shown.extend(os.read(ours, 4096))
        return text in shown

    # At its prompt, Python can miss a Ctrl-C until the next input.
    busy = b"import time; print(6 * 7); [time.sleep(0.1) for _ in range(6000)]\r"
    steps = [(b">>> ", busy), (b"42", b"\x03"), (b"KeyboardInterrupt", b"exit(5)\r")]
    for awaited, typed in steps:
        cluster.wait(lambda awaited=awaited: see(awaited), awaited.decode())
        os.write(ours, typed)
    assert client.wait(60) == 5
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "lost client"])
def test_a_command_ends_with_its_client(cluster, how):
    cluster.start().deploy("web", http_app())
    client = cluster.spawn_cli("run", "web", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(cluster.wait(lambda: client.log.strip(), "its pid"))
    client.stop(how)
    cluster.wait(lambda: not alive(pid), "the command to end")
    cluster.wait(lambda: listed(cluster, "runs")[0]["state"] == "FAILED", "its record")


def test_a_command_outlasts_a_restart_of_the_controller_and_leaves_no_log(cluster):
    cluster.start().deploy("web", http_app())
    script = f"echo began; until [ -e {cluster.directory}/go ]; do sleep 0.1; done; echo ended"
    client = cluster.spawn_cli("run", "web", "--", "sh", "-c", script)
    cluster.wait(lambda: "began" in client.log, "it to begin")
    cluster.controller.kill()
    cluster.wait(lambda: "Trying again" in client.log, "the client to notice")
    cluster.controller.start()
    (cluster.directory / "go").touch()
    assert client.exit_code() == 0 and "ended" in client.log
    assert len(list(cluster.node.state_dir.glob("logs/web/*.log"))) <= 1
