"""Steady traffic from background threads. Nothing is retried, and every outcome is kept."""

import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tests.harness import web
from tests.harness.waiting import PATIENCE_S, wait_for

LONGEST_RUN_S = 3600
Urls = str | Sequence[str] | Callable[[], Sequence[str]]


class Background:
    """Threads that run from `start` to `stop`, or for the length of a `with` block."""

    def __init__(self, *work: Callable[[], None]):
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=each, daemon=True) for each in work]
        self._deadline = time.monotonic() + LONGEST_RUN_S

    def start(self):
        for thread in self._threads:
            thread.start()
        return self

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def _rest(self, seconds: float) -> bool:
        """False once it is time to stop."""
        return not self._stopped.wait(seconds) and time.monotonic() < self._deadline

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def current(urls: Urls) -> Sequence[str]:
    return [urls] if isinstance(urls, str) else urls() if callable(urls) else urls


@dataclass(frozen=True)
class Outcome:
    id: str
    """Sent as x-request-id, so it is what `Cluster.journal("post")` has."""
    url: str
    method: str
    fresh: bool
    started: float
    """On the wall clock, to compare with logs."""
    seconds: float
    status: int | None = None
    error: str | None = None
    app: str | None = None
    replica: str | None = None
    node: str | None = None
    version: str | None = None


class Load(Background):
    """Workers take turns at being keep-alive GET, keep-alive POST, fresh GET and fresh POST.

    Anything but a 200 is a failure, as is an answer from another app than `app`, and a kept
    connection that was closed without a word. A `with` block begins and ends with some requests.
    """

    def __init__(
        self,
        urls: Urls,
        path="/",
        *,
        workers=4,
        pause_s=0.02,
        methods=("GET", "POST"),
        connections=("keep-alive", "fresh"),
        app=None,
        headers=None,
        timeout_s=PATIENCE_S,
        tls=None,
    ):
        kinds = itertools.islice(itertools.cycle(itertools.product(connections, methods)), workers)
        super().__init__(
            *(
                lambda turn=turn, kind=kind: self._work(turn, kind[0] == "fresh", kind[1])
                for turn, kind in enumerate(kinds)
            )
        )
        self.urls, self.path, self.app, self.headers = urls, path, app, headers or {}
        self.outcomes: list[Outcome] = []
        self._pause_s, self._timeout_s, self._tls = pause_s, timeout_s, tls

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error]

    def answered(self, by="replica", *, since=0.0) -> Counter:
        """Successes by a field of `Outcome`, of the requests begun since a `time.time()`."""
        return Counter(getattr(o, by) for o in self.outcomes if not o.error and o.started >= since)

    def more(self, count=20) -> list[Outcome]:
        """Wait for this many requests that begin from now on."""
        since, first = time.time(), len(self.outcomes)

        def new():
            return [outcome for outcome in self.outcomes[first:] if outcome.started >= since]

        # A real model on a busy machine is slow, so this gives up only when nothing ends at all.
        ended = first
        while len(new()) < count:
            wait_for(lambda: len(self.outcomes) > ended, f"{count} more requests")  # noqa: B023
            ended += 1
        return new()

    def assert_clean(self) -> None:
        __tracebackhide__ = True
        shown = "\n".join(map(str, self.failures[:10]))
        assert self.outcomes, "No request was made"
        assert not shown, f"{len(self.failures)} of {len(self.outcomes)} failed:\n{shown}"

    def __enter__(self):
        self.start()
        try:
            self.more(len(self._threads))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.more(len(self._threads) * 2)
        finally:
            self.stop()

    def _work(self, turn: int, fresh: bool, method: str) -> None:
        kept: dict[str, web.Connection] = {}
        while self._rest(self._pause_s):
            urls = current(self.urls)
            for url in kept.keys() - set(urls):
                kept.pop(url).close()
            if urls:
                turn += 1
                url = urls[turn % len(urls)]
                if url not in kept:
                    kept[url] = web.Connection(url, timeout_s=self._timeout_s, tls=self._tls)
                self.outcomes.append(self._send(kept[url], url, method, fresh))
                if fresh:
                    kept[url].close()
        for connection in kept.values():
            connection.close()

    def _send(self, connection, url, method, fresh) -> Outcome:
        id, started = secrets.token_hex(8), time.time()
        headers = {"x-request-id": id, **self.headers}
        body = id.encode() * 16 if method == "POST" else None
        try:
            reply = connection.request(method, self.path, body=body, headers=headers)
        except OSError as error:
            return Outcome(
                id, url, method, fresh, started, time.time() - started, None, repr(error)
            )
        who = {name: reply.headers[f"x-{name}"] for name in ("app", "replica", "node", "version")}
        error = None
        if reply.status != 200:
            error = f"{reply.status} {reply.body[:200]!r}"
        elif self.app not in (None, who["app"]):
            error = "answered by the wrong app"
        seconds = time.time() - started
        return Outcome(id, url, method, fresh, started, seconds, reply.status, error, **who)


BALANCED = {"min_drain_period": 3}
"""Settings under which a `Balancer` learns of a drain in time, even on a busy machine."""


class Balancer(Background):
    """An outer balancer's view: the proxies that pass /-/healthz. Pass it where URLs are wanted."""

    def __init__(self, urls: Sequence[str], *, interval_s=0.1):
        super().__init__(*(lambda url=url: self._check(url, interval_s) for url in urls))
        self.history: dict[str, list[int | None]] = {url: [self._ask(url)] for url in urls}
        """Each change in a proxy's answer: a status, or None for none."""

    def __call__(self) -> list[str]:
        return [url for url, answers in self.history.items() if answers[-1] == 200]

    def _check(self, url, interval_s) -> None:
        while self._rest(interval_s):
            if (answer := self._ask(url)) != self.history[url][-1]:
                self.history[url].append(answer)

    @staticmethod
    def _ask(url) -> int | None:
        try:
            return web.request("GET", f"{url}/-/healthz", timeout_s=10).status
        except OSError:
            return None
