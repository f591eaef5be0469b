"""The driver's loop, against a proxy whose calls can be made to fail."""

import asyncio
from collections import Counter

import pytest

from tests.agent.bench import eventually
from tests.agent.samples import group
from towpath.agent.link.membership import Membership
from towpath.agent.link.view import View
from towpath.agent.peers.health import Outage
from towpath.agent.peers.probes import OwnProxyProbe
from towpath.agent.proxy.driver import Driver
from towpath.agent.proxy.routes import Routing
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.wakeup import Wakeup
from towpath.wire.proxy import ProxyError, Sample
from towpath.wire.targets import Peer

GONE = Peer(node="n2", ip="10.0.0.2", agent_port=7401)


class FlakyProxy:
    def __init__(self):
        self.pid, self.reloads, self.warning, self.tls = None, {}, None, None
        self.calls = Counter()
        self.failing_cuts = 0
        self.cuts, self.routes = [], {}

    async def sync(self, options, routes, changed):
        self.pid, self.routes = 2**22 + 1, routes  # No process has this pid.

    async def sample(self):
        self.calls["sample"] += 1
        return Sample()

    async def maintain(self):
        pass

    async def cut(self, ip):
        self.calls["cut"] += 1
        if self.calls["cut"] <= self.failing_cuts:
            raise ProxyError("The admin socket is busy.")
        self.cuts.append(ip)


@pytest.fixture
def view():
    view = View(Membership(), Routing({}))
    view.nodes = {GONE.node: GONE}
    view.routing.observe(Outage(nodes=frozenset([GONE.node])))
    return view


@pytest.fixture
async def driver(view):
    driver = Driver(FlakyProxy(), view, Traffic(), OwnProxyProbe(None, "127.0.0.1", 1), Wakeup())
    task = asyncio.create_task(driver.run())
    yield driver
    task.cancel()


async def test_a_cut_that_fails_is_tried_again(driver):
    driver.proxy.failing_cuts = 2
    driver.cut(GONE.ip)
    await eventually(lambda: driver.proxy.cuts == [GONE.ip])
    await eventually(lambda: driver.report.error is None)


async def test_a_cut_that_keeps_failing_stops_nothing_else_and_ends_when_the_node_returns(
    driver, view
):
    proxy = driver.proxy
    proxy.failing_cuts = 10**6
    driver.cut(GONE.ip)
    await eventually(lambda: proxy.calls["cut"] >= 2)
    samples = proxy.calls["sample"]
    view.routing.publish({"chat/http": group(a="n1")})
    driver.sample_soon()
    await eventually(lambda: "chat/http" in proxy.routes and proxy.calls["sample"] > samples)

    view.routing.observe(Outage())
    proxy.failing_cuts = 0
    await eventually(lambda: driver.report.error is None)
    assert proxy.cuts == []
