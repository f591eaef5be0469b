"""From an app file to running replicas."""

import json
import shlex

import pytest

from tests.harness.apps import REPLICA, http_app
from tests.harness.processes import alive
from tests.harness.traffic.load import Load

TYPED = {
    "OCTAL": "007",
    "VERSION": "1.10",
    "COUNTRY": "no",
    "FLAG": "True",
    "DATE": "2024-01-01",
    "LARGE": "1e3",
    "SHELL_LIKE": "$HOME `id` $(id)",
    "WORDS": "naïve 日本語",
}


def test_the_same_file_20_times_changes_nothing(shared):
    apps = {"chat": http_app(replicas=2), "old": {"targets": [shared.serve("old")]}}
    shared.apply(apps)

    def everything():
        cursor = shared.watch("TARGET_GROUPS")["cursor"]
        return cursor, shared.replicas("chat", None), shared.node.haproxy(), shared.events()

    before, reloads = everything(), shared.node.reloads()
    for _ in range(20):
        assert {change["action"] for change in shared.apply(apps).values()} == {"unchanged"}
    assert everything() == before
    assert shared.node.reloads() == reloads


def test_a_spec_that_was_read_back_applies_as_unchanged(shared):
    shared.deploy("chat", http_app(replicas={"min": 1, "max": 2}, memory="1MiB", canary="5%"))
    assert shared.put("chat", shared.call("GET", "/v1/apps/chat"))["action"] == "unchanged"


@pytest.mark.parametrize(
    ("bad", "status", "field"),
    [
        (http_app(replicas=-1), 422, "apps.bad.replicas"),
        (http_app(replcas=2), 422, "apps.bad.replcas"),
        (http_app(route="/-/x"), 422, "apps.bad.route"),
        (http_app(route="/taken/"), 409, "apps.bad.route"),
    ],
)
def test_an_apply_is_all_or_nothing(shared, bad, status, field):
    shared.apply({"taken": http_app(replicas=0), "kept": http_app(replicas=0)})
    before = shared.call("GET", "/v1/apps")
    apps = {"kept": http_app("2"), "good": http_app(), "bad": bad}
    reply = shared.api("POST", "/v1/apply", json={"apps": apps})
    assert (reply.status, reply.json["field"]) == (status, field)
    assert shared.call("GET", "/v1/apps") == before


def test_two_apps_can_swap_routes_in_one_apply(shared):
    shared.apply({"a": http_app(route="/x"), "b": http_app(route="/y")})
    assert shared.api("PUT", "/v1/apps/a", json=http_app(route="/y")).status == 409
    shared.apply({"a": http_app(route="/y"), "b": http_app(route="/x")})
    assert [shared.node.get(path).json["app"] for path in ("/x", "/y")] == ["b", "a"]


def test_only_prune_removes_other_apps(shared):
    shared.apply({"a": http_app(), "b": http_app()})
    (replica,) = shared.replicas("b")
    shared.apply({"a": http_app()})
    assert shared.node.get("/b").status == 200
    assert shared.apply({"a": http_app()}, prune=True)["b"]["action"] == "deleted"
    shared.wait(lambda: "b" not in shared.status()["apps"])
    assert shared.node.get("/b").status == shared.api("GET", "/v1/apps/b").status == 404
    assert not alive(replica.pid)


def test_routes_counts_and_limits_change_without_a_restart(shared):
    shared.deploy("chat", http_app())
    (replica,) = shared.replicas("chat")
    workers = shared.node.haproxy()
    with Load(shared.urls, "/chat") as load:
        for fields in (
            {"replicas": 2},
            {"replicas": 2, "max_ongoing_requests": 8, "max_queued_requests": 50},
            {"replicas": 2, "balance": "model", "strip_prefix": False, "drain_timeout": "1m"},
        ):
            assert shared.deploy("chat", http_app(**fields))["action"] == "updated"
            load.more()
    load.assert_clean()
    shared.deploy("chat", http_app(replicas=2, route="/talk"))
    assert [shared.node.get(path).status for path in ("/chat", "/talk")] == [404, 200]
    assert replica in shared.replicas("chat")
    assert shared.node.haproxy() == workers


