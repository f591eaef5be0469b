"""Answers any request or WebSocket with what it saw of it."""

import os

from aiohttp import web


async def answer(request):
    whole = f"{request.path_qs} {request.headers} {await request.read()}"
    seen = {"type": "seen", "served": "served-name" in whole}
    seen["has_key"] = any(word in whole.lower() for word in ("api-key", "authorization"))
    socket = web.WebSocketResponse()
    if not socket.can_prepare(request):
        return web.json_response(seen)
    await socket.prepare(request)
    await socket.send_json(seen)
    await socket.receive()
    return socket


app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
web.run_app(app, host=os.environ["HOST"], port=int(os.environ["PORT"]))
