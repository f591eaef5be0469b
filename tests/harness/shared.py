"""Clusters that the tests of one file share.

`shared` has the file's `NODES` (by default one) on HAProxy. `single` and `trio` have one and three
nodes, and run each test on both kinds of proxy. A test finds no app, no drained node and no journal
in them; `file_cluster` is `shared` without that cleaning. A test that changes settings or kills a
daemon takes `cluster` instead.
"""

from contextlib import ExitStack, suppress
from functools import cache

import psutil
import pytest

from tests.harness.cluster import Cluster
from tests.harness.traffic.load import BALANCED

only_haproxy = pytest.mark.parametrize("proxy", ["haproxy"], indirect=True)


@pytest.fixture(
    scope="module", params=["haproxy", pytest.param("builtin", marks=pytest.mark.extended)]
)
def proxy(request):
    return request.param


@pytest.fixture(scope="module")
def file_cluster(request):
    with Cluster() as cluster:
        yield cluster.start(nodes=getattr(request.module, "NODES", 1))


@pytest.fixture(scope="module")
def cluster_of_size(proxy):
    with ExitStack() as stack:
        settings = {"agent": {"proxy": proxy}, **BALANCED}
        yield cache(lambda n: stack.enter_context(Cluster()).start(n, **settings))


@pytest.fixture
def shared(file_cluster):
    return emptied(file_cluster)


@pytest.fixture
def single(cluster_of_size):
    return emptied(cluster_of_size(1))


@pytest.fixture
def trio(cluster_of_size):
    return emptied(cluster_of_size(3))


def emptied(cluster):
    while cluster.others:
        cluster.others.pop().kill()
    for node in cluster.nodes.values():
        node.resume()
    cluster.call("POST", "/v1/apply?prune=1", {"apps": {}})

    def no_app():
        # A request that a failed test left running would keep its replica draining.
        for node in cluster.nodes.values():
            for process in node.processes():
                with suppress(psutil.Error):
                    if process.cmdline()[-1].endswith("replica.py"):
                        process.kill()
        return not cluster.status()["apps"]

    cluster.wait(no_app, "every app to go")
    for node in cluster.nodes.values():
        if node.status()["state"] in ("DRAINING", "DRAINED"):
            node.undrain()
    (cluster.directory / "journal").unlink(missing_ok=True)
    return cluster
