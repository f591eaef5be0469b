"""Fixtures for tests on real processes. tests/harness/cluster.py shows how they are used."""

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.cluster import Cluster  # noqa: E402
from tests.harness.netns import Network  # noqa: E402
from tests.harness.shared import _single, _trio, proxy, single, trio  # noqa: E402, F401


@pytest.fixture
def network():
    """Network namespaces. A test that asks for this and `cluster` gets the cluster inside them."""
    with Network() as network:
        yield network


@pytest.fixture
def cluster(request, tmp_path):
    """A cluster with nothing started yet: call `cluster.start(nodes=3, ...)`."""
    network = request.getfixturevalue("network") if "network" in request.fixturenames else None
    with Cluster(tmp_path / "cluster", network=network) as cluster:
        yield cluster


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "network" in item.fixturenames:
            item.add_marker(pytest.mark.root)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show status and the daemons' logs beside a failure, for shared clusters too."""
    report = yield
    if report.failed and call.when != "teardown":
        values = (getattr(item, "funcargs", None) or {}).values()
        for cluster in {value for value in values if isinstance(value, Cluster)}:
            report.sections.append(("cluster", cluster.report()))
    return report