def test_a_dry_run_tells_what_would_restart_and_does_nothing(shared):
    shared.apply({name: http_app(replicas=2) for name in ("new_code", "new_route", "same")})
    before = shared.call("GET", "/v1/apps"), shared.watch("TARGET_GROUPS")
    apps = {
        "new_code": http_app("2", replicas=2),
        "new_route": http_app(replicas=2, route="/moved"),
        "same": http_app(replicas=2),
        "added": http_app(),
    }
    changes = shared.call("POST", "/v1/apply?dry_run=1", {"apps": apps})["apps"]
    assert {name: (change["action"], change["restarts"]) for name, change in changes.items()} == {
        "new_code": ("rollout", 2),
        "new_route": ("updated", 0),
        "same": ("unchanged", 0),
        "added": ("created", 0),
    }
    assert (changes["new_code"]["fields"], changes["new_route"]["fields"]) == (["env"], ["route"])
    assert (shared.call("GET", "/v1/apps"), shared.watch("TARGET_GROUPS")) == before


@pytest.mark.extended
def test_a_file_from_windows_brings_env_to_the_replica_as_typed(shared, tmp_path):
    lines = ["apps:", "  chat:", f"    command: {json.dumps(REPLICA)}", "    env:"]
    lines += [f"      {name}: {value}" for name, value in TYPED.items()]
    windows, clean = tmp_path / "windows.yaml", tmp_path / "clean.yaml"
    windows.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    clean.write_bytes("\n".join(lines).encode())
    shared.cli("apply", windows, "--wait")
    env = shared.node.get("/chat/env").json["env"]
    assert {name: env[name] for name in TYPED} == TYPED
    assert "unchanged" in shared.cli("apply", clean).stdout


def test_a_replica_learns_who_it_is_but_not_the_token(shared, tmp_path):
    shared.deploy("chat", http_app(command=shlex.join(REPLICA), cwd=str(tmp_path)))
    (replica,) = shared.replicas("chat")
    told = shared.node.get("/chat/env").json
    expected = {
        "HOST": shared.node.address,
        "PORT": str(replica.port),
        "TOWPATH_APP": "chat",
        "TOWPATH_REPLICA": replica.id,
        "TOWPATH_NODE": "n1",
        "XDG_STATE_HOME": shared.env["XDG_STATE_HOME"],
    }
    assert told["env"].items() >= expected.items()
    assert told["cwd"] == str(tmp_path)
    assert shared.token not in str(told)
    assert replica.stats()["pid"] == replica.pid


def test_nothing_but_health_is_open_without_the_token(shared):
    for token in ("", "wrong"):
        assert shared.api("PUT", "/v1/apps/chat", json=http_app(), token=token).status == 401
        assert shared.api("GET", "/v1/watch/TARGET_GROUPS", token=token).status == 401
    assert shared.api("GET", "/healthz", token="").status == 200
    assert shared.status()["apps"] == {}


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"command": "a", "command": "b"}'],
    ids=["empty", "cut", "list", "binary", "deep", "duplicate key"],
)
def test_a_bad_body_gets_a_sentence(shared, body):
    reply = shared.api("PUT", "/v1/apps/chat", body=body)
    assert reply.status in (400, 422)
    assert "\n" not in reply.json["error"]
    assert shared.status()["apps"] == {}


def test_what_was_acknowledged_survives_a_kill(cluster):
    cluster.start(nodes=0)
    for number in range(20):
        cluster.put(f"app{number}", http_app(number))
    cluster.call("DELETE", "/v1/apps/app0")
    cluster.call("POST", "/v1/apps/app1/scale", {"replicas": 3})
    cluster.controller.restart(kill=True)
    apps = cluster.call("GET", "/v1/apps")["apps"]
    assert apps.keys() == {f"app{number}" for number in range(1, 20)}
    assert apps["app1"]["replicas"] == 3


def test_a_second_controller_on_one_directory_is_refused(shared):
    listen = f"{shared.new_address()}:7400"
    directory = shared.controller.state_dir
    result = shared.cli("controller", "--listen", listen, "--state-dir", directory, check=False)
    assert result.returncode != 0
    assert str(directory) in result.stderr
    assert "Traceback" not in result.stderr
    shared.deploy("chat", http_app())
