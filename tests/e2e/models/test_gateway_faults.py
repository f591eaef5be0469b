"""The one endpoint while daemons die, are upgraded or drain."""

import shutil
import signal
from pathlib import Path

import towpath
from tests.harness.chats import ChatLoad, GatedStream, chat, gateways, model_app
from tests.harness.waiting import holds


def counted(cluster, field="requests") -> int:
    return sum(row[field] for row in cluster.call("GET", "/v1/usage")["usage"])


def next_release(directory) -> Path:
    """A copy of Towpath in which the gateway and the proxy's config both differ."""
    package = shutil.copytree(Path(towpath.__file__).parent, directory / "towpath")
    gateway, config = package / "gateway/request.py", package / "haproxy/templates/haproxy.cfg.j2"
    gateway.write_text(gateway.read_text().replace("has no such path", "is upgraded"))
    config.write_text("# Upgraded.\n" + config.read_text())
    return directory


def test_killing_the_agent_and_the_controller_fails_no_request_and_loses_no_usage(cluster):
    node = cluster.start().node
    cluster.deploy("a", model_app("alpha"))
    before, stream = node.wait_gateway(), GatedStream(node, "alpha")

    with ChatLoad([node], "alpha") as load:
        load.more()
        cluster.controller.kill()
        node.kill()
        load.more()
        node.start()
        load.more()
        cluster.controller.start()
        node.wait_ready()
        load.more()
    stream.finish()

    assert not load.failures
    assert [worker.pid for worker in gateways(node)] == before == node.wait_gateway()
    cluster.wait(lambda: counted(cluster) == len(load.answered) + 1, "every request to be counted")
    assert counted(cluster, "output_tokens") == 3 * counted(cluster)


def test_an_upgrade_a_reload_and_a_drain_cut_no_stream(cluster, tmp_path):
    node = cluster.start(nodes=[{}, {"label": {"runs": "models"}}]).node
    cluster.deploy("a", model_app("alpha", node_labels={"runs": "models"}))
    (old,) = node.wait_gateway()
    node.env["PYTHONPATH"] = str(next_release(tmp_path / "release"))

    with ChatLoad([node], "alpha") as load:
        across_upgrade = GatedStream(node, "alpha")
        node.restart()
        cluster.wait(lambda: "is upgraded" in node.get("/v1").text, "the new gateway to serve")
        cluster.wait(lambda: len(node.haproxy()) == 3, "a new HAProxy worker beside the old one")
        across_reload = GatedStream(node, "alpha")
        node.restart(gateway_workers=2)
        cluster.wait(lambda: len(node.wait_gateway()) == 2, "two workers to serve")
        node.reload()
        load.more()
        across_upgrade.finish()
        across_reload.finish()
        cluster.wait(lambda: old not in [w.pid for w in gateways(node)], "the old worker to exit")
    across_drain = GatedStream(node, "alpha")
    node.drain(wait=False)
    cluster.wait(lambda: node.get("/-/healthz").status == 503, "the drain to begin")
    holds(lambda: node.status()["proxy"]["state"] == "DRAINING", "the drain waits", for_s=2)
    across_drain.finish()
    node.wait_drained()

    assert not load.failures
    cluster.wait(lambda: not gateways(node), "the drained node's gateway to exit")
    cluster.wait(lambda: counted(cluster) == len(load.answered) + 3, "every request to be counted")


def test_a_killed_gateway_comes_back_without_a_controller_and_its_totals_count_once(cluster):
    node = cluster.start().node
    cluster.deploy("a", model_app("alpha"))
    key = cluster.call("POST", "/v1/keys", {"name": "k"})["secret"]
    cluster.wait(lambda: node.get("/v1/models").status == 401, "the key to be needed")
    cluster.controller.kill()
    records = node.state_dir / "gateway/workers"

    def saved():
        return sum(path.read_text().count('"requests":1') for path in records.glob("*.json"))

    for lives in (1, 2):
        assert chat(node, "alpha", key=key).status == 200
        cluster.wait(lambda: saved() == lives, "the totals to be saved")  # noqa: B023
        gateways(node)[0].kill()
        cluster.wait(lambda: node.get("/v1/models").status == 401, "the gateway to be back")
    node.restart(kill=True)
    cluster.controller.start()

    cluster.wait(lambda: len(list(records.iterdir())) == 1, "the dead workers' records to go")
    assert counted(cluster) == 2


def test_after_a_reboot_without_a_controller_the_endpoint_serves_and_needs_its_key(cluster):
    node = cluster.start().node
    key = cluster.call("POST", "/v1/keys", {"name": "k"})["secret"]
    cluster.deploy("a", model_app("alpha"))
    node.stop(signal.SIGTERM)  # This makes the agent save its state.
    cluster.controller.kill()
    node.power_off()

    node.start()

    cluster.wait(lambda: chat(node, "alpha", key=key).status == 200, "the model to be served")
    assert chat(node, "alpha").status == 401


def test_a_node_that_stops_for_good_reports_its_last_usage(cluster):
    node = cluster.start(nodes=[{"node_stop_timeout": 0.01}]).node
    cluster.deploy("a", model_app("alpha"))
    node.wait_gateway()
    assert chat(node, "alpha").status == 200
    assert node.stop(signal.SIGUSR1) == 0
    assert counted(cluster) == 1
