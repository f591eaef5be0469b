"""Keys reach every gateway, with or without its agent, and an app's own route asks for them."""

import pytest

from tests.e2e.disruptions import wait_saved
from tests.harness import web
from tests.harness.chats import CHAT, ChatLoad, await_models, chat, chat_body, gateways, model_app

SLEEP = {"request": "POST /sleep?level=1", "wake": "POST /v1/wake_up"}
both_proxies = pytest.mark.parametrize("proxy", ["haproxy", "builtin"])


def create(cluster, name, **fields) -> str:
    made = cluster.call("POST", "/v1/keys", {"name": name, **fields})
    assert not [warning for warning in made["warnings"] if "not reached" in warning]
    return made["secret"]


def bearer(key) -> dict:
    return {"Authorization": f"Bearer {key}"} if key else {}


def own_chat(node, key=None, route="/a", **members) -> web.Reply:
    return node.post(route + CHAT, json=chat_body("m", **members), headers=bearer(key))


def test_a_node_whose_agent_is_down_takes_keys_and_tells_of_a_dead_gateway(cluster):
    node = cluster.start().node
    cluster.deploy("a", model_app("m", route="/a"))
    assert (chat(node, "m").status, own_chat(node).status) == (200, 200)
    wait_saved(node)
    node.kill()

    kept, revoked = create(cluster, "kept"), create(cluster, "revoked")
    assert (chat(node, "m").status, own_chat(node).status) == (401, 401)
    assert chat(node, "m", key=revoked).status == 200
    done = cluster.cli("key", "revoke", "revoked")
    assert (done.stdout, done.stderr) == ("revoked: revoked\n", "")
    assert (chat(node, "m", key=revoked).status, own_chat(node, revoked).status) == (401, 401)

    assert node.get("/-/healthz").status == 200
    gateways(node)[0].kill()
    cluster.wait(lambda: node.get("/-/healthz").status == 503, "the dead gateway to show")

    # The agent's saved state knows of no key, and no controller corrects it.
    cluster.controller.kill()
    node.start()
    cluster.wait(lambda: node.get("/-/healthz").status == 200, "a new gateway")
    assert [chat(node, "m", key=key).status for key in (kept, revoked, None)] == [200, 401, 401]


def test_the_commands_name_a_node_that_cannot_be_reached_until_it_has_the_keys(cluster):
    cluster.start(nodes=[{"label": {"runs": "models"}}, {}])
    cluster.deploy("a", model_app("m", node_labels={"runs": "models"}))
    near, far = cluster.nodes.values()
    await_models(cluster, "m")
    key = create(cluster, "ci")
    far.kill()
    far.freeze()

    done = cluster.cli("key", "revoke", "ci")

    assert "not yet on every node" in done.stdout and f"not reached {far.name}," in done.stderr
    assert chat(near, "m", key=key).status == 401
    assert f"not reached {far.name}," in cluster.cli("key", "list").stderr
    far.thaw()
    cluster.wait(lambda: "warnings" not in cluster.call("GET", "/v1/keys"), "the keys to arrive")
    assert chat(far, "m", key=key).status == 401


@both_proxies
def test_a_crash_just_after_a_revocation_does_not_revive_the_key(cluster, proxy):
    node = cluster.start(agent={"proxy": proxy}).node
    cluster.deploy("a", model_app("m"))
    await_models(cluster, "m")
    key, saved = create(cluster, "ci"), node.state_dir / "agent.json"
    before = cluster.wait(lambda: '"ci"' in (text := saved.read_text()) and text, "a saved key")

    cluster.call("DELETE", "/v1/keys/ci")
    node.power_off()
    cluster.controller.kill()
    saved.write_text(before)  # The agent saves its state a moment later, which is too late here.
    node.start()

    cluster.wait(lambda: node.get("/-/healthz").status == 200, "the node to serve")
    assert chat(node, "m", key=key).status == 401


@both_proxies
def test_an_apps_own_route_asks_for_a_key_and_counts_like_the_endpoint(cluster, proxy):
    node = cluster.start(agent={"proxy": proxy}).node
    apps = {
        "a": model_app("m", "alias", route="/a", sleep=SLEEP),
        "hosted": model_app("h", hosts=["h.example"]),
        "opened": model_app("o", route="/o", needs_key=False, sleep=SLEEP),
    }
    cluster.apply(apps)
    await_models(cluster, "m")
    key = create(cluster, "ci", tokens_per_day=15)
    narrow, other = create(cluster, "narrow", models=["alias"]), create(cluster, "other")

    assert [own_chat(node, each).status for each in (None, "wrong", narrow)] == [401, 401, 403]
    hosted = [node.get("/", headers={"host": "h.example"} | bearer(k)) for k in (None, other)]
    assert [reply.status for reply in hosted] == [401, 200]
    assert (own_chat(node, route="/o").status, chat(node, "o").status) == (200, 401)
    for path in ("/a/sleep", "/a//%53leep/", "/o/sleep", "/o/v1/wake_up", "/v1/wake_up"):
        assert node.post(path, json=chat_body("m"), headers=bearer(other)).status == 404, path
    assert len(cluster.journal("post")) == 1

    assert b"usage" not in own_chat(node, key, stream=True).body
    assert [own_chat(node, key).status for _ in range(2)] == [200, 429]
    assert "authorization" not in map(str.lower, cluster.journal("post")[-1]["headers"])

    def counted():
        rows = cluster.call("GET", "/v1/usage")["usage"]
        return [(r["model"], r["requests"], r["output_tokens"]) for r in rows if r["key"] == "ci"]

    cluster.wait(lambda: counted() == [("m", 2, 6)], "the route's usage")


def test_no_request_fails_while_an_apps_route_gains_and_loses_its_key(cluster):
    node = cluster.start().node
    cluster.deploy("a", model_app(route="/a"))
    with ChatLoad([node] * 2, "m", path=f"/a{CHAT}") as load:
        for models, needs_key in ((["m"], True), (["m"], False), (["m"], True), ([], True)):
            load.more()
            cluster.deploy("a", model_app(*models, route="/a", needs_key=needs_key))
        cluster.wait(lambda: not gateways(node), "the gateway to end")
        load.more()
    assert not load.failures
