"""Every command, against real daemons."""

import contextlib
import io
import json
import os
import signal
import socket
import stat
from subprocess import CompletedProcess
from unittest import mock

import pytest

from tests.harness.apps import http_app
from towpath.cli import main

BROKEN = {"command": r"printf 'no such \033]0;model\n'; exit 3", "min_healthy": "200ms"}
NODES = 2


def cli(cluster, *arguments, check=True, env=None, input=""):
    """As `Cluster.cli`, but in this process: starting Python would be most of these tests' time."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, cluster.client_env | (env or {}), clear=True),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(input.encode()))),
        contextlib.chdir(cluster.directory),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main([str(argument) for argument in arguments])
    result = CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())
    assert not check or result.returncode == 0, result
    return result


def failure(cluster, *arguments, **options):
    result = cli(cluster, *arguments, check=False, **options)
    assert result.returncode == 1, result
    return result.stderr[result.stderr.index("Error: ") :]


def versions(cluster, path):
    return {node.get(path).json["version"] for node in cluster.nodes.values()}


def test_an_app_from_apply_to_delete(shared):
    def apply(spec, *flags):
        return cli(shared, "apply", shared.app_file({"life": spec}), *flags)

    assert apply(http_app(), "--dry-run").stdout == "life: would be created\n"
    assert "life" not in shared.status()["apps"]
    assert "life: RUNNING, 1/1 ready" in apply(http_app(), "--wait").stderr
    assert versions(shared, "/life") == {"1"}

    cli(shared, "scale", "life", 2, "--wait")
    assert len(before := shared.replicas("life")) == 2
    table = cli(shared, "status", "life").stdout
    assert all(replica.id in table for replica in before)

    assert "restarting nothing" in apply(http_app(replicas=2, route="/x"), "--dry-run").stdout
    second = http_app("2", replicas=2, canary="50%")
    told = apply(second, "--dry-run").stdout
    assert "as a canary (env, canary), replacing 2 replicas once promoted" in told
    apply(second, "--wait")
    assert json.loads(cli(shared, "status", "--json").stdout)["apps"]["life"]["state"] == "CANARY"
    refused = shared.cli("promote", "life", "--revision", 1, check=False)
    assert refused.returncode and "is revision 2, not 1" in refused.stderr
    cli(shared, "promote", "life", "--revision", "2", "--wait")
    assert versions(shared, "/life") == {"2"}
    assert "current, stable  env" in cli(shared, "revisions", "life").stdout

    cli(shared, "rollback", "life", "--wait")
    assert versions(shared, "/life") == {"1"}
    before = {replica.id for replica in shared.replicas("life")}
    cli(shared, "restart", "life", "--wait")
    assert not before & {replica.id for replica in shared.replicas("life")}

    cli(shared, "delete", "life", "--wait")
    assert [node.get("/life").status for node in shared.nodes.values()] == [404, 404]
    assert "There is no app 'life'" in failure(shared, "scale", "life", 1)


def test_status_takes_more_names_than_fit_in_a_url(cluster):
    cluster.start()
    names = [f"{number:03}".ljust(63, "a") for number in range(130)]
    cli(cluster, "apply", cluster.app_file({name: {"targets": []} for name in [*names, "other"]}))
    status = json.loads(cli(cluster, "status", "--json", *names).stdout)
    assert (list(status["apps"]), status["nodes"]) == (names, {})
    assert "There is no app 'absent'" in failure(cluster, "status", *names, "absent")


def test_a_failed_rollout_ends_the_wait_with_its_exit_code_and_output(shared):
    shared.deploy("bad", http_app())
    error = failure(shared, "apply", shared.app_file({"bad": BROKEN}), "--wait")
    assert "code 3" in error
    assert "no such \\x1b]0;model" in error
    assert versions(shared, "/bad") == {"1"}
    assert "| no such \\x1b]0;model" in cli(shared, "logs", "bad").stdout
    assert "roll back" in cli(shared, "events", "bad").stdout


def test_a_wait_that_cannot_end_says_why(shared):
    file = shared.app_file({"stuck": http_app(node_labels={"disk": "none"})})
    error = failure(shared, "apply", file, "--timeout", "2").partition("not complete after 2s")[2]
    assert "stuck: PENDING" in error and "disk" in error
    assert "disk" in cli(shared, "status").stdout


def test_a_route_in_use_is_placed_in_the_file_and_nothing_is_applied(shared):
    shared.put("owner", {"targets": [], "route": "/taken"})
    text = "apps:\n  innocent: {targets: []}\n  a.b:\n    targets: []\n    route: /taken\n"
    error = failure(shared, "apply", "-", input=text)
    assert error.startswith("Error: <stdin>:5: The route /taken is in use by app owner")
    assert "innocent" not in shared.status()["apps"]


def test_watch_events_and_logs_follow_until_ctrl_c(shared):
    talker = http_app(command="echo said $TOWPATH_REPLICA; sleep 600", health=None)
    shared.put("talk", talker)
    followers = watch, events, logs = [
        shared.spawn_cli(*arguments)
        for arguments in (["watch"], ["events", "--follow", "--json"], ["logs", "talk", "-f"])
    ]
    shared.wait(lambda: all(follower.log for follower in followers))
    shared.put("talk", talker | {"replicas": 2, "route": "/moved"})
    shared.wait(lambda: '"/moved"' in watch.log and "update app" in events.log)
    shared.wait(lambda: logs.log.count("said") >= 2)
    assert [follower.stop(signal.SIGINT) for follower in followers] == [130] * 3
    for follower in followers:
        lines = follower.log.strip().splitlines()
        assert len(lines) == len(set(lines))
    once = json.loads(cli(shared, "watch", "TARGET_GROUPS/talk", "--once").stdout)
    assert once["talk/http"]["route_prefix"] == "/moved"
    assert "NO_SUCH_KEY" in failure(shared, "watch", "NO_SUCH_KEY")
    shared.call("DELETE", "/v1/apps/talk")


def test_a_token_has_its_role_until_it_is_revoked(shared):
    reader = {"TOWPATH_TOKEN": cli(shared, "token", "create", "--role", "reader").stdout.strip()}
    assert "n1" in cli(shared, "status", env=reader).stdout
    assert "admin" in failure(shared, "drain", "n1", env=reader)
    listed = cli(shared, "token", "list").stdout
    assert reader["TOWPATH_TOKEN"] not in listed
    (token_id,) = [line.split()[0] for line in listed.splitlines() if "reader" in line]
    cli(shared, "token", "revoke", token_id)
    assert "refused the token; check TOWPATH_TOKEN" in failure(shared, "status", env=reader)


def test_logging_changes_one_thing_at_a_time(shared):
    cli(shared, "logging", "--level", "debug")
    assert cli(shared, "logging", "--format", "json").stdout == "level: debug\nformat: json\n"
    assert shared.call("GET", "/v1/logging") == {"level": "debug", "format": "json"}
    cli(shared, "logging", "--reset")
    assert not any(shared.call("GET", "/v1/logging").values())


def test_doctor_covers_every_node_and_the_token(shared):
    report = shared.wait(lambda: cli(shared, "doctor").stdout, "every probe to be in time")
    assert "ok      n1: reaches n2" in report
    assert "ok      n2: haproxy" in report
    wrong = cli(shared, "doctor", "--token", "wrong", check=False)
    assert wrong.returncode == 1
    assert wrong.stdout.startswith("FAILED  token: ")


def test_a_wrong_token_ends_a_new_agent(shared):
    place = ("--node", "late", "--address", shared.new_address())
    agent = shared.spawn_cli("agent", *place, env={"TOWPATH_TOKEN": "wrong"})
    assert agent.exit_code() == 1
    (sentence,) = [line for line in agent.log.splitlines() if not line.startswith("{")]
    assert sentence.startswith("Error: ")
    assert "TOWPATH_TOKEN" in sentence
    assert "backup" not in sentence


def test_an_unreachable_controller_is_one_sentence(cluster):
    url = f"http://{cluster.new_address()}:7400"
    for command in ("status", "watch"):
        error = failure(cluster, command, "--controller", url)
        assert error.startswith(f"Error: Cannot reach the controller at {url} ")
        assert error.count("\n") == 1


@pytest.mark.extended
def test_a_node_is_drained_and_forgotten_and_the_cluster_shut_down(cluster):
    cluster.start(nodes=2)
    cluster.deploy("a", http_app(replicas=2))
    n1, n2 = cluster.nodes.values()
    reloads = n1.reloads()
    cli(cluster, "reload", "n1")
    cluster.wait(lambda: n1.reloads() == reloads + 1)

    assert "can be switched off" in cli(cluster, "drain", "n2", "--wait").stdout
    n2.assert_no_leftovers()
    cli(cluster, "undrain", "n2", "--wait")
    assert n2.get("/a").status == 200
    assert "n2" in failure(cluster, "forget", "n2")

    cli(cluster, "shutdown")
    cluster.assert_no_leftovers()
    cli(cluster, "resume")
    cluster.wait(lambda: n1.get("/a").status == 200)

    n2.power_off()
    cluster.wait(lambda: cli(cluster, "forget", "n2", check=False).returncode == 0)
    assert cluster.status()["nodes"].keys() == {"n1"}


@pytest.mark.extended
def test_a_wait_outlasts_a_restart_of_the_controller(cluster):
    cluster.start(nodes=1)
    file = cluster.app_file({"a": http_app(env={"UNHEALTHY": "1"})})
    waiting = cluster.spawn_cli("apply", file, "--wait")
    cluster.wait(lambda: "0/1 ready" in waiting.log)
    cluster.controller.restart(kill=True)
    cluster.wait(lambda: cluster.replicas("a", None)[0].stats())
    cluster.replicas("a", None)[0].set(healthy=True)
    assert waiting.exit_code() == 0, waiting.log
    assert cluster.node.get("/a").status == 200


def test_a_backup_is_private_and_restores_on_another_controller(cluster):
    cluster.start(nodes=0)
    cluster.put("kept", {"targets": []})
    file = cluster.directory / "backup.json"
    file.write_text("an older backup")
    cli(cluster, "backup", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "Cannot write" in failure(cluster, "backup", "no/such/directory")

    other = cluster.add_controller()
    assert "1 app." in cli(cluster, "restore", file, "--controller", other.url).stdout
    assert other.api("GET", "/v1/apps/kept").status == 200
    assert "backup" in failure(cluster, "restore", "-", "--force", input="{}")


def test_a_controller_tells_systemd_and_makes_a_token_that_the_cli_finds(cluster):
    url, unset = f"{cluster.new_address()}:7400", {"TOWPATH_TOKEN": ""}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0towpath-{cluster.token}")
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@towpath-{cluster.token}", "TOWPATH_LISTEN": url}
        controller = cluster.spawn_cli("controller", env=env | unset)
        assert systemd.recv(100) == b"READY=1"
        token = cli(cluster, "token", env=unset).stdout.strip()
        assert "No apps yet" in cli(cluster, "status", "--controller", url, "--token", token).stdout
        assert controller.stop() == 0
        assert systemd.recv(100) == b"STOPPING=1"
