"""A replica for tests. It needs only the standard library, and dies at once on SIGTERM.

Environment: VERSION (told in replies), START_DELAY and EXIT_AFTER (seconds), IGNORE_SIGTERM,
UNHEALTHY, INFO (the JSON served at /info), CLOSE_AFTER_REPLY (seconds after which it closes a
connection that has had one reply, without having said so, as llama-server does after a stream).

The last segment of the path picks the answer, so any prefix may come before it:

    health    200, or 500 while unhealthy
    info      the current info; a string is sent as it is
    sse       `count` numbered events (0: without end), `interval` seconds apart, then `end`
    ws        a WebSocket that echoes
    env       the environment and working directory
    _stats    requests, running, peak, holding, and the bytes of request bodies `received` so far
    _set      POST {"healthy": bool, "info": ..., "holding": bool}
    (other)   identity, method, path, headers, and the body's size and CRC-32

Query: `delay` (seconds), `status`, `size` (a reply of that many bytes), and `hold`, which waits
until `holding` is set to false; a stream waits after its first event.

Each start, and the x-request-id of each POST, is appended to the file HARNESS_JOURNAL.
"""

import asyncio
import binascii
import json
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl

IDENTITY = {
    "app": os.environ.get("TOWPATH_APP", ""),
    "replica": os.environ.get("TOWPATH_REPLICA", ""),
    "node": os.environ.get("TOWPATH_NODE", ""),
    "version": os.environ.get("VERSION", ""),
    "pid": os.getpid(),
}


def record(event, **fields):
    if path := os.environ.get("HARNESS_JOURNAL"):
        entry = {"event": event, "time": time.time(), **IDENTITY, **fields}
        with open(path, "a") as journal:  # noqa: PTH123 (pathlib is slow to import)
            journal.write(json.dumps(entry) + "\n")


class State:
    def __init__(self):
        self.healthy = "UNHEALTHY" not in os.environ
        self.info = os.environ.get("INFO", "{}")
        self.released = asyncio.Event()
        self.requests = self.running = self.peak = self.holding = self.received = 0

    def set(self, values):
        self.healthy = values.get("healthy", self.healthy)
        self.info = values.get("info", self.info)
        if "holding" in values:
            (self.released.clear if values["holding"] else self.released.set)()

    def stats(self):
        counts = ("requests", "running", "peak", "holding", "received")
        return IDENTITY | {name: getattr(self, name) for name in counts}

    @contextmanager
    def counted(self):
        self.requests += 1
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            yield
        finally:
            self.running -= 1

    async def linger(self, options):
        await asyncio.sleep(float(options.get("delay", 0)))
        if "hold" in options:
            self.holding += 1
            try:
                await self.released.wait()
            finally:
                self.holding -= 1


