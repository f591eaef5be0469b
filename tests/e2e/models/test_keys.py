"""Keys, their limits and the totals of usage, on real controllers, proxies and gateways."""

import json
import shutil
from contextlib import nullcontext

import pytest

from tests.harness import web
from tests.harness.chats import CHAT, ChatLoad, chat, chat_body, gateways, model_app
from tests.harness.etcd import Etcd
from towpath.client import ApiError, Client
from towpath.gateway.files import OTHER_NODES, WORKERS
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER, standing_pin


def make_key(cluster, name, **fields):
    """The secret, once every node takes it. The probe is a listing, which uses no limit."""
    secret = cluster.call("POST", "/v1/keys", {"name": name, **fields})["secret"]
    wait_for_status(cluster, None, 401)
    wait_for_status(cluster, secret, 200)
    return secret


def wait_for_status(cluster, key, status):
    headers = {"x-api-key": key} if key else {}
    for node in cluster.nodes.values():
        cluster.wait(
            lambda node=node: node.get("/v1/models", headers=headers).status == status,
            f"{status} on {node.name}",
        )


def usage(cluster):
    """Requests by key and model. Each reply of the test server has the same usage."""
    rows = cluster.call("GET", "/v1/usage")["usage"]
    for row in rows:
        metered = row["requests"] - row["unmetered"]
        tokens = row["input_tokens"], row["output_tokens"], row["cached_tokens"]
        assert tokens == (7 * metered, 3 * metered, 2 * metered)
    return {(row["key"], row["model"]): row["requests"] for row in rows}


def wait_for_usage(cluster, expected):
    cluster.wait(lambda: usage(cluster) == expected, f"usage of {expected}")


def test_the_commands_make_keys_that_open_models_and_show_their_usage(cluster):
    cluster.start(nodes=[{}, {"proxy": "builtin"}])
    idle = {"min": 0, "max": 1, "idle_after": 0}
    cluster.apply({"a": model_app("alpha", "é è"), "b": model_app("beta", replicas=idle)})
    nodes = list(cluster.nodes.values())
    wait_for_status(cluster, None, 200)
    assert chat(cluster.node, "é è").status == 200
    before = [(node.status()["proxy"], gateways(node)) for node in nodes]

    models = ["--models", "alpha", "--models", "é è"]
    made = cluster.cli("key", "create", "ci", *models, "--expires", "30d")
    (secret,) = made.stdout.splitlines()
    assert "first key" in made.stderr and secret not in made.stderr
    assert f"{cluster.node.url}/v1" in made.stderr
    wait_for_status(cluster, None, 401)
    for node in nodes:
        assert chat(node, "alpha", key=secret).status == 200
        assert chat(node, "alpha", key=secret, stream=True).status == 200
        assert node.get("/v1/models/%C3%A9%20%C3%A8", headers={"x-api-key": secret}).status == 200
        assert chat(node, "beta", key=secret).json["error"]["code"] == "model_not_found"
        assert chat(node, "alpha", key=secret + "x").json["error"]["code"] == "invalid_api_key"

    wait_for_usage(cluster, {("", "é è"): 1, ("ci", "alpha"): 4})
    assert json.loads(cluster.cli("usage", "--since", "30d", "--json").stdout)[1] == {
        "key": "ci",
        "model": "alpha",
        "requests": 4,
        "unmetered": 0,
        "estimated": 0,
        "input_tokens": 28,
        "output_tokens": 12,
        "cached_tokens": 8,
        "cost": 0,
    }
    assert cluster.cli("usage").stdout.splitlines()[2].split() == [
        "ci",
        "alpha",
        "4",
        "28",
        "12",
        "8",
    ]
    metrics = cluster.api("GET", "/metrics").text
    assert 'towpath_model_output_tokens_total{key="ci",model="alpha"} 12.0' in metrics
    assert 'towpath_model_first_token_seconds_count{model="alpha"} 2.0' in metrics

    cluster.wait(lambda: cluster.app("b")["state"] == "IDLE", "b to be idle")
    _, alpha, beta, _ = (line.split() for line in cluster.cli("models").stdout.splitlines())
    assert alpha == ["alpha", "a", "LOADED", cluster.replicas("a")[0].node.name]
    assert beta == ["beta", "b", "IDLE", "-"]

    cluster.cli("key", "revoke", "ci")
    wait_for_status(cluster, secret, 401)
    assert chat(cluster.node, "alpha").status == 401
    assert "REVOKED" in cluster.cli("key", "list").stdout
    assert before == [(node.status()["proxy"], gateways(node)) for node in nodes]
    for path in cluster.directory.rglob("*"):
        assert not path.is_file() or secret.encode() not in path.read_bytes(), path


