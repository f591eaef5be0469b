"""When a request goes to its model's fallback, and whose usage it then is."""

import json
import signal

import pytest

from tests.harness.apps import behind_gate
from tests.harness.chats import ChatLoad, GatedStream, await_models, chat, logged, model_app
from tests.harness.servers.provider import KEY, Provider

PROXIES = pytest.mark.parametrize("proxy", ["haproxy", "builtin"])


def served_by(reply):
    assert reply.status == 200, reply
    return reply.headers["x-towpath-model"]


def failing(model, status, **fields):
    app = model_app(model, **fields)
    return app | {"env": app["env"] | {"STEERING": json.dumps({"status": status})}}


def test_errors_lead_along_the_list_but_only_to_models_that_the_key_opens(cluster):
    cluster.start()
    apps = {"a": failing("a", 500, fallback=["b", "d"]), "b": failing("b", 429, fallback=["c"])}
    apps |= {"c": model_app("c", price={"output": 1}), "d": model_app("d")}
    cluster.apply(apps | {"e": failing("e", 400, fallback=["d"])})
    keys = {
        name: cluster.call("POST", "/v1/keys", {"name": name, "models": list(name)})["secret"]
        for name in ("abcde", "ad", "ab")
    }
    await_models(cluster, "e", key=keys["abcde"])
    reply = chat(cluster.node, "a", key=keys["abcde"], stream=True)
    assert served_by(reply) == "c"
    assert served_by(chat(cluster.node, "a", key=keys["ad"])) == "d"
    assert (stopped := chat(cluster.node, "a", key=keys["ab"])).status == 429
    assert "The fallback c was skipped" in logged(cluster, stopped)["reason"]
    assert chat(cluster.node, "e", key=keys["abcde"]).status == 400
    entry = logged(cluster, reply)
    assert (entry["model"], entry["served_by"], entry["cost"]) == ("a", "c", 3e-6)
    assert entry["reason"] == "a: It answered 500. b: It answered 429."

    def booked():
        rows = cluster.call("GET", "/v1/usage")["usage"]
        return {(row["key"], row["model"], row["output_tokens"]) for row in rows}

    expected = {("abcde", "c", 3), ("ad", "d", 3), ("ab", "b", 0), ("abcde", "e", 0)}
    cluster.wait(lambda: booked() == expected, "each request to be booked once")


@PROXIES
def test_a_cold_start_costs_no_wait_and_the_model_still_wakes(cluster, proxy, tmp_path):
    cluster.start(nodes=[{"proxy": proxy}])
    idle = {"min": 0, "max": 1, "idle_after": 0}
    cold = model_app("cold", replicas=idle, fallback=["warm"], fallback_after=0)
    # A replica that started within the proxy's least wait would rightly get the first request.
    may_start = tmp_path / "go"
    cold["command"] = behind_gate(cold["command"], may_start)
    cluster.apply({"cold": cold, "warm": model_app("warm")})
    cluster.wait(lambda: cluster.app("cold")["state"] == "IDLE" and not cluster.replicas("cold"))
    cluster.put("cold", cold | {"replicas": idle | {"idle_after": "1h"}})
    await_models(cluster, "cold", "warm")
    assert served_by(chat(cluster.node, "cold")) == "warm"
    cluster.wait(lambda: cluster.app("cold")["replicas"], "one request to wake the model")
    may_start.touch()
    cluster.wait(lambda: served_by(chat(cluster.node, "cold")) == "cold")


@PROXIES
def test_only_the_wait_for_a_replica_is_bounded_and_not_its_answer(cluster, proxy):
    cluster.start(nodes=[{}, {}] if proxy == "haproxy" else [{"proxy": proxy}])
    busy = model_app("busy", max_ongoing_requests=1, fallback=["spare"], fallback_after=0.3)
    cluster.apply({"busy": busy, "spare": model_app("spare")})
    await_models(cluster, "busy", "spare")
    stream = GatedStream(cluster.node, "busy")
    for node in cluster.nodes.values():
        reply = chat(node, "busy")
        assert served_by(reply) == "spare" and logged(cluster, reply)["wait_s"] >= 0.29
    stream.finish()
    assert served_by(chat(cluster.node, "busy")) == "busy"

    cluster.put("busy", busy | {"fallback_after": "1h", "max_queued_requests": 0})
    cluster.settle()
    stream = GatedStream(cluster.node, "busy")
    with ChatLoad([cluster.node], "busy") as load:  # One request may always wait.
        load.more(3)
        stream.finish()
        load.more(20)
    assert not load.failures


def test_the_bound_holds_in_a_canary_and_when_the_replica_has_died(cluster):
    cluster.start(queue_timeout=600)
    fields = {"max_ongoing_requests": 1, "fallback": ["spare"], "fallback_after": 0.2}
    cluster.apply({"busy": model_app("busy", **fields), "spare": model_app("spare")})
    await_models(cluster, "busy", "spare")
    stream = GatedStream(cluster.node, "busy")
    cluster.deploy("busy", model_app("busy", version="2", canary="1%", **fields))
    assert "spare" in {served_by(chat(cluster.node, "busy")) for _ in range(5)}
    stream.finish()

    replicas = cluster.replicas("busy")
    cluster.node.pause()  # Its proxy then keeps the dead replicas as targets.
    for replica in replicas:
        replica.signal(signal.SIGKILL)
    assert {served_by(chat(cluster.node, "busy")) for _ in range(3)} == {"spare"}


def test_nothing_waits_for_an_app_that_cannot_start_or_for_a_failing_provider(cluster):
    with Provider(cluster) as provider:
        cluster.start()
        cluster.cli("secret", "set", "KEY", input=KEY)
        cluster.apply({"last": model_app("last"), "gpt": provider.app("gpt", fallback=["last"])})
        cluster.put("broken", {"command": "exit 1", "models": ["broken"], "fallback": ["gpt"]})
        cluster.wait(lambda: cluster.app("broken")["state"] == "FAILED")
        await_models(cluster, "broken")
        cluster.wait(lambda: served_by(chat(cluster.node, "broken")) == "gpt")
        assert served_by(chat(cluster.node, "broken", conversation="c")) == "last"
        provider.reset()
        provider.status = 503
        assert {served_by(chat(cluster.node, "broken")) for _ in range(30)} == {"last"}
        assert 3 <= len(provider.seen) <= 6


def test_loops_and_unknown_names_are_refused(cluster):
    cluster.start(nodes=0)

    def app(model, *fallback):
        return {"targets": [], "models": [model], "fallback": list(fallback)}

    def refusal(**apps):
        reply = cluster.api("POST", "/v1/apply", json={"apps": apps})
        assert reply.status == 409, reply
        return reply.json["error"]

    assert "No app would have the model 'x'" in refusal(a=app("a", "x"))
    assert "loop, a to a" in refusal(a=app("a", "a"))
    cluster.call("POST", "/v1/apply", {"apps": {"a": app("a", "b"), "b": app("b")}})
    assert "loop" in refusal(b=app("b", "c"), c=app("c", "a"))
    assert "a fallback of a" in refusal(b=app("renamed"))
    assert "a fallback of a" in cluster.api("DELETE", "/v1/apps/b").json["error"]
