"""Starts a controller on a sample. etcd.json has etcd's keys and values, in base64."""

import json
import shutil
from contextlib import contextmanager

from tests.harness import web
from tests.harness.etcd import Etcd

SOURCES = ["state.db", "cluster.backup", "etcd.json"]


@contextmanager
def opened(cluster, sample):
    """No agent reports, so nodes are given an hour before they count as lost."""
    cluster.settings["node_timeout"] = "1h"
    if sample.name == "etcd.json":
        with Etcd(cluster.directory / "etcd") as etcd:
            for key, value in json.loads(sample.read_text()).items():
                url = f"http://{etcd.members[0].address}/v3/kv/put"
                assert web.request("POST", url, json={"key": key, "value": value}).status == 200
            yield cluster.start(nodes=0, store=etcd.store("towpath"))
    elif sample.name == "state.db":
        (cluster.directory / "c1").mkdir()
        shutil.copy(sample, cluster.directory / "c1")
        yield cluster.start(nodes=0)
    else:
        cluster.start(nodes=0).cli("restore", sample)
        yield cluster


def lost(stored, kept, path=""):
    """The paths of the values in `stored` that `kept` lacks."""
    if isinstance(stored, list) and isinstance(kept, list):
        stored, kept = dict(enumerate(stored)), dict(enumerate(kept))
    if isinstance(stored, dict) and isinstance(kept, dict):
        return [
            each for key in stored for each in lost(stored[key], kept.get(key), f"{path}/{key}")
        ]
    return [] if stored == kept else [path]
