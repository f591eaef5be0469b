"""A replica that keeps a few models, takes time to load another, and says whether it had to."""

import asyncio
import os

from aiohttp import web

KEPT, LOAD_S, RUN_S = 8, 0.1, 0.01
models: dict[str, None] = {}


async def generate(request: web.Request) -> web.Response:
    model = request.headers["x-model-id"]
    loads = model not in models
    models.pop(model, None)
    models[model] = None
    if len(models) > KEPT:
        del models[next(iter(models))]
    await asyncio.sleep(RUN_S + loads * LOAD_S)
    return web.json_response({"loaded": loads, "node": os.environ["TOWPATH_NODE"]})


async def info(request: web.Request) -> web.Response:
    return web.json_response({"model_ids": sorted(models)})


app = web.Application()
app.add_routes([web.get("/", generate), web.get("/info", info)])
web.run_app(app, host=os.environ["HOST"], port=int(os.environ["PORT"]), access_log=None)
