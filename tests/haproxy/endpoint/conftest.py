"""Each test here runs on HAProxy and on the built-in proxy."""

import os

import pytest

from tests.haproxy.endpoint.stand_in import Gateway
from towpath.builtin import BuiltinProxy
from towpath.config.settings import AgentSettings
from towpath.wire.proxy import ProxySetup


@pytest.fixture(params=["haproxy", "builtin"])
def kind(request):
    return request.param


@pytest.fixture
async def node(new_node, kind):
    node = new_node()
    if kind == "builtin":
        agent = AgentSettings(**node.agent, proxy="builtin")
        node.proxy = BuiltinProxy(ProxySetup(agent, node.directory, node.ip, 17402, lambda: None))
    return node


@pytest.fixture
async def gateway(node):
    gateway = await Gateway(node).start()
    yield gateway
    await gateway.session.close()
    await gateway.stop()
    os.close(gateway.descriptor)
