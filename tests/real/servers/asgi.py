"""The test service for uvicorn. tests/real/test_web_servers.py describes it."""

import asyncio
import os

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, StreamingResponse

app = FastAPI()
HEADERS = {"x-version": os.environ["VERSION"]}


@app.get("/health")
async def health():
    return PlainTextResponse("ok")


@app.post("/size")
async def size(request: Request):
    return PlainTextResponse(str(len(await request.body())), headers=HEADERS)


@app.get("/events")
async def events():
    async def numbered():
        for number in range(5):
            yield f"data: {number}\n\n"
            await asyncio.sleep(0.03)

    return StreamingResponse(numbered(), headers=HEADERS, media_type="text/event-stream")
