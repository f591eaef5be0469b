"""Stored keys and usage must open whole. Never change a sample: a new format gets a new folder.

The samples are of one cluster with the model `grüß`. Its key `ci` has made two requests, and its
key `old` made one and was revoked. The controller's records have format 2, and the others format 1.
"""

import shutil
from pathlib import Path

import pytest

from towpath.agent.link import state_file
from towpath.gateway import files
from towpath.gateway.counting.limit_files import LimitFiles, file_name
from towpath.wire.gateway import key_hash

SAMPLES = Path(__file__).parent / "endpoint-2"
CI_HASH = key_hash(b"sk-tp-967c0910d0b0fb86e98cef11f812036886be56e9041e32f5")


@pytest.mark.parametrize("source", ["state.db", "cluster.backup"])
def test_the_controllers_keys_and_usage_open(cluster, source):
    if source == "state.db":
        (cluster.directory / "c1").mkdir()
        shutil.copy(SAMPLES / source, cluster.directory / "c1")
    cluster.start(nodes=0)
    if source == "cluster.backup":
        cluster.call("POST", "/v1/restore", body=(SAMPLES / source).read_bytes())

    old, ci = cluster.wait(lambda: cluster.call("GET", "/v1/keys"))["keys"]
    assert (old["state"], ci["state"], ci["models"]) == ("REVOKED", "ACTIVE", ["grüß"])
    assert (ci["requests_per_minute"], ci["tokens_per_day"]) == (60, 1000)
    ring = cluster.watch("ASSIGNMENT/n1")["value"]["key_ring"]
    assert (ring["required"], list(ring["grants"])) == (True, [CI_HASH])
    rows = cluster.call("GET", "/v1/usage")["usage"]
    assert [(row["key"], row["model"], row["input_tokens"]) for row in rows] == [
        ("ci", "grüß", 14),
        ("old", "grüß", 7),
    ]
    assert cluster.call("GET", "/v1/apps/chat")["served_model"] == "big"


def test_a_nodes_keys_and_counts_open(tmp_path):
    ring = state_file.load(SAMPLES / "agent.json").assignment.key_ring
    assert (ring.required, list(ring.grants), len(ring.revoked)) == (True, [CI_HASH], 1)

    def read(kind, name):
        return kind.model_validate_json((SAMPLES / f"gateway-{name}.json").read_bytes())

    config = read(files.Config, "config")
    assert (config.keys, config.models["grüß"].served_as[0].name) == (ring, "big")
    assert read(files.OtherNodes, "other-nodes").limit_use == {}
    rows = read(files.SavedWorker, "worker").counter.rows
    assert {row.key: row.requests for row in rows} == {"ci": 2, "old": 1}

    shutil.copy(SAMPLES / "gateway-limits.json", tmp_path / key_hash(b"ci")[:32])
    use = LimitFiles(tmp_path).read(
        file_name("ci"), int(ring.grants[CI_HASH].expires_at) - 36_500 * 86_400
    )
    assert (sum(use.requests.values()), sum(use.tokens.values())) == (2, 20)
