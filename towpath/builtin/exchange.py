"""One request for an app: held if need be, and tried on one server after another."""

import asyncio
import random
import time
from collections import Counter

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from towpath.builtin import headers
from towpath.builtin.attempt import Attempt
from towpath.builtin.context import Context
from towpath.builtin.relay import LogEntry, OwnReply, Relay
from towpath.builtin.routing import choose, serving, stripped_prefix
from towpath.wire.endpoint import AFFINITY_HEADER, MODEL_HEADER, QUEUE_HEADER, REPLICA_HEADER
from towpath.wire.hidden_paths import is_hidden
from towpath.wire.proxy import ServedGroup, way_to_home, way_to_target
from towpath.wire.request_limits import HOPS_HEADER, HOPS_VALUE, LOOP_REFUSAL, MAX_HOPS
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
LEAST_PATIENCE_S = 0.2
"""The agent needs a moment to see a waiting request, which is what wakes its app."""
RETRY_PAUSE_S = 1.0


class Renamed(OwnReply):
    """No replica knows the model by the name that the gateway sent."""


class Exchange:
    """aiohttp cancels `run` when the client goes, so an abandoned request reaches no replica."""

    def __init__(
        self,
        context: Context,
        request: web.BaseRequest,
        key: str,
        entry: LogEntry,
        *,
        from_gateway: bool = False,
        by_link: bool = False,
        rerouted: Relay | None = None,
    ) -> None:
        """`rerouted` has another node's request, which a guarded replica here has refused."""
        from_gateway = from_gateway or rerouted is not None  # Its path and headers are final too.
        self._rerouted = rerouted is not None
        self._context = context
        self._request = request
        self._key = key
        self._entry = entry
        self._settings = context.options.settings
        self._from_gateway = from_gateway
        self._model = request.headers.get(MODEL_HEADER) if from_gateway else None
        self._affinity = request.headers.get(AFFINITY_HEADER) if from_gateway else None
        terms = request.headers.get(QUEUE_HEADER, "-1") if from_gateway else "-1"
        patience_s = int(terms.rpartition(" ")[2]) / 1000
        self._patience_s = max(patience_s, LEAST_PATIENCE_S) if patience_s >= 0 else None
        whole = from_gateway or by_link
        self._prefix = "" if whole else stripped_prefix(context.table.routes[key].group)
        self._tried: set[str] = set()
        self._relay = rerouted or Relay(context, request, entry)

    async def run(self) -> web.StreamResponse:
        with self._context.traffic.serving():
            try:
                if headers.hops(self._request.headers) >= MAX_HOPS:
                    raise OwnReply(508, LOOP_REFUSAL)
                self._refuse_hidden_path()
                return await self._try_servers()
            except OwnReply as own_reply:
                self._context.traffic.answered(self._key, own_reply.status)
                raise

    def _refuse_hidden_path(self) -> None:
        route = self._context.table.routes.get(self._key)
        path = self._request.rel_url.raw_path.removeprefix(self._prefix)
        if route and route.group.hidden_paths and is_hidden(path, route.group.hidden_paths):
            raise OwnReply(404, "This path belongs to the app's sleep, and is not routed.")

    async def _try_servers(self) -> web.StreamResponse:
        unreachable: set[str] = set()
        ever_unreachable: set[str] = set()
        retries_left = self._settings.retries
        while True:
            attempt = await self._next_attempt()
            if attempt.address in unreachable:
                # Every server has been tried. Wait for one to return or be replaced.
                unreachable.clear()
                await self._context.route_changed(self._key, RETRY_PAUSE_S)
                continue
            try:
                with self._context.traffic.trying(attempt):
                    async with attempt.watched():
                        return await self._try(attempt)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                unreachable.add(attempt.address)
                own_reply, repeatable = OwnReply(503, "No replica could be reached."), True
                if retries_left and attempt.address not in ever_unreachable:
                    # A server's first refusal costs no retry, so any number of them may be dead.
                    ever_unreachable.add(attempt.address)
                    retries_left += 1
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                if self._relay.response is not None:
                    return self._relay.break_off(self._relay.response)
                self._context.traffic.tried(attempt, failed=True)
                if isinstance(error, TimeoutError) and not attempt.was_cut:
                    raise OwnReply(504, "The replica did not answer in time.") from None
                own_reply = OwnReply(502, "The replica gave no valid answer.")
                repeatable = self._request.method in SAFE_METHODS and not self._relay.upload_begun
            finally:
                self._context.wake(self._key)
            if not repeatable or not retries_left:
                raise own_reply
            retries_left -= 1
            self._entry.retries += 1

    async def _next_attempt(self) -> Attempt:
        """Choose a server. The request waits its turn while there is none, or none has a slot.

        The caller must count the attempt before its next `await`. Otherwise the server could be
        removed, and reported as idle, just before it gets this request.
        """
        context, waiting = self._context, self._context.traffic.waiting[self._key]
        if not waiting and (attempt := self._choose()):
            return attempt
        group = self._route().group
        # One request may always wait, or nothing would wake the app.
        if group.max_queued_requests is not None and waiting >= (group.max_queued_requests or 1):
            raise OwnReply(503, "Too many requests are waiting.")
        began, earlier_s = time.monotonic(), self._entry.queue_s
        queue_s = self._settings.queue_timeout + (0 if group.targets else group.hold_s or 0)
        try:
            with context.traffic.holding(self._key):
                if not waiting:
                    context.notify()
                async with asyncio.timeout(self._patience_s), context.queue(self._key):
                    while not (attempt := self._choose()):
                        waited_s = earlier_s + time.monotonic() - began
                        await context.route_changed(self._key, self._left_s(queue_s, waited_s))
                    return attempt
        except TimeoutError:
            raise OwnReply(503, "No replica took the request within fallback_after.") from None
        finally:
            self._entry.queue_s += time.monotonic() - began

    def _route(self) -> ServedGroup:
        if route := self._context.table.routes.get(self._key):
            return route
        raise OwnReply(503, "The app has been removed.")

    def _choose(self) -> Attempt | None:
        context, route, usual_s = self._context, self._route(), self._settings.request_timeout
        silence_s = route.group.request_timeout_s or usual_s
        # A rerouted request already has a slot at its home, and must not wait there for another.
        if not self._rerouted and (home := context.home_of(route)):
            way = way_to_home(home, context.peer_address, context.options)
            # The home enforces a shorter timeout itself, and does not count time in its queue.
            return Attempt(self._key, home, None, max(silence_s, usual_s), way)
        running = context.traffic.running.get(self._key, Counter())
        named = serving(route, self._model) if self._model else route
        if target := choose(named, self._tried, running, random.random, self._affinity):
            chosen = route.group.targets[target]
            way = way_to_target(chosen, context.node)
            return Attempt(self._key, chosen.address, target, silence_s, way)
        if (
            route.group.targets.keys() - route.avoid
            and not named.group.targets.keys() - route.avoid
        ):
            raise Renamed(503, "The model has been renamed.")
        return None

    def _left_s(self, queue_s: float, waited_s: float) -> float:
        """How much longer the request may wait. Raises the 503 once that time is over."""
        group = (route := self._route()).group
        if group.targets.keys() - route.avoid:
            left_s, reason = queue_s - waited_s, "No replica could take the request in time."
        else:
            left_s = (group.hold_s or 0) - waited_s
            reason = group.unavailable or "No replica is available."
        if left_s <= 0:
            raise OwnReply(503, reason)
        return left_s

    async def _try(self, attempt: Attempt) -> web.StreamResponse:
        context, entry = self._context, self._entry
        entry.target, entry.address = attempt.target, attempt.address
        self._tried.add(attempt.target or attempt.address)
        outgoing = self._outgoing_headers(to_home=attempt.target is None)
        path = self._request.rel_url.raw_path.removeprefix(self._prefix) or "/"
        async with self._relay.send(self._session(attempt), attempt, path, outgoing) as reply:
            if attempt.target is not None:  # A forwarded request is counted by the home.
                context.traffic.tried(attempt, failed=reply.status >= 500)
                context.traffic.answered(self._key, reply.status, entry.reply_s)
            if self._model and attempt.target is not None:
                took = f"{attempt.target} {round(1000 * (entry.reply_s or 0))}"
                self._relay.added_headers[REPLICA_HEADER] = took
            self._relay.restore_location(reply, self._prefix, outgoing)
            return await self._relay.pass_back(reply, attempt)

    def _session(self, attempt: Attempt) -> aiohttp.ClientSession:
        """Some servers close a connection just after a reply without saying so, and the next
        request on it fails. So only a first try that can be repeated risks a shared connection."""
        context = self._context
        if attempt.way and attempt.way.tls_name:
            return context.tls_session
        if attempt.target is None:
            return context.session
        trusted = context.table.routes[self._key].group.reuse_connections
        shares = (trusted or self._request.method in SAFE_METHODS) and not self._entry.retries
        return context.session if shares else context.single_use_session

    def _outgoing_headers(self, *, to_home: bool) -> CIMultiDict[str]:
        received, keys = self._request.headers, self._context.options.keys
        if self._from_gateway:  # Its forwarded headers were set on its way to the gateway.
            outgoing = headers.passed_on(received)
        else:
            outgoing = self._relay.outgoing_headers(self._prefix)
        if not to_home:
            outgoing.add(HOPS_HEADER, HOPS_VALUE)
            if self._context.table.routes[self._key].group.models:
                headers.address_to_model_server(outgoing)
        elif keys:
            outgoing.update({GROUP_HEADER: self._key, KEY_HEADER: keys.peer})
            for name in (MODEL_HEADER, AFFINITY_HEADER, QUEUE_HEADER) if self._from_gateway else ():
                if name in received:
                    outgoing[name] = received[name]
        return outgoing
