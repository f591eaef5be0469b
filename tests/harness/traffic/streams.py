"""Streams held open from background threads, each checked for gaps and cuts."""

import asyncio
import http.client
import itertools
from contextlib import closing

import aiohttp

from tests.harness import web
from tests.harness.traffic.load import Background, Urls, current
from tests.harness.waiting import PATIENCE_S, wait_for


class Stream(Background):
    """One stream to the test server at `route`, until it is stopped.

    With a `length`, it is one stream of that many messages after another, over `urls` in turn.
    A `with` block begins and ends with a message.
    """

    def __init__(self, urls: Urls, route: str, *, length=0, interval_s=0.05):
        super().__init__(self._work)
        self.urls, self.route = urls, route.rstrip("/")
        self.length, self.interval_s = length, interval_s
        self.messages = 0
        self.completed = 0
        self.replica: str | None = None
        """The one that serves the latest stream."""
        self.failures: list[str] = []

    def more(self, count=3) -> None:
        """Wait for this many further messages, or for a failure."""
        goal = self.messages + count
        wait_for(lambda: self.messages >= goal or self.failures, f"{count} more messages")

    def assert_clean(self) -> None:
        __tracebackhide__ = True
        assert not self.failures, "\n".join(self.failures[:10])
        assert self.messages, "No message came"

    def __enter__(self):
        self.start().more(1)
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.more()
        finally:
            self.stop()

    def _work(self) -> None:
        for turn in itertools.count():
            if urls := current(self.urls):
                url = urls[turn % len(urls)]
                try:
                    self._follow(url)
                    self.completed += 1
                except (
                    AssertionError,
                    OSError,
                    http.client.HTTPException,
                    aiohttp.ClientError,
                ) as e:
                    self.failures.append(f"{type(self).__name__} {url} on {self.replica}: {e!r}")
            if not self.length or not self._rest(self.interval_s):
                return

    def _follow(self, url: str) -> None:
        raise NotImplementedError


class EventStream(Stream):
    def _follow(self, url):
        with web.Connection(url) as connection:
            query = f"count={self.length}&interval={self.interval_s}"
            connection.raw.request("GET", f"{self.route}/sse?{query}")
            with closing(connection.raw.getresponse()) as response:
                assert response.status == 200, f"{response.status} {response.read(200)!r}"
                self.replica = response.headers["x-replica"]
                for due in [*range(self.length), "end"] if self.length else itertools.count():
                    event = response.readline() + response.readline()
                    assert event == f"data: {due}\n\n".encode(), f"got {event!r} for event {due}"
                    self.messages += 1
                    if not self.length and not self._rest(0):
                        return
                assert response.read() == b"", "more came after the end"


class WebSocket(Stream):
    def _follow(self, url):
        asyncio.run(self._converse(url))

    async def _converse(self, url):
        async def note_replica(_session, _context, ended):
            self.replica = ended.response.headers.get("x-replica")

        trace = aiohttp.TraceConfig()
        trace.on_request_end.append(note_replica)
        async with aiohttp.ClientSession(trace_configs=[trace]) as session:
            session._retry_connection = False  # aiohttp has no public switch for it.
            async with session.ws_connect(f"{url}{self.route}/ws") as socket:
                for number in range(self.length) if self.length else itertools.count():
                    await socket.send_str(str(number))
                    echo = await socket.receive(PATIENCE_S)
                    assert echo.data == str(number), f"got {echo!r} for message {number}"
                    self.messages += 1
                    await asyncio.sleep(self.interval_s)
                    if not self.length and not self._rest(0):
                        return
