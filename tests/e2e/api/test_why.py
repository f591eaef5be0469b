"""Status, `apply --wait` and events say why an app does not serve."""

import shlex
import sys

import pytest

from tests.harness.apps import REPLICA, SERVERS, http_app
from tests.harness.traffic.load import Load

NODES = 1
PICKY = [sys.executable, "-S", str(SERVERS / "picky_replica.py")]
SERVER = shlex.join(REPLICA)


def reasons(cluster, app, action):
    return [e["reason"] for e in cluster.events() if (e.get("app"), e["action"]) == (app, action)]


def test_the_last_check_and_its_remedy_are_shown_while_a_replica_starts(shared):
    other_ip = shared.new_address()
    cases = {
        "path": ({"command": PICKY, "health": "/helth"}, "HTTP 404; check the health path"),
        "key": ({"command": PICKY, "env": {"KEY": "k"}}, "HTTP 401; give the server's key in"),
        "port": ({"command": f"PORT=8123 {SERVER}; exit"}, "or set `port: 8123`"),
        "ip": ({"command": f"HOST={other_ip} {SERVER}"}, f"it listens on {other_ip}:"),
    }
    path = shared.app_file({name: http_app(**fields) for name, (fields, _) in cases.items()})
    waiting = shared.spawn_cli("apply", path, "--wait")
    for name, (_, said) in cases.items():
        shared.wait(lambda said=said: said in waiting.log, f"apply --wait to say {said}")
        shared.wait(lambda n=name, s=said: s in shared.app(n)["message"], f"status to say {said}")
        told = shared.wait(
            lambda n=name, s=said: [r for r in reasons(shared, n, "check failed") if s in r]
        )
        assert len(told) == 1
    waiting.kill()


def test_a_crash_is_headed_by_its_error_and_is_an_event(shared):
    script = "print('loading', 'the model'); import no_such_module"  # A traceback may quote this.
    shared.put("crash", http_app(command=[sys.executable, "-c", script], replicas=2))
    shared.wait(lambda: shared.app("crash")["state"] == "FAILED")
    assert shared.app("crash")["message"].endswith(
        "exited with code 1: ModuleNotFoundError: No module named 'no_such_module'"
    )
    shown = shared.wait(lambda: "silent node" not in (text := shared.cli("status").stdout) and text)
    assert shown.splitlines()[0].endswith("DEGRADED, with 1 failed app: crash")
    assert shown.count("loading the model") == shown.count("Traceback") == 1
    assert set(reasons(shared, "crash", "replica failed")) == {"it exited with code 1"}
    assert reasons(shared, "crash", "restart replica")


def test_a_reader_sees_neither_a_crashs_output_nor_probe_headers(shared):
    spec = http_app(
        command="echo one; echo fatal hunter$((22)); exit 1", probe_headers={"X": "hunter22"}
    )
    shared.put("crash", spec)
    shared.wait(lambda: "hunter22" in shared.app("crash")["output"])
    token = shared.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    for path in ("status", "apps", "apps/crash", "apps/crash/revisions", "watch/EVENTS"):
        reply = shared.api("GET", f"/v1/{path}", token=token)
        assert (reply.status, "hunter22" in reply.text) == (200, False), path


def test_a_replica_that_is_killed_while_busy_names_unhealthy_after(cluster, tmp_path):
    cluster.start(health_timeout="300ms")
    cluster.deploy("busy", http_app(command=PICKY, cwd=str(tmp_path), unhealthy_after="1s"))
    assert cluster.node.get("/busy/slow").status != 200
    cluster.wait(lambda: "raise unhealthy_after" in cluster.cli("status").stdout)
    assert any("unhealthy_after" in each for each in reasons(cluster, "busy", "replica failed"))


def test_a_health_blip_after_a_start_timeout_holds_requests(shared, tmp_path):
    command = f"[ -e ran ] || {{ touch ran; sleep 600; }}; exec {SERVER}"
    spec = http_app(command=command, cwd=str(tmp_path), start_timeout="1500ms")
    shared.put("blip", spec)
    shared.wait(lambda: reasons(shared, "blip", "replica failed"))
    shared.deploy("blip", spec | {"start_timeout": "1m"})
    (replica,) = shared.replicas("blip")
    replica.set(healthy=False)
    shared.wait(lambda: not shared.targets("blip"))
    group = shared.watch("TARGET_GROUPS")["value"]["blip/http"]
    assert (group["unavailable"], group["hold_s"]) == ("no replica of the app is healthy", 5)
    assert shared.app("blip")["state"] == "DEGRADED"
    assert shared.app("blip")["message"].endswith("fails its health check: HTTP 500")


def test_flags_on_their_own_lines_reach_the_server_and_lost_ones_are_refused(shared, tmp_path):
    (tmp_path / "index.html").write_text("served from --directory")
    path = tmp_path / "apps.yaml"
    files = f"""
apps:
  files:
    command: |
      {sys.executable} -m http.server $PORT
        --bind $HOST
        # Without --directory, it serves its own.
        --directory {tmp_path}
"""
    folded = """
  folded:
    replicas: 0
    command: >
      server
      # the key
      --api-key k
"""
    path.write_text(files + folded)
    refusal = "apps.yaml:12: apps.folded.command: has --api-key behind a #"
    for command in ("check", "apply"):
        refused = shared.cli(command, path, check=False)
        assert refused.returncode == 1 and refusal in refused.stderr
    path.write_text(files)
    assert "Warning" not in shared.cli("apply", path, "--wait").stderr
    assert shared.node.get("/files/").text == "served from --directory"


def broken(tmp_path, **fields):
    """A version that passes its check, and answers /warm with a 500."""
    return http_app("2", command=PICKY, cwd=str(tmp_path), **fields)


@pytest.mark.parametrize("canary", [None, "50%"])
def test_a_version_that_answers_errors_is_rolled_back(shared, tmp_path, canary):
    shared.deploy("chat", http_app())
    (old,) = shared.replicas("chat")
    with Load(shared.urls, "/chat/warm"):
        shared.put("chat", broken(tmp_path, max_error_rate="20%", canary=canary))
        shared.wait(lambda: shared.app("chat").get("failed_revision") == 2)
    assert "requests with an error, against 0 of" in shared.app("chat")["message"]
    shared.settle("chat")
    assert shared.replicas("chat") == [old]
    assert shared.node.get("/chat/warm").status == 200


def test_wait_warns_of_a_version_that_answers_errors(shared, tmp_path):
    shared.deploy("chat", http_app())
    with Load(shared.urls, "/chat/warm"):
        path = shared.app_file({"chat": broken(tmp_path, min_healthy="2s")})
        said = shared.cli("apply", path, "--wait").stderr
    assert "Warning: chat: revision 2 answered" in said
    assert "max_error_rate" in said
