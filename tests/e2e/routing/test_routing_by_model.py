"""What replicas tell at their `info` path, and routing by model and by locality."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from tests.e2e.serving import later, release, results, running, send_through, statuses
from tests.harness.apps import http_app
from tests.harness.waiting import holds
from towpath.client import Client

AWKWARD_IDS = ["org/name:tag", "a b;c", '#%[src] "$HOME" \\', "x\nshow info", "模型", "m" * 200]
NODES = [{"zone": "a"}, {"zone": "a"}, {"zone": "b"}]


def telling(info=None, **fields):
    return http_app(info="/info", env={"INFO": json.dumps(info or {})}, **fields)


def tell_models(cluster, app, replica, models):
    replica.set(info={"model_ids": models})

    def published():
        return set(cluster.targets(app)[replica.id]["model_ids"]) == set(models)

    cluster.wait(published, "the models to be published")


def served_by(nodes, path, count=3, **options) -> set[str]:
    replies = [node.post(path, **options) for node in nodes for _ in range(count)]
    assert {reply.status for reply in replies} == {200}
    return {reply.headers["x-replica"] for reply in replies}


def test_targets_carry_models_and_stats_as_they_change_and_metadata_as_it_was(shared):
    first = {"model_ids": ["m1"], "stats": {"free": 1}, "metadata": {"rank": 0}}
    shared.deploy("chat", telling(first, max_ongoing_requests=3))
    [replica] = shared.replicas("chat")
    place = {"node": replica.node.name, "zone": replica.node.settings["zone"]}

    def shows(fields):
        return lambda: shared.targets("chat")[replica.id].items() >= fields.items()

    shared.wait(shows(first | place | {"max_ongoing_requests": 3}), "the first info")
    second = {"model_ids": ["m2"], "stats": {"used": 2}}
    replica.set(info=second | {"metadata": {"rank": 9}})
    shared.wait(shows(second | {"metadata": {"rank": 0}}), "the second info")
    replica.set(info={"object": "list", "data": [{"id": "org/m3", "object": "model"}]})
    shared.wait(shows({"model_ids": ["org/m3"]}), "an OpenAI-style list")


@pytest.mark.parametrize(
    "bad", ["<html>", {"model_ids": 7}, {"stats": {"x": "y" * 2**21}}], ids=["html", "type", "huge"]
)
def test_a_bad_or_huge_reply_is_reported_and_ignored(shared, bad):
    shared.deploy("chat", telling({"model_ids": ["m"]}))
    [replica] = shared.replicas("chat")
    shared.wait(lambda: shared.targets("chat")[replica.id]["model_ids"], "the models")
    before = shared.targets("chat")

    def reported():
        app = shared.app("chat")
        return "info" in " ".join([*app["notes"], app["replicas"][replica.id]["message"]])

    replica.set(info=bad)
    shared.wait(reported, "status to tell of it")
    assert shared.targets("chat") == before
    assert shared.node.get("/chat").status == 200
    replica.set(info={"model_ids": ["m"]})
    shared.wait(lambda: not reported(), "the complaint to go")


def test_changing_stats_neither_flood_subscribers_nor_touch_haproxy(cluster):
    cluster.start(info_interval=0.05, stats_interval=60)
    cluster.deploy("chat", telling({"stats": {"n": 0}}, balance="model", replicas=2))
    replicas, reloads = cluster.replicas("chat"), cluster.node.reloads()
    cursor, numbers = cluster.watch("TARGET_GROUPS")["cursor"], iter(range(1, 10_000))

    def change():
        for replica in replicas:
            replica.set(info={"stats": {"n": next(numbers)}})
        return True

    def files():
        directory = cluster.node.state_dir / "proxy"
        kept = [path for path in directory.rglob("*") if path.suffix in (".map", ".cfg")]
        return {path: path.read_bytes() for path in kept}

    def saved():
        text = b"".join(files().values())
        return all(replica.id.encode() in text for replica in replicas)

    cluster.wait(saved, "both replicas to be in the files")
    holds(change, "stats change", for_s=1)
    before = files()
    holds(change, "stats change", for_s=2)
    assert len(cluster.watch("TARGET_GROUPS", cursor, wait=0, delta=True).get("patches", [])) <= 1
    assert files() == before
    assert cluster.node.reloads() == reloads


@pytest.mark.parametrize("limit", [None, 4])
def test_a_request_goes_to_the_replica_that_has_its_model(shared, limit):
    shared.deploy("chat", telling(balance="model", replicas=3, max_ongoing_requests=limit))
    nodes, replicas = shared.nodes.values(), shared.replicas("chat")

    def goes_to(replica, **options):
        shared.wait(lambda: served_by(nodes, "/chat", **options) == {replica.id}, f"{options}")

    for number, replica in enumerate(replicas):
        tell_models(shared, "chat", replica, [f"m{number}", *AWKWARD_IDS[number::3]])
    for number, replica in enumerate(replicas):
        goes_to(replica, headers={"x-model-id": f"m{number}"}, json={"model": "m0"})
        goes_to(replica, headers={"serve_multiplexed_model_id": f"m{number}"})
        for model in AWKWARD_IDS[number::3]:
            goes_to(replica, json={"messages": [{"model": "m0"}], "model": model})
    goes_to(replicas[0], headers={"x-model-id": "org/name:tag"})

    tell_models(shared, "chat", replicas[0], [])
    tell_models(shared, "chat", replicas[1], ["m0"])
    goes_to(replicas[1], json={"model": "m0"})


def test_a_body_that_names_no_model_or_does_not_fit_is_still_served_whole(shared):
    shared.deploy("chat", telling(balance="model", replicas=2))
    huge = json.dumps({"prompt": "x" * 2**20, "model": "m"}).encode()
    for body in (b"", b"{", b'{"model": 7}', b'{"model": {"a": null}}', b"\xff\x00", huge):
        reply = shared.node.post("/chat", body=body, headers={"content-type": "application/json"})
        assert (reply.status, reply.json["body_size"]) == (200, len(body))
    assert len(served_by(shared.nodes.values(), "/chat", 6)) == 2


async def test_an_unloaded_model_goes_to_the_same_replica_from_every_proxy_and_client(shared):
    shared.deploy("chat", telling(balance="model", replicas=2))
    shared.scale("chat", 4)
    places = set()
    async with Client(shared.controller.url, shared.token) as client:
        for model in (f"org/m{number}" for number in range(24)):
            [place] = served_by(shared.nodes.values(), "/chat", 1, json={"model": model})
            async with client.app("chat").choose_replica(model_id=model) as selection:
                assert selection.replica_id == place
            places.add(place)
    assert len(places) >= 3


def test_requests_for_one_model_spill_over_instead_of_queueing(shared):
    shared.deploy("chat", telling(balance="model", replicas=10, max_ongoing_requests=10))
    replicas = shared.replicas("chat")
    tell_models(shared, "chat", replicas[0], ["m"])
    sent = send_through(shared.nodes.values(), 100, "/chat?hold", json={"model": "m"})
    shared.wait(lambda: running(replicas) == [10] * 10, "every slot to be used")
    release(replicas)
    assert statuses(sent) == {200}


def test_a_model_spills_over_at_busy_at_without_a_limit(shared):
    shared.deploy("chat", telling(balance="model", replicas=2, busy_at=3))
    loaded, other = replicas = shared.replicas("chat")
    tell_models(shared, "chat", loaded, ["m"])
    body, sent = {"model": "m"}, []
    shared.wait(lambda: served_by([shared.node], "/chat", json=body) == {loaded.id}, "the proxy")
    for _ in range(5):
        sent.append(later(shared.node.post, "/chat?hold", json=body))
        shared.wait(lambda: sum(running(replicas)) == len(sent), "the request to run")
    assert running([loaded, other]) == [3, 2]
    release(replicas)
    assert statuses(sent) == {200}


def test_local_first_prefers_the_node_then_the_zone_and_overflows_when_busy_or_gone(shared):
    shared.deploy("near", http_app(balance="local_first", replicas=3, busy_at=2))
    replicas = sorted(shared.replicas("near"), key=lambda replica: replica.node.name)
    assert [replica.node.name for replica in replicas] == ["n1", "n2", "n3"]
    for replica in replicas:
        assert served_by([replica.node], "/near", 10) == {replica.id}

    sent = []
    for expected in ([1, 0, 0], [2, 0, 0], [2, 1, 0], [2, 2, 0], [2, 2, 1], [2, 2, 2]):
        sent.append(later(shared.node.post, "/near?hold"))
        shared.wait(lambda: sum(running(replicas)) == len(sent), "the request to run")
        assert running(replicas) == expected
    sent += send_through([shared.node], 3, "/near?hold")
    shared.wait(lambda: sum(running(replicas)) == 9, "requests past every busy_at to run")
    release(replicas)
    assert Counter(reply.status for reply in results(sent)) == {200: 9}

    for gone, following in pairwise(replicas):
        gone.set(healthy=False)
        shared.wait(
            lambda following=following: served_by([shared.node], "/near", 10) == {following.id},
            f"{following.node.name} to take over",
        )
