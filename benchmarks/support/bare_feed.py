"""The least long-poll server that aiohttp allows: a POST sends a ready-made delta to all."""

import asyncio
import sys

import uvloop
from aiohttp import web

DELTA = (
    b'{"cluster":"0123456789ab","term":1700000000000,"cursor":"0123456789ab-1","kind":"delta",'
    b'"patches":[{"big/http":{"targets":{"big-012345":null}}}]}'
)
waiters: list[asyncio.Future[None]] = []


async def poll(request: web.Request) -> web.Response:
    waiters.append(asyncio.get_running_loop().create_future())
    await waiters[-1]
    return web.Response(body=DELTA, content_type="application/json")


async def publish(request: web.Request) -> web.Response:
    for waiter in waiters:
        waiter.set_result(None)
    waiters.clear()
    return web.Response()


app = web.Application()
app.add_routes([web.get("/v1/watch/{key}", poll), web.post("/", publish)])
loop = uvloop.new_event_loop()
web.run_app(app, host=sys.argv[1], port=8080, access_log=None, backlog=4096, loop=loop)
