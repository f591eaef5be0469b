"""Clusters that the tests of one file share, once for each kind of proxy.

A test that takes `single` or `trio` finds no app and no drained node, and may leave either behind.
One that changes settings or kills a daemon takes `cluster`.
"""

from contextlib import suppress

import psutil
import pytest

from tests.harness.cluster import Cluster

only_haproxy = pytest.mark.parametrize("proxy", ["haproxy"], indirect=True)


@pytest.fixture(
    scope="module", params=["haproxy", pytest.param("builtin", marks=pytest.mark.extended)]
)
def proxy(request):
    return request.param


@pytest.fixture(scope="module")
def _single(proxy, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("single")) as cluster:
        yield cluster.start(agent={"proxy": proxy})


@pytest.fixture(scope="module")
def _trio(proxy, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("trio")) as cluster:
        yield cluster.start(nodes=3, agent={"proxy": proxy})


@pytest.fixture
def single(_single):
    """One node."""
    return _cleared(_single)


@pytest.fixture
def trio(_trio):
    """Three nodes."""
    return _cleared(_trio)


@pytest.fixture(scope="module")
def _shared(request):
    with Cluster().start(nodes=request.module.NODES) as cluster:
        yield cluster


@pytest.fixture
def shared(_shared):
    """The file's own `NODES`, on HAProxy, with no app and an empty journal."""
    yield _shared
    for name in _shared.status()["apps"]:
        _shared.api("DELETE", f"/v1/apps/{name}")

    def emptied():
        # A request that a failed test left held would keep its replica draining.
        for node in _shared.nodes.values():
            for process in node.processes():
                with suppress(psutil.Error):
                    if process.cmdline()[-1].endswith("replica.py"):
                        process.kill()
        return not _shared.status()["apps"]

    _shared.wait(emptied, "every app to go")
    (_shared.directory / "journal").unlink(missing_ok=True)


def _cleared(cluster):
    while cluster.others:
        cluster.others.pop().kill()
    for node in cluster.nodes.values():
        node.resume()
    cluster.apply({}, prune=True)
    for node in cluster.nodes.values():
        if node.status()["state"] in ("DRAINING", "DRAINED"):
            node.undrain()
    return cluster
