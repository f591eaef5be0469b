import asyncio
import json
import socket
import tracemalloc
from functools import reduce

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.longpoll.documents import documents, seeded, text, without_nulls
from tests.longpoll.serving import serving, until
from towpath.longpoll.patch import apply
from towpath.longpoll.publisher import (
    HISTORY_BYTES,
    HISTORY_PATCHES,
    HISTORY_PATCHES_OF_ONE,
    Publisher,
    PublisherClosed,
)


@pytest.fixture
def publisher():
    return Publisher("cluster", 7)


async def ask(publisher, cursor=None, *, key="K", wait_s=60, delta=True):
    return json.loads(await publisher.poll(key, cursor, wait_s, delta))


async def parked(publisher, key="K", count=1):
    cursor = publisher.cursor(key)
    polls = [asyncio.create_task(publisher.poll(key, cursor, 60, True)) for _ in range(count)]
    await until(lambda: publisher.waiters(key) == count)
    return polls


async def test_the_three_kinds_of_reply(publisher):
    publisher.replace("K", {"a": 1})
    first = await ask(publisher)
    head = {"cluster": "cluster", "term": 7, "cursor": publisher.cursor("K")}
    assert first == head | {"kind": "snapshot", "value": {"a": 1}}
    for delta in (True, False):
        reply = await ask(publisher, first["cursor"], wait_s=0.01, delta=delta)
        assert reply == head | {"kind": "unchanged"}

    publisher.update("K", {"b": 2})
    publisher.update("K", {"a": None})
    head["cursor"] = publisher.cursor("K")
    patches = [{"b": 2}, {"a": None}]
    assert await ask(publisher, first["cursor"]) == head | {"kind": "delta", "patches": patches}
    whole = await ask(publisher, first["cursor"], delta=False)
    assert whole == head | {"kind": "snapshot", "value": {"b": 2}}


async def test_a_cursor_that_is_not_this_keys_gets_a_snapshot_at_once(publisher):
    earlier_start = Publisher("cluster", 7)
    earlier_start.replace("K", {"a": "old"})
    publisher.replace("K", {"a": 1})
    publisher.replace("OTHER", {"a": 2})
    publisher.replace("K", {"a": 3})
    earlier_start.replace("K", {"a": "older"})
    earlier_start.replace("K", {"a": "oldest"})
    assert earlier_start.position("K") == publisher.position("K")

    ours = publisher.cursor("K")
    malformed = ["", "-", "x", ours + "\n", ours + "9" * 5000, ours[:-1] + "٣"]
    for cursor in [*malformed, ours + "0", earlier_start.cursor("K")]:
        assert publisher.position_of("K", cursor) is None
        assert (await ask(publisher, cursor))["value"] == {"a": 3}
    assert (await ask(publisher, publisher.cursor("OTHER")))["value"] == {"a": 3}


async def test_a_poll_wakes_only_when_its_own_content_changes(publisher):
    publisher.replace("K", {"a": {"x": 1}})
    position = publisher.position("K")
    [poll] = await parked(publisher)
    publisher.replace("OTHER", {"a": 1})
    publisher.remove("OTHER")
    publisher.replace("K", {"a": {"x": 1, "y": None}})
    publisher.update("K", {"absent": None})
    await ask(publisher, publisher.cursor("IDLE"), key="IDLE", wait_s=0.01)
    assert not poll.done()
    assert publisher.position("K") == position

    publisher.update("K", {"a": {"x": 2}})
    assert json.loads(await poll)["patches"] == [{"a": {"x": 2}}]
    assert publisher.position("K") > position


async def test_one_change_among_many_targets_is_a_small_reply(publisher):
    targets = {f"t{number}": {"ip": "127.0.0.1", "port": number} for number in range(1000)}
    publisher.update("K", {"app": {"targets": targets}})
    cursor = publisher.cursor("K")
    publisher.update("K", {"app": {"targets": targets | {"new": {"port": 1}}}})
    assert len(await publisher.poll("K", cursor, 0, True)) < 200


async def test_ten_thousand_waiters_are_small_and_share_one_reply(publisher):
    tracemalloc.start()
    try:
        polls = await parked(publisher, count=10_000)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert publisher.subscribers == 10_000
    publisher.update("K", {"a": 1})
    replies = await asyncio.gather(*polls)
    assert all(reply is replies[0] for reply in replies)
    assert held < 10_000 * 3000
    assert publisher.subscribers == 0