def test_bad_input_for_keys_and_usage_is_refused_with_its_field(single):
    for fields in (
        {"name": "a/b"},
        {"models": []},
        {"requests_per_minute": 0},
        {"tokens_per_day": 2**70},
        {"expires": "soon"},
        {"expires": 0},
        {"secret": "mine"},
    ):
        reply = single.api("POST", "/v1/keys", json={"name": "ci", **fields})
        assert (reply.status, [reply.json["field"]]) == (422, list(fields))
    assert single.api("GET", "/v1/usage?since=-1h").json["field"] == "since"
    assert single.api("DELETE", "/v1/keys/nobody").status == 404
    assert single.call("GET", "/v1/keys") == {"keys": []}


def test_limits_hold_over_the_cluster_and_across_restarts(cluster):
    cluster.start(nodes=2).deploy("a", model_app("m"))
    first, second = cluster.nodes.values()
    by_requests = make_key(cluster, "requests", requests_per_minute=4)
    by_tokens = make_key(cluster, "tokens", tokens_per_day=25)
    assert [chat(first, "m", key=by_requests).status for _ in range(6)] == [200] * 4 + [429] * 2
    assert [chat(first, "m", key=by_tokens).status for _ in range(4)] == [200] * 3 + [429]

    def refused(key):
        reply = chat(second, "m", key=key)
        assert reply.status in (200, 429), reply
        return reply.status == 429 and int(reply.headers["retry-after"]) > 0

    other_nodes = second.state_dir / "gateway" / OTHER_NODES
    cluster.wait(lambda: other_nodes.read_text().count(":30}") == 1, "n2 to hear of n1's use")
    cluster.wait(lambda: refused(by_requests) and refused(by_tokens), "n2 to refuse both keys")
    assert len(cluster.journal("post")) == 7

    cluster.controller.restart(kill=True)
    second.restart(kill=True)
    second.wait_ready()
    assert refused(by_tokens)


def test_a_spent_limit_holds_on_a_machine_that_replaces_its_node(cluster):
    cluster.start().deploy("a", model_app("m"))
    key = make_key(cluster, "tokens", tokens_per_day=10)
    assert [chat(cluster.node, "m", key=key).status for _ in range(2)] == [200, 429]
    cluster.wait(lambda: "spent/" in cluster.api("GET", "/v1/backup").text, "it to be heard")
    cluster.call("POST", "/v1/shutdown")
    cluster.wait(lambda: cluster.status()["state"] == "SHUT_DOWN", "the node to be empty")

    cluster.node.stop()
    shutil.rmtree(cluster.node.state_dir)
    cluster.controller.restart(kill=True)
    cluster.wait(lambda: cluster.node.status()["state"] == "SILENT", "its name to be free")
    cluster.node.start()

    wait_for_status(cluster, key, 200)
    assert chat(cluster.node, "m", key=key).status == 429


async def test_a_reader_cannot_go_round_the_keys(cluster):
    asleep = model_app("z", replicas={"min": 0, "max": 1, "idle_after": 0})
    apps = {"free": model_app("f"), "limited": model_app("l", max_ongoing_requests=2)}
    cluster.start().apply(apps | {"asleep": asleep, "plain": model_app(max_ongoing_requests=2)})
    cluster.wait(lambda: cluster.app("asleep")["state"] == "IDLE", "the app to be idle")
    cluster.put("asleep", model_app("z", replicas={"min": 0, "max": 1}))
    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    client_key = cluster.call("GET", "/v1/client-key", token=reader)
    assert client_key["models_key"] is None

    def pinned_by_hand():
        pin = standing_pin(client_key["key"], "free/http", cluster.replicas("free")[0].id)
        headers = {GROUP_HEADER: "free/http", PIN_HEADER: pin}
        return web.request("GET", f"{cluster.node.peer_url}/x", headers=headers).status

    def reserved_by_hand():
        slot = {"group": "limited/http", "target": cluster.replicas("limited")[0].id, "ttl_s": 1}
        url = f"{cluster.node.agent_url}/v1/reservations/{'0' * 32}"
        headers = {"Authorization": f"Bearer {client_key['key']}"}
        return web.request("PUT", url, json=slot, headers=headers).status

    async def call(client, app):
        async with client.app(app).choose_replica(timeout_s=30) as selection:
            return (await selection.dispatch("POST", CHAT, json=chat_body("any"))).status

    assert (pinned_by_hand(), reserved_by_hand()) == (200, 200)
    make_key(cluster, "ci")
    cluster.wait(lambda: pinned_by_hand() == 503, "the reader's pin to be refused")
    assert reserved_by_hand() == 403
    assert cluster.api("POST", "/v1/apps/asleep/wake", token=reader).status == 403
    assert cluster.api("GET", "/v1/keys", token=reader).status == 403
    async with Client(cluster.controller.url, reader) as client:
        assert await call(client, "plain") == 200
        for app in ("free", "limited", "asleep"):
            with pytest.raises(ApiError, match="need a key"):
                await call(client, app)
    async with Client(cluster.controller.url, cluster.token) as client:
        assert [await call(client, app) for app in ("free", "limited", "asleep")] == [200] * 3


