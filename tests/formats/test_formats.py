"""What earlier releases stored must open whole. Each folder holds samples of one format version.

Never change a sample: a new format gets a new folder. All are of one cluster, whose app `web` is
in a canary.
"""

from pathlib import Path

import pytest

from tests.formats.stores import SOURCES, opened
from towpath.agent.link import state_file
from towpath.agent.replicas.saved import SavedReplica


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def samples(request):
    return request.param


def assert_whole(cluster):
    apps = cluster.wait(lambda: cluster.call("GET", "/v1/apps"))["apps"]
    assert apps["old"]["targets"] == ["127.0.0.1:8080"]
    assert (apps["web"]["canary"], apps["web"]["max_ongoing_requests"]) == ("10%", 4)
    revisions = cluster.call("GET", "/v1/apps/web/revisions")
    assert (revisions["stable"], revisions["current"]) == (1, 2)
    assert [each["run"]["env"]["GREETING"] for each in revisions["revisions"]] == ["grüß", "hello"]
    status = cluster.api("GET", "/v1/status", token="sample-admin-token").json
    assert sorted(each["revision"] for each in status["apps"]["web"]["replicas"].values()) == [1, 2]
    assert (status["nodes"]["n1"]["zone"], status["nodes"]["n1"]["labels"]) == (
        "east",
        {"tier": "web"},
    )
    assert "start rollout" in {event["action"] for event in cluster.events()}


@pytest.mark.parametrize("source", SOURCES)
def test_the_controllers_state_opens(cluster, samples, source):
    with opened(cluster, samples / source):
        assert_whole(cluster)


def test_an_agents_files_open(samples):
    saved = state_file.load(samples / "agent.json")
    assert saved.groups["web/http"]["targets"].keys() == saved.assignment.run.keys()
    assert (saved.identity.node, len(saved.assignment.run)) == ("n1", 2)
    replica = SavedReplica.load(samples / "replica.json")
    assert (replica.order.app, replica.phase) == ("web", "healthy")
    assert replica.order in saved.assignment.run.values()