class Exchange:
    """One request and its answer."""

    def __init__(self, state, reader, writer, head):
        self.state, self.reader, self.writer = state, reader, writer
        first, *lines = head.decode("latin-1").split("\r\n")[:-2]
        self.method, target, _ = first.split(" ")
        self.path, _, self.query = target.partition("?")
        self.options = dict(parse_qsl(self.query, keep_blank_values=True))
        self.headers = {}
        for line in lines:
            name, _, value = line.partition(":")
            earlier = self.headers.get(name.lower())
            self.headers[name.lower()] = f"{earlier}, {value.strip()}" if earlier else value.strip()

    async def answer(self):
        match self.path.rpartition("/")[2]:
            case "health":
                self.reply("ok", 200 if self.state.healthy else 500)
            case "info":
                self.reply(self.state.info)
            case "env":
                self.reply({"env": dict(os.environ), "cwd": os.getcwd()})  # noqa: PTH109
            case "_stats":
                self.reply(self.state.stats())
            case "_set":
                self.state.set(json.loads(b"".join([piece async for piece in self.body()])))
                self.reply({})
            case name:
                with self.state.counted():
                    await {"sse": self.events, "ws": self.websocket}.get(name, self.echo)()
        await self.writer.drain()

    def head(self, status, headers):
        headers = {f"x-{name}": value for name, value in IDENTITY.items()} | headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {status} Test\r\n{lines}\r\n".encode()

    def reply(self, content, status=200):
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        head = self.head(status, {"content-type": "application/json", "content-length": len(body)})
        self.writer.write(head if self.method == "HEAD" else head + body)

    async def body(self):
        if self.headers.get("expect") == "100-continue":
            self.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunked = self.headers.get("transfer-encoding") == "chunked"
        while True:
            if chunked:
                size = left = int(await self.reader.readuntil(b"\r\n"), 16)
            else:
                size = left = int(self.headers.get("content-length", 0))
            while left:
                piece = await self.reader.read(min(left, 2**18))
                if not piece:
                    raise ConnectionResetError
                left -= len(piece)
                yield piece
            if chunked:
                await self.reader.readexactly(2)
            if not (chunked and size):
                return

    async def echo(self):
        if self.method == "POST":
            record("post", id=self.headers.get("x-request-id"))
        size = crc = 0
        async for piece in self.body():
            size, crc = size + len(piece), binascii.crc32(piece, crc)
            self.state.received += len(piece)
        await self.state.linger(self.options)
        told = self.state.stats() | {"method": self.method, "path": self.path, "query": self.query}
        told |= {"headers": self.headers, "body_size": size, "body_crc": crc}
        told["peer_port"] = self.writer.get_extra_info("peername")[1]
        content = "x" * int(self.options["size"]) if "size" in self.options else told
        self.reply(content, int(self.options.get("status", 200)))

    async def events(self):
        def send(data):
            event = f"data: {data}\n\n".encode()
            self.writer.write(b"%x\r\n%s\r\n" % (len(event), event))

        headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self.writer.write(self.head(200, headers))
        count, number = int(self.options.get("count", 0)), 0
        while not count or number < count:
            send(number)
            number += 1
            await self.writer.drain()
            if "hold" in self.options:
                await self.state.released.wait()
            await asyncio.sleep(float(self.options.get("interval", 0.05)))
            if self.reader.at_eof():
                return
        send("end")
        self.writer.write(b"0\r\n\r\n")

    async def websocket(self):
        import hashlib

        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = binascii.b2a_base64(hashlib.sha1(key.encode()).digest()).decode().strip()
        headers = {"upgrade": "websocket", "connection": "upgrade", "sec-websocket-accept": accept}
        self.writer.write(self.head(101, headers))
        self.headers["connection"] = "close"
        read, opcode = self.reader.readexactly, None
        while opcode != 8:  # close
            first, second = await read(2)
            opcode, short = first & 15, second & 127
            extended = await read({126: 2, 127: 8}.get(short, 0))
            mask = await read(4)
            masked = await read(int.from_bytes(extended) if extended else short)
            payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(masked))
            first += opcode == 9  # A ping gets a pong.
            self.writer.write(bytes([first, short]) + extended + payload)
            await self.writer.drain()


async def serve_http(state):
    async def converse(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                exchange = Exchange(state, reader, writer, await reader.readuntil(b"\r\n\r\n"))
                await exchange.answer()
                if exchange.headers.get("connection", "").lower() == "close":
                    break
                if "CLOSE_AFTER_REPLY" in os.environ:
                    await asyncio.sleep(float(os.environ["CLOSE_AFTER_REPLY"]))
                    break
        writer.close()

    address = os.environ["HOST"], int(os.environ["PORT"])
    return await asyncio.start_server(converse, *address, backlog=4096)


async def live(*servers):
    """Start each of `servers` on one shared state, and run until the environment says to fail."""
    if "IGNORE_SIGTERM" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    await asyncio.sleep(float(os.environ.get("START_DELAY", 0)))
    state = State()
    running = [await serve(state) for serve in servers]
    record("start")
    print(f"version {IDENTITY['version']} is listening on {len(running)} port(s)", flush=True)
    await asyncio.sleep(float(os.environ.get("EXIT_AFTER", "inf")))
    print("giving up, as EXIT_AFTER asks", file=sys.stderr, flush=True)
    os._exit(3)


if __name__ == "__main__":
    asyncio.run(live(serve_http))
