"""A released cluster on several machines is upgraded under load, and ends up encrypted."""

from contextlib import ExitStack

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import ChatLoad, GatedStream, bearer, model_app
from tests.harness.etcd import Etcd
from tests.harness.traffic.load import Load
from tests.upgrade.released import Release, upgrade


@pytest.mark.timeout(480)
@pytest.mark.parametrize("store", ["sqlite", pytest.param("etcd", marks=pytest.mark.extended)])
def test_an_upgrade_needs_no_setting_and_fails_no_request(cluster, network, tmp_path, store):
    old = Release(tmp_path / "old")
    with ExitStack() as stack:
        if store == "etcd":
            etcd = stack.enter_context(Etcd(tmp_path / "etcd", ip=network.hub.address))
            cluster.settings["store"] = etcd.store()
        for _ in range(2 if store == "etcd" else 1):
            controller = cluster.add_controller(env=old.env, wait=False)
            controller.speaks_plain = True
            cluster.wait(lambda each=controller: each.api("GET", "/v1/status").status == 200)
        agent = {"TOWPATH_TOKEN": cluster.call("POST", "/v1/tokens", {"role": "agent"})["token"]}
        nodes = [cluster.add_node(env=old.env | agent) for _ in range(2)]
        limited = {"replicas": 2, "max_ongoing_requests": 8}
        cluster.apply({"chat": model_app("m", **limited), "site": http_app(**limited)})
        key = cluster.call("POST", "/v1/keys", {"name": "team"})["secret"]
        site = cluster.replicas("site")

        def plain_status():
            url = f"{cluster.controller.url}/v1/status"
            return web.request("GET", url, headers=bearer(cluster.token)).status

        def open_models():
            return [web.accepts(r.node.address, r.port) for r in cluster.replicas("chat", None)]

        stream = GatedStream(nodes[0], "m", key=key)
        with Load(cluster.urls, "/site") as load, ChatLoad(nodes, "m", key=key) as chats:
            for daemon in (*reversed(cluster.controllers), nodes[0]):
                upgrade(daemon)
                cluster.settle()
                chats.more()
            cluster.wait(lambda: "until n2 run this release" in str(cluster.status()["notes"]))
            assert (plain_status(), open_models()) == (200, [True, True])

            for controller in cluster.controllers:
                controller.speaks_plain = False
            upgrade(nodes[1])
            cluster.wait(lambda: plain_status() == 426, "TLS to be required")
            cluster.wait(lambda: open_models().count(False) == 2, "guarded replicas")
            stream.finish()
            cluster.wait(lambda: open_models() == [False, False], "the open ones to stop")
            chats.more()
        load.assert_clean()
        assert not chats.failures
        assert cluster.replicas("site") == site
        assert not cluster.status()["notes"]
