"""Servers as people run them, reached through the proxy with no setting for it."""

import shlex
import sys

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.traffic.load import Load
from towpath.system.network import try_bind

NODES = [{"proxy": "haproxy"}, {"proxy": "builtin"}]


def test_a_directory_of_http_server_redirects_within_its_route(shared, tmp_path):
    (tmp_path / "guide").mkdir()
    command = f"{sys.executable} -m http.server $PORT --bind $HOST"
    shared.deploy("docs", {"command": command, "cwd": str(tmp_path)})
    for node in shared.nodes.values():
        location = node.get("/docs/guide").headers["location"]
        assert (location, node.get(location).status) == ("/docs/guide/", 200)


def test_one_app_has_its_own_request_timeout_and_changing_it_restarts_nothing(shared):
    shared.apply({"quick": http_app(), "usual": http_app()})
    change = shared.deploy("quick", http_app(request_timeout="300ms"))
    assert (change["action"], change["fields"]) == ("updated", ["request_timeout"])
    for node in shared.nodes.values():
        assert node.post("/quick?delay=30").status == 504
        assert node.post("/usual?delay=0.6").status == 200


def test_a_target_may_be_localhost(shared):
    port = try_bind("127.0.0.1", 0)
    shared.serve("mine", ip="127.0.0.1", port=port)
    shared.deploy("local", {"targets": [f"localhost:{port}"]})
    assert list(shared.targets("local")) == [f"127.0.0.1:{port}"]
    assert {node.get("/local").json["app"] for node in shared.nodes.values()} == {"mine"}


@pytest.mark.root
def test_a_target_follows_its_name_and_outlasts_a_failing_resolver(cluster):
    hosts, nsswitch = cluster.directory / "hosts", cluster.directory / "nsswitch.conf"
    hosts.write_text("")
    nsswitch.write_text("hosts: files\n")

    def point(*ips):
        # The file is bind-mounted, so it is overwritten in place, at one length.
        with hosts.open("r+") as file:
            file.write("".join(f"{ip} web\n" for ip in ips).ljust(200, "\n"))

    def served_by():
        return {cluster.node.get("/app").json["app"] for _ in range(8)}

    cluster.start()
    controller = cluster.controller
    mounts = [f"mount --bind {shlex.quote(str(f))} /etc/{f.name}" for f in (hosts, nsswitch)]
    script = " && ".join([*mounts, 'exec "$@"'])
    controller.command = ["unshare", "--mount", "sh", "-c", script, "sh", *controller.command]
    controller.restart()
    first, second = (cluster.serve(name).removesuffix(":8080") for name in ("first", "second"))

    change = cluster.put("app", {"targets": ["web:8080"]})
    assert "cannot resolve web" in change["warnings"][0]
    assert cluster.app("app")["blocked"]
    assert "cannot resolve web" in cluster.app("app")["message"]
    cluster.deploy("app", {"targets": [f"{first}:8080"]})
    point(first)
    with Load(cluster.urls, "/app") as load:
        cluster.deploy("app", {"targets": ["web:8080"]})
        load.more()
        point(second)
        cluster.wait(lambda: served_by() == {"second"}, "the new address")

        point()
        controller.restart()
        cluster.wait(lambda: "stays at" in "".join(cluster.app("app")["notes"]), "a note")
        assert served_by() == {"second"}

        cluster.deploy("app", {"targets": [f"{second}:8080"]})
        point(first)
        cluster.call("POST", "/v1/apps/app/rollback", {})
        cluster.wait(lambda: served_by() == {"first"}, "the name's present address")
    load.assert_clean()


def test_discovery_lists_replicas_whose_metrics_the_agent_fetches_with_their_key(shared):
    spec = http_app(metrics="/stats", probe_headers={"x-key": "$VERSION"}, replicas=2)
    shared.apply({"chat": spec, "plain": http_app()})
    token = shared.cli("token", "create", "--role", "reader").stdout.strip()
    found = [e for e in shared.call("GET", "/v1/sd/prometheus") if e["labels"]["role"] == "replica"]
    assert sorted(e["labels"]["replica"] for e in found) == [r.id for r in shared.replicas("chat")]
    for entry in found:
        url = f"http://{entry['targets'][0]}{entry['labels']['__metrics_path__']}"
        assert web.request("GET", url).status == 401
        echo = web.request("GET", url, headers={"Authorization": f"Bearer {token}"}).json
        assert (echo["replica"], echo["path"]) == (entry["labels"]["replica"], "/stats")
        assert echo["headers"]["x-key"] == echo["version"]
        assert token not in str(echo)

    (plain,) = shared.replicas("plain")
    url = f"{plain.node.agent_url}/v1/replicas/{plain.id}/metrics"
    assert web.request("GET", url, headers={"Authorization": f"Bearer {token}"}).status == 404
