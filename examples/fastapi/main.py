"""An ordinary FastAPI app. It imports nothing of Towpath's."""

import asyncio
from collections import Counter

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

app = FastAPI(title="Words")


class Document(BaseModel):
    text: str


@app.get("/health")
async def health() -> str:
    return "ok"


@app.post("/count")
async def count(document: Document) -> dict[str, int]:
    return Counter(document.text.lower().split())


@app.get("/stream")
async def stream(text: str) -> StreamingResponse:
    async def events():
        for word in text.split():
            yield f"data: {word}\n\n"
            await asyncio.sleep(0.2)

    return StreamingResponse(events(), media_type="text/event-stream")
