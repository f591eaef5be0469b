"""A stand-in for the gateway on its real socket, and an app that has a model."""

import os

import aiohttp
import pytest
from aiohttp import web

from tests.haproxy.rig import Replica, route
from towpath.wire import endpoint
from towpath.wire.targets import GROUP_HEADER

only_haproxy = pytest.mark.parametrize("kind", ["haproxy"], indirect=True)


def chat(replicas=(), **fields):
    fields = {"models": ["m"], "endpoint_only": True, "route_prefix": "/v1"} | fields
    return route("chat", replicas, **fields)


class Gateway(Replica):
    """Echoes what the proxy sends it, and sends requests back as a gateway does."""

    def __init__(self, node):
        super().__init__("gateway")
        node.directory.mkdir(mode=0o700, exist_ok=True)
        self.descriptor = os.open(node.directory, os.O_PATH)
        self.directory = f"/proc/self/fd/{self.descriptor}"
        connector = aiohttp.UnixConnector(f"{self.directory}/{endpoint.RETURN_SOCKET}", limit=0)
        self.session = aiohttp.ClientSession("http://client.example", connector=connector)

    async def start(self):
        self.runner = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.1)
        await self.runner.setup()
        await web.UnixSite(self.runner, f"{self.directory}/{endpoint.GATEWAY_SOCKET}").start()
        return self

    async def send(self, path="/v1/x", model="m", headers=None, data=b"{}"):
        own = {
            GROUP_HEADER: "chat/http",
            endpoint.MODEL_HEADER: endpoint.model_digest(model),
            endpoint.AFFINITY_HEADER: "0123abcd",
        }
        async with self.session.post(path, data=data, headers=own | (headers or {})) as reply:
            await reply.read()
            return reply

    async def served_by(self, model="m"):
        return (await (await self.send(model=model)).json())["replica"]
