import aiohttp
import pytest

from tests.haproxy.rig import Node, Replica


@pytest.fixture
async def new_node(tmp_path):
    nodes = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        def make(settings=None, directory=None, **agent):
            directory = directory or tmp_path / f"proxy{len(nodes)}"
            nodes.append(Node(directory, session, settings, **agent))
            return nodes[-1]

        yield make
        for node in nodes:
            await node.proxy.stop(kill=True)


@pytest.fixture
async def node(new_node):
    return new_node()


@pytest.fixture
async def new_replica():
    replicas = []

    async def make(id_, ip=None, **fields):
        replicas.append(await Replica(id_, **fields).start(ip))
        return replicas[-1]

    yield make
    for replica in replicas:
        await replica.stop()


@pytest.fixture
async def a(new_replica):
    return await new_replica("a", revision=1)


@pytest.fixture
async def b(new_replica):
    return await new_replica("b", revision=2)
