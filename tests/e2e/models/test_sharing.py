"""How keys share models: budgets, requests at once, turns and priority. And the log of it all."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.chats import GatedStream, await_models, bearer, chat, logged, model_app

A_DOLLAR_A_REQUEST = {"input": 100_000, "output": 100_000}


def key(cluster, name, *flags):
    secret = cluster.cli("key", "create", name, *flags).stdout.strip()
    await_models(cluster, "m", key=secret)
    return secret


def listed(cluster):
    return {each["name"]: each for each in json.loads(cluster.cli("key", "list", "--json").stdout)}


def test_a_budget_counts_the_whole_month_on_all_nodes_and_can_be_raised(cluster):
    cluster.start(nodes=2)
    cluster.deploy("m", model_app("m", price=A_DOLLAR_A_REQUEST))
    secret, (n1, n2) = key(cluster, "k", "--requests-per-minute", "50"), cluster.nodes.values()
    first = chat(n1, "m", key=secret)
    assert first.headers["x-ratelimit-limit-requests"] == "50"
    assert first.headers["x-ratelimit-remaining-requests"] == "49"
    cluster.wait(lambda: listed(cluster)["k"]["spent"] == 1, "the cost")

    cluster.cli("key", "update", "k", "--budget-per-month", "3", "--requests-per-minute", "none")
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda _: chat(n1, "m", key=secret), range(10)))
    assert sorted(reply.status for reply in replies) == [200] * 2 + [429] * 8
    refusal = chat(n1, "m", key=secret)
    assert refusal.json["error"]["code"] == "insufficient_quota"
    assert "spent its budget of 3" in logged(cluster, refusal)["reason"]
    cluster.wait(lambda: listed(cluster)["k"]["stopped_by"] == "budget_per_month")
    assert "STOPPED" in cluster.cli("key", "list").stdout

    # An unknown model costs nothing, and is refused for the budget first.
    cluster.wait(lambda: chat(n2, "other", key=secret).status == 429, "the other node to know")
    cluster.put("m", model_app("m", price={"input": 1}))
    cluster.controller.restart()
    n3 = cluster.add_node()
    await_models(cluster, "m", key=secret)
    cluster.wait(lambda: chat(n3, "other", key=secret).status == 429, "a new node to know")
    assert [row["cost"] for row in cluster.call("GET", "/v1/usage")["usage"]] == [3]
    cluster.cli("key", "update", "k", "--budget-per-month", "4")
    n1.restart()
    cluster.settle()
    assert chat(n1, "m", key=secret).status == 200
    assert listed(cluster)["k"]["requests_per_minute"] is None


def test_requests_past_max_concurrent_wait_as_long_as_a_queue(cluster):
    cluster.start(queue_timeout=2)
    cluster.deploy("m", model_app("m"))
    one, other = key(cluster, "one", "--max-concurrent", "1"), key(cluster, "other")
    stream = GatedStream(cluster.node, "m", key=one)
    refusal = chat(cluster.node, "m", key=one)
    assert refusal.status == 429 and "limit of 1 at once" in refusal.text
    assert chat(cluster.node, "m", key=other).status == 200
    stream.connection.close()
    cluster.wait(lambda: cluster.journal("left"), "the replica to see its caller leave")
    assert chat(cluster.node, "m", key=one).status == 200


def order_served(cluster, app, batches):
    """Each batch is queued whole behind one running request. Returns their keys as they ran."""
    cluster.start(nodes=[{"gateway_workers": 1}] * 2)
    cluster.apply({"m": app, "spare": model_app("spare")})
    secrets = {name: key(cluster, name, "--priority", str(rank)) for name, _, rank in batches}
    stream, threads = GatedStream(cluster.node, "m", key=key(cluster, "first")), []
    for name, count, _ in batches:
        for _ in range(count):
            options = {"key": secrets[name], "tag": name}
            threads.append(threading.Thread(target=chat, args=(cluster.node, "m"), kwargs=options))
            threads[-1].start()
        cluster.wait(lambda: cluster.app("m")["waiting"] == len(threads), f"{name} to wait")
    stream.finish()
    for thread in threads:
        thread.join()
    return "".join(entry["tag"] for entry in cluster.journal("post") if entry["tag"])


def test_a_higher_priority_goes_first_and_equal_keys_take_turns(cluster):
    app = model_app("m", max_ongoing_requests=1)
    order = order_served(cluster, app, [("b", 40, 0), ("s", 2, 0), ("v", 3, 1)])
    assert order.startswith("vvv") and len(order) == 45 and order.rindex("s") < 20, order


def test_so_it_is_for_requests_that_have_a_fallback(cluster):
    app = model_app("m", max_ongoing_requests=1, fallback=["spare"], fallback_after="10m")
    order = order_served(cluster, app, [("b", 40, 0), ("s", 2, 0), ("v", 3, 1)])
    assert order.startswith("vvv") and len(order) == 45 and order.rindex("s") < 20, order


def test_the_log_has_each_nodes_requests_with_their_waits_and_no_prompt(cluster):
    cluster.start(nodes=[{}, {"proxy": "builtin"}])
    app = model_app("m", "secret", replicas={"min": 0, "max": 1, "idle_after": 0})
    app["command"] = ["sh", "-c", 'sleep 1; exec "$@"', "-", *app["command"]]
    cluster.deploy("m", app | {"unlisted": ["secret"], "model_info": {"m": {"context_length": 8}}})
    cluster.wait(lambda: cluster.app("m")["state"] == "IDLE" and not cluster.replicas("m"))
    secret, (n1, n2) = key(cluster, "k"), cluster.nodes.values()
    (shown,) = n1.get("/v1/models", headers=bearer(secret)).json["data"]
    assert (shown["id"], shown["context_length"]) == ("m", 8)
    follower = cluster.spawn_cli("requests", "--follow", "--json", "--key", "k")

    cold = logged(cluster, chat(n1, "m", key=secret, stream=True, prompt="a private matter"))
    assert 1 <= cold["wait_s"] <= cold["first_token_s"] <= cold["total_s"]
    assert (cold["node"], cold["status"], cold["output_tokens"]) == ("n1", 200, 3)
    assert logged(cluster, chat(n2, "secret", key=secret))["replica"].startswith("m-")
    assert "no key" in logged(cluster, chat(n2, "m"))["reason"]
    assert logged(cluster, chat(n1, "absent", key=secret))["status"] == 404
    cluster.wait(lambda: follower.log.count("request_id") == 3, "the follower")
    table = cluster.cli("requests", "--model", "m", "--since", "1h").stdout
    assert len(table.splitlines()) == 2 and cold["replica"] in table
    assert "private" not in (n1.state_dir / "gateway/requests/requests.log").read_text()

    def counts():
        families = text_string_to_metric_families(cluster.api("GET", "/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {s.name: s.value for s in samples if s.labels == {"model": "m"}}

    cluster.wait(lambda: counts().get("towpath_model_output_tokens_per_second_count") == 1)
    assert counts()["towpath_model_first_token_seconds_count"] == 1


def test_a_new_limit_and_a_new_key_of_the_same_name_count_what_was_used_before(cluster):
    def statuses(secret, count):
        return [chat(cluster.node, "m", key=secret).status for _ in range(count)]

    cluster.start()
    cluster.deploy("m", model_app("m", price=A_DOLLAR_A_REQUEST))
    secret = key(cluster, "k")
    assert statuses(secret, 2) == [200, 200]
    cluster.wait(lambda: listed(cluster)["k"]["spent"] == 2, "the usage")
    cluster.cli("key", "update", "k", "--tokens-per-day", "30")  # A request takes 10.
    assert statuses(secret, 2) == [200, 429]

    secret = key(cluster, "again", "--budget-per-month", "3")
    assert statuses(secret, 2) == [200, 200]
    cluster.wait(lambda: listed(cluster)["again"]["spent"] == 2, "the usage")
    cluster.cli("key", "revoke", "again")
    assert statuses(key(cluster, "again", "--budget-per-month", "3"), 2) == [200, 429]
