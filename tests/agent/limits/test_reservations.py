"""Reservations at a real home proxy."""

import secrets
from concurrent.futures import ThreadPoolExecutor

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.shared import only_haproxy
from tests.harness.traffic.load import Load
from tests.harness.waiting import holds
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER, REFUSED_HEADER

pytestmark = only_haproxy


class Desk:
    """A client of the home of an app with one replica."""

    def __init__(self, cluster, limit):
        cluster.deploy("chat", http_app(max_ongoing_requests=limit))
        self.node, (self.replica,) = cluster.node, cluster.replicas("chat")
        self._headers = {"Authorization": f"Bearer {cluster.call('GET', '/v1/client-key')['key']}"}

    def _ask(self, method, pin, body=None):
        url = f"{self.node.agent_url}/v1/reservations/{pin}"
        return web.request(method, url, json=body, headers=self._headers).status

    def reserve(self, pin, **fields):
        reservation = {"group": "chat/http", "target": self.replica.id, "ttl_s": 120}
        return self._ask("PUT", pin, reservation | fields)

    def release(self, pin):
        assert self._ask("DELETE", pin) == 204

    def dispatch(self, pin, path="/"):
        headers = {GROUP_HEADER: "chat/http", PIN_HEADER: pin}
        return web.request("POST", self.node.peer_url + path, headers=headers)


def pin():
    return secrets.token_hex(16)


def test_a_pin_holds_one_slot_and_admits_one_request(single):
    desk, first, second = Desk(single, 1), pin(), pin()
    assert [desk.reserve(first), desk.reserve(first), desk.reserve(second)] == [200, 200, 409]
    assert desk.dispatch(first).status == 200
    assert desk.dispatch(first).headers[REFUSED_HEADER]
    desk.release(first)
    desk.release(first)
    single.wait(lambda: desk.reserve(second) == 200, "the slot")
    desk.release(second)
    assert desk.dispatch(second).headers[REFUSED_HEADER]


def test_what_cannot_be_reserved_says_why(single):
    desk, late = Desk(single, 1), pin()
    desk.release(late)
    assert desk.reserve(late) == 409
    assert desk.reserve(pin(), target="nobody") == 404
    assert desk.reserve(pin(), ttl_s=0) == 422
    single.deploy("chat", http_app())
    assert desk.reserve(pin()) == 421


def test_the_slot_of_a_dead_client_expires_and_serves_the_queue(single):
    desk, forgotten = Desk(single, 1), pin()
    assert desk.reserve(forgotten, ttl_s=0.3) == 200
    assert desk.node.get("/chat").status == 200
    assert desk.dispatch(forgotten).headers[REFUSED_HEADER]


def test_a_slot_released_in_mid_request_is_free_only_when_that_ends(single):
    desk, hasty = Desk(single, 1), pin()
    assert desk.reserve(hasty) == 200
    with ThreadPoolExecutor() as pool:
        running = pool.submit(desk.dispatch, hasty, "/?hold")
        single.wait(lambda: desk.replica.stats()["holding"])
        desk.release(hasty)
        queued = pool.submit(desk.node.get, "/chat")
        holds(lambda: desk.reserve(pin()) == 409 and not queued.done(), "no room", for_s=0.5)
        desk.replica.set(holding=False)
    assert (running.result().status, queued.result().status) == (200, 200)
    assert desk.replica.stats()["peak"] == 1


def test_reservations_and_other_traffic_together_never_pass_the_limit(single):
    desk = Desk(single, 3)

    def reserve_and_dispatch(_):
        mine = pin()
        single.wait(lambda: desk.reserve(mine) == 200, "a slot", interval_s=0.01)
        status = desk.dispatch(mine, "/?delay=0.02").status
        desk.release(mine)
        return status

    with (
        Load(desk.node.url, "/chat?delay=0.02", pause_s=0.04) as load,
        ThreadPoolExecutor(4) as pool,
    ):
        assert set(pool.map(reserve_and_dispatch, range(60))) == {200}
    load.assert_clean()
    assert desk.replica.stats()["peak"] == 3


def test_a_new_agent_keeps_the_reservations_of_the_old_one(single):
    desk, kept = Desk(single, 1), pin()
    assert desk.reserve(kept) == 200
    desk.node.restart(kill=True)
    assert [desk.reserve(pin()), desk.reserve(kept)] == [409, 200]
    assert desk.dispatch(kept).status == 200
    desk.release(kept)
    assert desk.node.get("/chat").status == 200