@pytest.mark.parametrize(("changes", "size"), [(HISTORY_PATCHES + 1, 1), (4, HISTORY_BYTES // 4)])
async def test_a_cursor_older_than_the_history_gets_a_snapshot(publisher, changes, size):
    cursors = []
    for number in range(changes):
        cursors.append(publisher.cursor("K"))
        publisher.update("K", {"a": str(number) * size})
    kinds = [(await ask(publisher, cursor))["kind"] for cursor in cursors]
    assert kinds == ["snapshot"] + ["delta"] * (changes - 1)


async def test_unpublished_and_removed_keys_leave_nothing_behind(publisher):
    async def use(keys):
        for key in keys:
            assert (await ask(publisher, key=key))["value"] == {}
            await ask(publisher, publisher.cursor(key), key=key, wait_s=1e-6)
            publisher.replace(key, {"a": 1})
            publisher.remove(key)

    tracemalloc.start()
    try:
        await use(f"K{number}" for number in range(300))
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    kept = snapshot.filter_traces([tracemalloc.Filter(True, "*/longpoll/publisher.py")]).traces
    assert len(kept) < 100


async def test_removal_empties_a_key_and_its_old_cursors_stay_stale(publisher):
    publisher.replace("K", {"a": 1})
    old = publisher.cursor("K")
    [poll] = await parked(publisher)
    publisher.remove("K")
    assert json.loads(await poll)["value"] == {}
    publisher.replace("K", {"b": 1})
    assert (await ask(publisher, old))["value"] == {"b": 1}


async def test_closing_ends_pending_and_later_polls(publisher):
    [poll] = await parked(publisher)
    publisher.close()
    for ended in (poll, ask(publisher), ask(publisher, publisher.cursor("K"))):
        with pytest.raises(PublisherClosed):
            await ended


async def test_a_wait_is_capped_and_jittered(publisher, monkeypatch):
    loop, delays = asyncio.get_running_loop(), []
    monkeypatch.setattr(
        loop, "call_later", lambda delay, *call: delays.append(delay) or loop.call_soon(*call)
    )
    for _ in range(20):
        await ask(publisher, publisher.cursor("K"), wait_s=float("inf"))
    assert all(270 <= delay <= 300 for delay in delays)
    assert len(set(delays)) > 1


@seeded
@given(st.lists(st.tuples(st.sampled_from(["update", "replace", "remove"]), documents), max_size=8))
def test_a_subscriber_at_any_cursor_reaches_the_published_document(steps):
    async def run():
        publisher, expected, seen = Publisher("cluster", 1), {}, []
        for action, document in steps:
            seen.append(await ask(publisher, wait_s=0))
            if action == "remove":
                publisher.remove("K")
                expected = {}
            else:
                getattr(publisher, action)("K", document)
                expected = without_nulls(expected | document if action == "update" else document)
            for held in seen:
                reply = await ask(publisher, held["cursor"], wait_s=0)
                value = reduce(apply, reply.get("patches", []), reply.get("value", held["value"]))
                assert text(value) == text(expected)

    asyncio.run(run())


async def test_subscribers_that_stop_reading_or_vanish_delay_nobody():
    async with serving() as server, aiohttp.ClientSession() as session:
        publisher = server.publisher
        request = (
            f"GET /v1/watch/K?cursor={publisher.cursor('K')} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
        )
        with socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(request)
            with socket.create_connection(("127.0.0.1", server.port)) as vanishing:
                vanishing.sendall(request)
                await until(lambda: publisher.waiters("K") == 2)
            await until(lambda: publisher.waiters("K") == 1)

            # Far more than the slow subscriber's socket can hold.
            publisher.update("K", {"big": "x" * 20_000_000})
            for number in range(20):
                query = {"cursor": publisher.cursor("K"), "delta": 1}
                poll = asyncio.ensure_future(session.get(f"{server.url}/v1/watch/K", params=query))
                await until(lambda: publisher.waiters("K") == 1)
                publisher.update("K", {"n": number})
                assert (await (await poll).json())["patches"] == [{"n": number}]


async def test_a_document_that_is_encoded_in_parts_arrives_whole():
    many = {f"app{n}": {"text": "é" * 100} for n in range(1001)}
    for document in (many, {"apps": many, 'a "name"': [1], "empty": {}}):
        feeds = Publisher("c", 1)
        feeds.replace("key", document)
        assert json.loads(await feeds.poll("key", None, 0, True))["value"] == document


async def test_a_key_of_one_app_has_a_short_history(publisher):
    cursors = []
    for number in range(HISTORY_PATCHES_OF_ONE + 1):
        cursors.append(publisher.cursor("K/app"))
        publisher.update("K/app", {"a": number})
    kinds = [(await ask(publisher, cursor, key="K/app"))["kind"] for cursor in cursors]
    assert kinds == ["snapshot"] + ["delta"] * HISTORY_PATCHES_OF_ONE
