"""Reads the prompt, and hands its state to the decode replica that the caller chose.

It has no token and never talks to the controller: the selection is all that it needs. A selection
names an address to send to, so a real server takes one only from callers that it trusts.
"""

import os
from itertools import pairwise

from aiohttp import web

from towpath.client import Selection, TowpathError


def prefill(prompt: str) -> dict[str, object]:
    """Stands in for a model's cache: the words that follow each word."""
    words = prompt.split()
    followers: dict[str, list[str]] = {}
    for word, follower in pairwise(words + words[:1]):
        followers.setdefault(word, []).append(follower)
    return {"followers": followers, "last": words[-1]}


async def generate(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    if not body["prompt"].strip():
        raise web.HTTPBadRequest(text="The prompt is empty; give some words.")
    try:
        async with Selection.from_dict(body["decode"]) as decode:
            words = await decode.dispatch("POST", "/decode", json=prefill(body["prompt"]))
            reply = web.StreamResponse(status=words.status)
            await reply.prepare(request)
            async for chunk in words.content.iter_any():
                await reply.write(chunk)
            return reply
    except TowpathError as error:
        raise web.HTTPBadGateway(text=str(error)) from error


app = web.Application()
app.router.add_post("/generate", generate)
web.run_app(app, host=os.environ["HOST"], port=int(os.environ["PORT"]))
