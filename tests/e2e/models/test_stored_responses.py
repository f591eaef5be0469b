"""Follow-ups to responses that only one replica has."""

import itertools
import json

import pytest

from tests.harness import web
from tests.harness.chats import await_models, bearer, model_app


@pytest.mark.parametrize("fields", [{}, {"max_ongoing_requests": 2}], ids=["direct", "by a home"])
def test_each_reaches_its_replica_through_any_node_with_its_own_key_alone(cluster, fields):
    cluster.start(nodes=[{}, {}, {"proxy": "builtin"}])
    cluster.deploy("m", model_app("m", replicas=2, balance="least_requests", **fields))
    mine, other = (cluster.call("POST", "/v1/keys", {"name": name})["secret"] for name in "ab")
    await_models(cluster, "m", key=other)
    nodes = itertools.cycle(cluster.nodes.values())

    def call(method, path, key=mine, **options):
        url = f"{next(nodes).url}/v1/responses{path}"
        return web.request(method, url, headers=bearer(key), **options)

    def respond(key=mine, **members):
        return call("POST", "", key, json={"model": "m", **members})

    firsts = [respond().json for _ in range(20)]
    assert len({first["pid"] for first in firsts}) == 2
    for first in firsts:
        events = respond(previous_response_id=first["id"], stream=True).text.split("data: ")[1:]
        created, second = (json.loads(event)["response"] for event in events)
        assert (second["turn"], second["previous_response_id"]) == (2, first["id"])
        assert call("GET", f"/{created['id']}").json == second
        assert call("GET", f"/{first['id']}/input_items").json == {"data": []}
        assert call("POST", f"/{first['id']}/cancel").json["id"] == first["id"]

    id_ = firsts[0]["id"]
    assert respond(other, previous_response_id=id_).status == 404
    assert call("DELETE", f"/{id_}", other).status == call("GET", f"/{id_[:-2]}").status == 404
    assert respond(metadata={"id": "resp_0"}).json["metadata"] == {"id": "resp_0"}
    assert [call("DELETE", f"/{id_}").status for _ in range(2)] == [200, 404]
    cluster.cli("restart", "m", "--wait")
    cluster.wait(lambda: "has gone" in respond(previous_response_id=firsts[1]["id"]).text)
