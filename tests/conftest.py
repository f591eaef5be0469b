"""Fixtures for tests on real processes. tests/harness/cluster.py shows how they are used."""

import gc
import os
import signal
import time

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.cluster import Cluster  # noqa: E402
from tests.harness.netns import Network  # noqa: E402
from towpath.wire.gateway import DAY_S  # noqa: E402

pytest_plugins = ["tests.harness.browser", "tests.harness.shared"]

# Each worker takes whole files, so a long file that began last would leave the others idle.
LONGEST_FIRST = [
    "tests/e2e/faults/test_soak.py",
    "tests/real/",
    "tests/e2e/faults/test_agent_faults.py",
    "tests/e2e/faults/test_controller",
    "tests/e2e/faults/test_partitions.py",
    "tests/e2e/",
    "tests/deploy/",
    "tests/upgrade/",
    "tests/manual/",
    "tests/haproxy/",
]
# scripts/test runs these a second time, on HAProxy 3.
PROXY_TESTS = (
    "tests/haproxy/",
    "tests/e2e/routing/test_from_zero.py",
    "tests/e2e/routing/test_limits.py",
    "tests/e2e/security/test_guarded.py::test_a_call_that",
    "tests/real/test_llama_server.py",
)
TIMEOUT = pytest.StashKey()
BEFORE_MIDNIGHT_S = 120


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
    # Every Python that a test starts would search all of the tests' packages for plugins.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"
    # A shell's background job ignores Ctrl-C, and one under nohup ignores a hang-up. So would
    # every command that a test starts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)  # A child does not inherit a handler.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol():
    """Keys' limits and spending start afresh at midnight UTC, so no test begins just before it."""
    if (left_s := -time.time() % DAY_S) < BEFORE_MIDNIGHT_S:
        time.sleep(left_s + 1)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    item.stash[TIMEOUT] = settings
    return (yield)


@pytest.hookimpl(trylast=True)
def pytest_exception_interact(node):
    """pytest-timeout stops its timer at a failure, which would let the teardown hang for good."""
    if TIMEOUT in node.stash and not node.config.getoption("usepdb"):
        node.config.hook.pytest_timeout_set_timer(item=node, settings=node.stash[TIMEOUT])


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the tests marked `extended`.")
    parser.addoption("--all", action="store_true", help="Run every test. This is the default.")
    parser.addoption("--proxy-only", action="store_true", help="Run only the tests of HAProxy.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "network" in item.fixturenames:
            item.add_marker(pytest.mark.root)
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = sorted((item for item in items if not is_left_out(item)), key=place_in_run)


def pytest_collection_finish():
    # Walking all that was imported takes seconds on a busy machine, and stalls a test's servers.
    gc.collect()
    gc.freeze()


def is_left_out(item):
    if item.config.getoption("quick") and item.get_closest_marker("extended"):
        return True
    tests_haproxy = item.nodeid.startswith(PROXY_TESTS) and "builtin" not in item.name
    return item.config.getoption("proxy_only") and not tests_haproxy


def place_in_run(item):
    places = (place for place, path in enumerate(LONGEST_FIRST) if item.nodeid.startswith(path))
    return next(places, len(LONGEST_FIRST))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show status and the daemons' logs beside a failure, for shared clusters too."""
    report = yield
    if report.failed and call.when != "teardown":
        values = (getattr(item, "funcargs", None) or {}).values()
        for cluster in {value for value in values if isinstance(value, Cluster)}:
            report.sections.append(("cluster", cluster.report()))
    return report
