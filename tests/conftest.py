"""Fixtures for tests on real processes. tests/harness/cluster.py shows how they are used."""

import signal

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.cluster import Cluster  # noqa: E402
from tests.harness.netns import Network  # noqa: E402

pytest_plugins = ["tests.harness.shared"]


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


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the tests marked `extended` too.")


def leaves_out_extended(config):
    return config.args_source is not pytest.Config.ArgsSource.ARGS and not config.getoption("all")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "network" in item.fixturenames:
            item.add_marker(pytest.mark.root)
    if leaves_out_extended(config):
        items[:] = [item for item in items if not item.get_closest_marker("extended")]


def pytest_terminal_summary(config, terminalreporter):
    if leaves_out_extended(config):
        terminalreporter.write_line("Tests marked `extended` were left out; --all runs them too.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show status and the daemons' logs beside a failure, for shared clusters too."""
    report = yield
    if report.failed and call.when != "teardown":
        values = (getattr(item, "funcargs", None) or {}).values()
        for cluster in {value for value in values if isinstance(value, Cluster)}:
            report.sections.append(("cluster", cluster.report()))
    return report
