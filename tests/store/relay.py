"""Stands before an etcd member, and can lose a transaction's reply or deliver its request late."""

import aiohttp
from aiohttp import web


class Relay:
    def __init__(self, member):
        self._url = f"http://{member.address}"
        self.app = web.Application()
        self.app.router.add_post("/{path:.*}", self._pass_on)
        self.lose_next_reply = False
        self.keep_next_request = False
        self.kept = None

    async def send(self, path, body):
        async with aiohttp.request("POST", self._url + path, data=body) as response:
            return response.status, await response.read()

    async def _pass_on(self, request):
        body = await request.read()
        if request.path == "/v3/watch":
            raise web.HTTPBadGateway
        if b"request_put" in body and self.keep_next_request:
            self.keep_next_request, self.kept = False, (request.path, body)
            raise web.HTTPBadGateway
        status, reply = await self.send(request.path, body)
        if b"request_put" in body and self.lose_next_reply:
            self.lose_next_reply = False
            raise web.HTTPBadGateway
        return web.Response(status=status, body=reply)
