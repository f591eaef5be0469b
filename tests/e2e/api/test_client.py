"""`towpath.client` against real controllers, agents and proxies."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import types
from asyncio import to_thread
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from grpc import StatusCode

from tests.e2e.serving import (
    Outsider,
    channel,
    deploy_asleep,
    release,
    running,
    send_through,
    statuses,
    told,
    unary,
    wait_waiting,
)
from tests.harness import web
from tests.harness.apps import grpc_app, http_app
from tests.harness.traffic.load import Load
from tests.harness.waiting import holds
from towpath.client import (
    ApiError,
    Client,
    NoReplica,
    ReplyLost,
    Selection,
    SelectionError,
    Unreachable,
)
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER, PIN_HEADER, standing_pin

EXAMPLE = Path(__file__).parents[3] / "examples" / "prefill_decode"
FOR_GOOD = {"ttl_s": 300, "timeout_s": 30}
"""A slot that leaks is then not hidden by its expiry."""
NODES = [{"zone": "a"}, {"zone": "b"}]


@pytest.fixture
async def client(shared):
    async with Client(shared.controller.url, shared.token) as client:
        yield client


@pytest.fixture
def one_slot(shared, client):
    shared.deploy("chat", http_app(max_ongoing_requests=1))
    return client.app("chat")


async def ask(app, path="/", **options) -> dict:
    async with app.choose_replica(**FOR_GOOD | options) as selection:
        response = await selection.dispatch("GET", path)
        assert response.status == 200, await response.text()
        return await response.json()


async def assert_refused(app, why, timeouts_s=(0.3, 1, 3, 10)):
    """On a busy machine, a short deadline may pass before the cause is known."""
    for timeout_s in timeouts_s:
        with pytest.raises(NoReplica) as refused:
            await ask(app, timeout_s=timeout_s)
        if why in str(refused.value):
            return
    raise refused.value


async def assert_full(app):
    await assert_refused(app, "all are at their limit")


def only(replica_id):
    return lambda replicas: next((r for r in replicas if r.replica_id == replica_id), None)


async def test_it_applies_reads_status_and_says_what_is_wrong(shared, client):
    assert (await client.apply({"apps": {"chat": http_app()}}))["chat"].action == "created"
    assert (await ask(client.app("chat")))["app"] == "chat"
    assert set((await client.status()).apps["chat"].replicas) == set(shared.targets("chat"))
    with pytest.raises(ApiError) as refused:
        await client.apply({"apps": {"bad": http_app(replicas=-1)}})
    assert (refused.value.status, refused.value.field) == (422, "apps.bad.replicas")
    with pytest.raises(NoReplica, match="no app named absent"):
        await ask(client.app("absent"))
    async with Client(shared.controller.url, "wrong") as stranger:
        with pytest.raises(ApiError, match="refused the token"):
            await ask(stranger.app("chat"))
    reader = shared.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    async with Client(shared.controller.url, reader) as reading:
        assert (await ask(reading.app("chat")))["app"] == "chat"


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_reader_cannot_reach_an_internal_app(shared, client, limit):
    shared.deploy("inner", http_app(internal=True, max_ongoing_requests=limit))
    assert (await ask(client.app("inner")))["app"] == "inner"
    reader = shared.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    async with Client(shared.controller.url, reader) as reading:
        with pytest.raises(ApiError, match="which is internal"):
            await ask(reading.app("inner"))
    assert shared.api("POST", "/v1/apps/inner/wake", token=reader).status == 403

    key, (replica,) = shared.call("GET", "/v1/client-key")["key"], shared.replicas("inner")
    pinned = {GROUP_HEADER: "inner/http", PIN_HEADER: standing_pin(key, "inner/http", replica.id)}
    assert web.request("GET", f"{shared.node.peer_url}/x", headers=pinned).status == 503
    slot = {"group": "inner/http", "target": replica.id, "ttl_s": 1}
    url, bearer = f"{shared.node.agent_url}/v1/reservations/{'0' * 32}", f"Bearer {key}"
    assert web.request("PUT", url, json=slot, headers={"Authorization": bearer}).status == 403


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_policy_sees_each_replica_and_its_choice_is_honoured(shared, client, limit):
    info = {"model_ids": ["m"], "stats": {"free": 3}, "metadata": {"rank": 1}}
    spec = http_app(replicas=3, info="/info", env={"INFO": json.dumps(info)})
    shared.deploy("chat", spec | {"max_ongoing_requests": limit})
    shared.wait(lambda: all(target["stats"] for target in shared.targets("chat").values()), "stats")
    app, trace = client.app("chat"), {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    for replica, reserve in itertools.product(shared.replicas("chat"), (True, False)):
        options = {"policy": only(replica.id), "reserve": reserve, "trace": trace}
        async with app.choose_replica(model_id="m", **options) as selection:
            assert selection.reserved == bool(limit and reserve)
            assert selection.address == f"{replica.node.address}:{replica.port}"
            assert selection.zone == replica.node.settings["zone"]
            seen = selection.replica
            assert [seen.model_ids, seen.stats, selection.metadata] == [*info.values()]
            assert seen.max_ongoing_requests == limit
            echo = await (await selection.dispatch("POST", "/chat/x", data=b"abc")).json()
        assert (echo["replica"], echo["path"], echo["body_size"]) == (replica.id, "/chat/x", 3)
        assert echo["headers"].items() >= (trace | {"x-model-id": "m"}).items()
        assert not [name for name in echo["headers"] if name.startswith("x-towpath")]


async def test_the_default_choice_avoids_the_replica_that_others_have_loaded(shared, client):
    shared.deploy("chat", http_app(replicas=2))
    replicas, app = shared.replicas("chat"), client.app("chat")
    held = send_through([shared.node], 1, "/chat?hold")
    [busy] = shared.wait(lambda: [r for r in replicas if running([r]) == [1]], "it to run")

    def once_busy(offered):
        return next((replica for replica in offered if replica.queue_length == 1), None)

    async with app.choose_replica(policy=once_busy) as selection:
        assert selection.replica_id == busy.id
    for _ in range(10):
        async with app.choose_replica() as selection:
            assert selection.replica_id != busy.id
    release(replicas)
    assert statuses(held) == {200}


async def test_reservations_and_plain_requests_share_one_limit(shared, client):
    shared.deploy("chat", http_app(max_ongoing_requests=2))
    replicas, app = shared.replicas("chat"), client.app("chat")
    async with app.choose_replica(**FOR_GOOD) as selection:
        sent = send_through(shared.nodes.values(), 3, "/chat?hold")
        await to_thread(wait_waiting, shared, "chat", 2)
        assert running(replicas) == [1]
        await assert_full(app)
        assert (await selection.dispatch("GET", "/")).status == 200
    await to_thread(shared.wait, lambda: running(replicas) == [2], "the freed slot to be used")
    await assert_full(app)
    await to_thread(wait_waiting, shared, "chat", 1)
    unreserved = asyncio.create_task(ask(app, reserve=False))
    await to_thread(wait_waiting, shared, "chat", 2)
    release(replicas)
    assert await unreserved
    assert statuses(sent) == {200}
    assert replicas[0].stats()["peak"] == 2


async def test_a_full_replica_rejects_and_another_is_tried(shared, client):
    shared.deploy("chat", http_app(replicas=3, max_ongoing_requests=1))
    app = client.app("chat")

    def first(replicas):
        return min(replicas, key=lambda replica: replica.replica_id)

    async with AsyncExitStack() as stack:
        choices = [app.choose_replica(policy=first, **FOR_GOOD) for _ in range(3)]
        taken = [await stack.enter_async_context(choice) for choice in choices]
        assert [selection.replica_id for selection in taken] == sorted(shared.targets("chat"))
        waiting = asyncio.create_task(ask(app, policy=first))
        await assert_full(app)
        await taken[1].release()
        assert (await waiting)["replica"] == taken[1].replica_id


async def test_choices_that_are_refused_scale_an_app_up_until_they_give_up(shared, client):
    replicas = {"min": 1, "max": 3, "target_ongoing_requests": 1}
    shared.deploy("chat", http_app(replicas=replicas, max_ongoing_requests=1))
    app = client.app("chat")
    async with AsyncExitStack() as stack:
        choices = [stack.enter_async_context(app.choose_replica()) for _ in range(3)]
        assert len({selection.replica_id for selection in await asyncio.gather(*choices)}) == 3
        extra = [asyncio.create_task(ask(app)) for _ in range(2)]
        await to_thread(wait_waiting, shared, "chat", 2)
        for task in extra:
            task.cancel()
        await to_thread(wait_waiting, shared, "chat", 0)


async def test_many_clients_and_plain_traffic_never_pass_the_limit(shared, client):
    shared.deploy("chat", http_app(replicas=2, max_ongoing_requests=2))
    app = client.app("chat")

    async def work():
        return [await ask(app, "/?delay=0.02") for _ in range(8)]

    with Load(shared.urls, "/chat?delay=0.02", workers=3) as load:
        await asyncio.gather(*(work() for _ in range(8)))
    load.assert_clean()
    assert [replica.stats()["peak"] for replica in shared.replicas("chat")] == [2, 2]


async def test_the_slot_is_freed_by_an_error_by_release_and_by_closing_the_client(shared, one_slot):
    with pytest.raises(ZeroDivisionError):
        async with one_slot.choose_replica(**FOR_GOOD):
            raise ZeroDivisionError
    async with one_slot.choose_replica(**FOR_GOOD) as released:
        await released.release()
        async with one_slot.choose_replica(**FOR_GOOD):
            await released.release()
            await assert_full(one_slot)
    async with AsyncExitStack() as outer:
        async with Client(shared.controller.url, shared.token) as other:
            await outer.enter_async_context(other.app("chat").choose_replica(**FOR_GOOD))
        assert await ask(one_slot)


@types.coroutine
def cancelled_at(coroutine, step, *, late, repeat):
    """Run it, and cancel its task as it suspends for the `step`th time.

    `late` cancels when what it awaits is done and it has not yet resumed; `repeat` cancels at
    each later suspension too, which are those of its clean-up.
    """
    task, error = asyncio.current_task(), None
    for count in itertools.count():
        try:
            awaited = coroutine.throw(error) if error else coroutine.send(None)
        except StopIteration:
            return count
        if count == step and late and awaited is not None:
            awaited.add_done_callback(lambda _: task.cancel())
        elif count == step or (repeat and count > step):
            task.cancel()
        try:
            error = None
            yield awaited
        except BaseException as raised:
            error = raised


async def test_cancellation_at_any_await_leaks_no_slot_and_passes_no_limit(shared, one_slot):
    async def cancelled(step, **manner) -> bool:
        async def run():
            return await cancelled_at(ask(one_slot), step, **manner)

        task = asyncio.create_task(run())
        await asyncio.wait([task])
        assert task.cancelled() or task.result() <= step, "a cancellation was swallowed"
        return task.cancelled()

    await ask(one_slot)
    for late, repeat in itertools.product((False, True), repeat=2):
        step = 0
        while await cancelled(step, late=late, repeat=repeat):
            await ask(one_slot)
            step += 1
        assert step >= 3, "reserving, dispatching and releasing each suspend"
    async with one_slot.choose_replica(**FOR_GOOD):
        await assert_full(one_slot)
    assert shared.replicas("chat")[0].stats()["peak"] == 1


async def test_a_grant_whose_reply_never_came_leaks_no_slot(shared, one_slot):
    await ask(one_slot)
    home = shared.nodes[shared.app("chat")["home"]]
    home.pause()
    try:
        await assert_refused(one_slot, f"{home.name}: no answer in time", (2.5, 10))
    finally:
        home.resume()
    assert await ask(one_slot)
    assert shared.node.get("/chat").status == 200


async def test_a_dispatch_whose_reply_never_came_is_not_repeated_and_frees_the_slot(
    shared, one_slot
):
    async with one_slot.choose_replica(**FOR_GOOD) as selection:
        with pytest.raises(ReplyLost):
            await selection.dispatch("POST", "/?hold", timeout_s=1)
        release(shared.replicas("chat"))
        assert await ask(one_slot)
    assert len(shared.journal("post")) == 1


async def test_a_slot_is_renewed_while_its_client_lives_and_expires_when_it_dies(shared, one_slot):
    program = """if True:
        import asyncio
        from towpath.client import Client

        async def hold():
            async with Client() as client, client.app("chat").choose_replica(ttl_s=3):
                print("reserved", flush=True)
                await asyncio.sleep(600)

        asyncio.run(hold())
    """
    holder = shared.spawn("holder", sys.executable, "-c", program)
    shared.wait(lambda: "reserved" in holder.log, "the reservation")
    waiting = send_through([shared.node], 1, "/chat")
    holds(lambda: not waiting[0].done(), "the slot is kept", for_s=4)
    holder.stop(signal.SIGKILL)
    assert statuses(waiting) == {200}
    assert await ask(one_slot)


async def test_a_selection_admits_one_request_whoever_holds_it(shared, one_slot):
    async def use(data):
        async with Selection.from_dict(data) as copy:
            return (await copy.dispatch("POST", "/")).status

    async with one_slot.choose_replica() as selection:
        data = json.loads(json.dumps(selection.to_dict()))
        outcomes = await asyncio.gather(*(use(data) for _ in range(5)), return_exceptions=True)
        assert [each for each in outcomes if not isinstance(each, SelectionError)] == [200]
        with pytest.raises(SelectionError, match="was used"):
            await selection.dispatch("POST", "/")
    async with one_slot.choose_replica() as selection:
        unused = selection.to_dict()
    with pytest.raises(SelectionError, match="released"):
        await use(unused)
    assert len(shared.journal("post")) == 1
    for secret in (shared.token, shared.call("GET", "/v1/client-key")["key"]):
        assert secret not in json.dumps(data)


async def test_a_reply_streams_and_a_rollout_waits_for_it_and_for_a_reservation(shared, client):
    spec = {"max_ongoing_requests": 2}
    shared.deploy("chat", http_app("1", **spec))
    [old], app = shared.replicas("chat"), client.app("chat")
    async with app.choose_replica() as streaming, app.choose_replica() as unused:
        events = await streaming.dispatch("GET", "/sse", params={"count": "2", "hold": ""})
        assert await events.content.readuntil(b"\n\n") == b"data: 0\n\n"
        shared.put("chat", http_app("2", **spec))
        await to_thread(shared.wait, lambda: shared.replicas("chat", "DRAINING"), "the drain")
        release([old])
        assert await events.read() == b"data: 1\n\ndata: end\n\n"
        await streaming.release()
        await to_thread(holds, lambda: shared.replicas("chat", "DRAINING"), "it waits", for_s=1.5)
        assert (await (await unused.dispatch("GET", "/")).json())["version"] == "1"
    await to_thread(shared.settle, "chat")
    assert (await ask(app))["version"] == "2"


async def test_outside_callers_cannot_pin_or_reserve(shared, client):
    shared.deploy("chat", http_app(replicas=2, max_ongoing_requests=1))
    home = shared.nodes[shared.app("chat")["home"]]
    async with client.app("chat").choose_replica() as selection:
        pinned = {GROUP_HEADER: "chat/http", PIN_HEADER: selection.to_dict()["pin"]}
        for node in shared.nodes.values():
            echo = node.get("/chat", headers=pinned).json
            assert echo["replica"] != selection.replica_id
            assert not pinned.keys() & echo["headers"].keys()
            assert node.get("/", headers=pinned).status == 404
            for proof in ({}, {PIN_HEADER: "0" * 32}, {KEY_HEADER: "0" * 64}, {KEY_HEADER: ""}):
                headers = {GROUP_HEADER: "chat/http", **proof}
                assert web.request("GET", f"{node.peer_url}/", headers=headers).status >= 400
        body = {"group": "chat/http", "target": selection.replica_id}
        for method, headers in itertools.product(
            ("PUT", "DELETE"), ({}, {"Authorization": "Bearer x"})
        ):
            url = f"{home.agent_url}/v1/reservations/{pinned[PIN_HEADER]}"
            assert web.request(method, url, json=body, headers=headers).status in (401, 403)
        assert (await selection.dispatch("GET", "/")).status == 200
    assert sum(replica.stats()["requests"] for replica in shared.replicas("chat")) == 3


@pytest.mark.parametrize("limit", [None, 1])
async def test_a_grpc_selection_pins_a_users_own_stub(shared, client, limit):
    shared.deploy("echo", grpc_app(replicas=2, max_ongoing_requests=limit))
    for replica in shared.replicas("echo") * 2:
        async with client.app("echo").choose_replica(policy=only(replica.id)) as selection:
            with channel(selection.grpc_address) as pinned:
                metadata = dict(selection.grpc_metadata)
                assert told(unary(pinned, **metadata))["replica"] == replica.id
                again = unary(pinned, **metadata).code()
                assert again == (StatusCode.UNAVAILABLE if limit else StatusCode.OK)


async def test_choosing_wakes_an_app_at_zero(shared, client):
    cold = {"min": 0, "max": 1}
    apps = {
        "free": http_app(replicas=cold),
        "limited": http_app(replicas=cold, max_ongoing_requests=1),
    }
    deploy_asleep(shared, apps)
    shared.deploy("off", http_app(replicas=0))
    answers = await asyncio.gather(*(ask(client.app(name)) for name in apps))
    assert [answer["app"] for answer in answers] == list(apps)
    await assert_refused(client.app("off"), "the app has no replicas")


@pytest.mark.extended
async def test_it_works_with_the_controller_down_and_follows_the_home(cluster):
    cluster.start(nodes=3, peer_timeout=2)
    server = Outsider(cluster)
    free = {"targets": [server.address]}
    limited = free | {"max_ongoing_requests": 1}
    cluster.apply({"free": free, "limited": limited, "spread": http_app(replicas=3)})
    home = cluster.nodes[cluster.app("limited")["home"]]

    def on_the_home(replicas):
        return max(replicas, key=lambda replica: replica.node == home.name)

    async with Client(cluster.controller.url, cluster.token) as client:
        apps = [client.app("free"), client.app("limited")]
        assert all([await ask(app) for app in apps])
        spread = client.app("spread")
        assert (await ask(spread, policy=on_the_home))["node"] == home.name
        cluster.controller.kill()
        assert all([await ask(app) for app in apps])
        with pytest.raises(Unreachable):
            await client.status()

        await to_thread(home.power_off)
        assert all([await ask(app) for app in apps * 5])
        assert await ask(apps[1], reserve=False)
        async with apps[1].choose_replica():
            await assert_full(apps[1])
        for node in {*cluster.nodes.values()} - {home}:  # Each agent finds out for itself.
            await to_thread(cluster.wait, lambda node=node: node.get("/limited").status == 200)
        with pytest.raises(SelectionError, match="no longer served"):
            await ask(spread, policy=on_the_home)
        assert (await ask(spread, policy=on_the_home))["node"] != home.name

        await to_thread(cluster.controller.start)
        await client.apply({"apps": {"late": free}})
        assert await ask(client.app("late"))


async def test_with_no_proxy_it_goes_straight_to_the_replica(cluster):
    cluster.start(proxy_location="disabled")
    cluster.apply({"free": http_app(), "limited": http_app(max_ongoing_requests=1)})
    async with Client(cluster.controller.url, cluster.token) as client:
        assert (await ask(client.app("free")))["app"] == "free"
        await assert_refused(client.app("limited"), "needs a healthy HAProxy")


@pytest.mark.extended
def test_the_prefill_and_decode_example_runs_as_its_file_says(cluster):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env, address = cluster.env | {"PATH": path}, cluster.new_address()
    places = ["--address", address, "--listen", f"{address}:7400"]
    up = cluster.spawn_cli("up", EXAMPLE / "apps.yaml", *places, env={"PATH": path})
    cluster.wait(lambda: web.request("GET", f"http://{address}:8000/-/routes").json, "the routes")
    cluster.wait(lambda: list((cluster.directory / "xdg").glob("towpath/local.json")), "up")
    command = ["python3", EXAMPLE / "ask.py", "one two three"]
    asked = subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)
    assert asked.stdout.split() == ["one", "two", "three"] * 4, asked.stderr
    assert up.stop(signal.SIGINT) == 0
