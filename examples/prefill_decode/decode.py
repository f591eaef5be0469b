"""Streams words, one a line, from the state that a prefill server sends. It imports no Towpath."""

import asyncio
import os

from aiohttp import web

WORDS = 12


async def decode(request: web.Request) -> web.StreamResponse:
    state = await request.json()
    reply = web.StreamResponse()
    await reply.prepare(request)
    word = state["last"]
    for _ in range(WORDS):
        followers = state["followers"][word]
        word = followers.pop(0)
        followers.append(word)
        await reply.write(f"{word}\n".encode())
        await asyncio.sleep(0.05)
    return reply


app = web.Application()
app.router.add_post("/decode", decode)
web.run_app(app, host=os.environ["HOST"], port=int(os.environ["PORT"]))
