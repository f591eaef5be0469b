"""A model server that costs next to nothing: it reads the whole request, and sends a fixed reply.

A request to /v1/completions gets a stream instead, with one event every `EVENT_S`.
"""

import asyncio
import json
import sys

import httptools
import uvloop

EVENTS, EVENT_S = 200, 0.01
USAGE = {"prompt_tokens": 200, "completion_tokens": 2, "total_tokens": 202}
ABOUT = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "bench"}
CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}


def plain(document: dict) -> bytes:
    body = json.dumps(document).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


def event(text: str) -> bytes:
    data = f"data: {text}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


REPLY = plain(ABOUT | {"choices": [CHOICE], "usage": USAGE})
INFO = plain({"model_path": "bench", "served_model_name": "bench", "is_generation": True})
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
TOKEN = event(json.dumps(ABOUT | {"choices": [{"index": 0, "text": " word"}], "usage": None}))
END = event(json.dumps(ABOUT | {"choices": [], "usage": USAGE})) + event("[DONE]") + b"0\r\n\r\n"


class Connection(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport, self.path = transport, b""
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_url(self, path: bytes) -> None:
        self.path = path

    def on_message_complete(self) -> None:
        if self.path == b"/v1/completions":
            self.transport.write(STREAM)
            self.stream(EVENTS)
        else:
            self.transport.write(REPLY if self.path == b"/v1/chat/completions" else INFO)

    def stream(self, left: int) -> None:
        if not self.transport.is_closing():
            self.transport.write(TOKEN if left else END)
            if left:
                asyncio.get_running_loop().call_later(EVENT_S, self.stream, left - 1)


async def serve(port: int, hosts: list[str]) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, hosts, port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2:]))
