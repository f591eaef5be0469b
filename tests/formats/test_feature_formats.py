"""State that uses the second release's fields and stages must open. Never change a sample.

The samples are of one cluster with one GPU. The replica of `asleep` sleeps, and that of `queued`
waits for `busy` to drain. `chat` is prepared, and `slow` is preparing. The key `ci` has made one
request. The controller's records, agent.json and replica.json have format 2.
"""

from pathlib import Path

import pytest

from tests.formats.stores import SOURCES, opened
from towpath.agent.link import state_file
from towpath.agent.replicas.preparations import SavedPreparation
from towpath.agent.replicas.saved import SavedReplica

SAMPLES = Path(__file__).parent / "features-2"


@pytest.mark.parametrize("source", SOURCES)
def test_the_controllers_state_opens(cluster, source):
    with opened(cluster, SAMPLES / source):
        apps = cluster.wait(lambda: cluster.call("GET", "/v1/apps"))["apps"]
        assert (apps["chat"]["models"], apps["chat"]["prepare"]) == (["grüß"], "true")
        assert (apps["named"]["targets"], apps["slow"]["port"]) == (["localhost:8080"], 8081)
        states = {
            name: [replica["state"] for replica in cluster.app(name)["replicas"].values()]
            for name in ("asleep", "busy", "chat")
        }
        assert states == {"asleep": ["SLEEPING"], "busy": ["DRAINING"], "chat": ["RUNNING"]}
        assert "app busy must leave first" in cluster.app("queued")["message"]

        assignment = cluster.watch("ASSIGNMENT/n1")["value"]
        assert [order["app"] for order in assignment["prepare"].values()] == ["slow"]
        assert (assignment["key_ring"]["required"], len(assignment["sleep"])) == (True, 1)
        usage = {row["key"]: row["requests"] for row in cluster.call("GET", "/v1/usage")["usage"]}
        assert usage["ci"] == 1


def test_an_agents_files_open():
    assignment = state_file.load(SAMPLES / "agent.json").assignment
    assert [each.partition("-")[0] for each in assignment.sleep] == ["asleep"]
    replica = SavedReplica.load(SAMPLES / "replica.json")
    assert (replica.phase, replica.sleep_state) == ("sleeping", "asleep")
    preparation = SavedPreparation.load(SAMPLES / "preparation.json")
    assert [preparation.order] == list(assignment.prepare.values())