def test_a_restore_into_an_empty_store_keeps_revocations_and_usage(cluster):
    cluster.start().deploy("a", model_app("m"))
    kept, revoked = make_key(cluster, "kept"), make_key(cluster, "revoked")
    assert chat(cluster.node, "m", key=revoked).status == 200
    wait_for_usage(cluster, {("revoked", "m"): 1})
    saved = cluster.call("GET", "/v1/backup")
    assert chat(cluster.node, "m", key=kept).status == 200
    cluster.call("DELETE", "/v1/keys/revoked")
    wait_for_status(cluster, revoked, 401)

    cluster.controller.kill()
    shutil.rmtree(cluster.controller.state_dir)
    cluster.node.restart()
    cluster.controller.start()
    cluster.call("POST", "/v1/restore", saved)

    def revoked_again():
        assert chat(cluster.node, "m", key=revoked).status == 401
        return [key["state"] for key in cluster.call("GET", "/v1/keys")["keys"]][-1] == "REVOKED"

    cluster.wait(revoked_again, "the node to tell of the revocation")
    assert chat(cluster.node, "m", key=kept).status == 200
    wait_for_usage(cluster, {("revoked", "m"): 1, ("kept", "m"): 2})


@pytest.mark.parametrize("store", ["etcd", pytest.param("sqlite", marks=pytest.mark.extended)])
def test_totals_are_exact_when_controllers_and_agents_are_killed_under_load(cluster, store):
    with Etcd(cluster.directory / "etcd") if store == "etcd" else nullcontext() as etcd:
        shared = {"controllers": 2, "store": etcd.store(), "lease_ttl": 3} if etcd else {}
        cluster.start(nodes=2, **shared).deploy("a", model_app("m"))
        wait_for_status(cluster, None, 200)
        with ChatLoad(cluster.nodes.values(), "m") as load:
            for node in cluster.nodes.values():
                load.more()
                leader = cluster.wait(lambda: leading(cluster), "a leader")
                leader.kill()
                load.more()
                node.restart(kill=True)
                leader.start()
                counted = len(load.answered)
                cluster.wait(lambda n=counted: usage(cluster)["", "m"] > n, "new totals")
        assert not load.failures
        total = {("", "m"): len(load.answered)}
        wait_for_usage(cluster, total)

        # Once the gateways have ended, only the store has their totals.
        cluster.delete("a")
        records = f"n*/gateway/{WORKERS}/*.json"
        cluster.wait(lambda: not list(cluster.directory.glob(records)), "the gateways to end")
        for controller in cluster.controllers:
            controller.restart(kill=True)
        wait_for_usage(cluster, total)


def leading(cluster):
    for controller in cluster.controllers:
        if controller.api("GET", "/healthz").json.get("status") == "leader":
            return controller
    return None


@pytest.mark.parametrize("limit", [None, 1])
def test_a_rollout_that_changes_served_model_fails_no_request(single, limit):
    def served_as(name):
        fields = {"served_model": name, "env": {"SERVED_MODEL": name or "alpha"}}
        return model_app("alpha", replicas=2, max_ongoing_requests=limit, **fields)

    single.deploy("a", served_as(None))
    wait_for_status(single, None, 200)
    with ChatLoad([single.node] * 3, "alpha") as load:
        for name in ("old", "new"):
            load.more()
            single.deploy("a", served_as(name))
        load.more()
    assert not load.failures
    assert {post["model"] for post in single.journal("post")} == {"alpha", "old", "new"}
