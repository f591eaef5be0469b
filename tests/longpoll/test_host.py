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
from towpath.longpoll.host import HISTORY_BYTES, HISTORY_PATCHES, Host, HostClosed
from towpath.longpoll.patch import apply


@pytest.fixture
def host():
    return Host("cluster", 7)


async def ask(host, cursor=None, *, key="K", wait_s=60, delta=True):
    return json.loads(await host.poll(key, cursor, wait_s, delta))


async def parked(host, key="K", count=1):
    cursor = host.cursor(key)
    polls = [asyncio.create_task(host.poll(key, cursor, 60, True)) for _ in range(count)]
    await until(lambda: host.waiters(key) == count)
    return polls


async def test_the_three_kinds_of_reply(host):
    host.replace("K", {"a": 1})
    first = await ask(host)
    head = {"cluster": "cluster", "term": 7, "cursor": host.cursor("K")}
    assert first == head | {"kind": "snapshot", "value": {"a": 1}}
    for delta in (True, False):
        reply = await ask(host, first["cursor"], wait_s=0.01, delta=delta)
        assert reply == head | {"kind": "unchanged"}

    host.update("K", {"b": 2})
    host.update("K", {"a": None})
    head["cursor"] = host.cursor("K")
    patches = [{"b": 2}, {"a": None}]
    assert await ask(host, first["cursor"]) == head | {"kind": "delta", "patches": patches}
    whole = await ask(host, first["cursor"], delta=False)
    assert whole == head | {"kind": "snapshot", "value": {"b": 2}}


async def test_a_cursor_that_is_not_this_keys_gets_a_snapshot_at_once(host):
    earlier_start = Host("cluster", 7)
    earlier_start.replace("K", {"a": "old"})
    host.replace("K", {"a": 1})
    host.replace("OTHER", {"a": 2})
    host.replace("K", {"a": 3})
    earlier_start.replace("K", {"a": "older"})
    earlier_start.replace("K", {"a": "oldest"})
    assert earlier_start.position("K") == host.position("K")

    ours = host.cursor("K")
    malformed = ["", "-", "x", ours + "\n", ours + "9" * 5000, ours[:-1] + "٣"]
    for cursor in [*malformed, ours + "0", earlier_start.cursor("K")]:
        assert host.position_of("K", cursor) is None
        assert (await ask(host, cursor))["value"] == {"a": 3}
    assert (await ask(host, host.cursor("OTHER")))["value"] == {"a": 3}


async def test_a_poll_wakes_only_when_its_own_content_changes(host):
    host.replace("K", {"a": {"x": 1}})
    position = host.position("K")
    [poll] = await parked(host)
    host.replace("OTHER", {"a": 1})
    host.remove("OTHER")
    host.replace("K", {"a": {"x": 1, "y": None}})
    host.update("K", {"absent": None})
    await ask(host, host.cursor("IDLE"), key="IDLE", wait_s=0.01)
    assert not poll.done()
    assert host.position("K") == position

    host.update("K", {"a": {"x": 2}})
    assert json.loads(await poll)["patches"] == [{"a": {"x": 2}}]
    assert host.position("K") > position


async def test_one_change_among_many_targets_is_a_small_reply(host):
    targets = {f"t{number}": {"ip": "127.0.0.1", "port": number} for number in range(1000)}
    host.update("K", {"app": {"targets": targets}})
    cursor = host.cursor("K")
    host.update("K", {"app": {"targets": targets | {"new": {"port": 1}}}})
    assert len(await host.poll("K", cursor, 0, True)) < 200


async def test_ten_thousand_waiters_are_small_and_share_one_reply(host):
    tracemalloc.start()
    try:
        polls = await parked(host, count=10_000)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert host.subscribers == 10_000
    host.update("K", {"a": 1})
    replies = await asyncio.gather(*polls)
    assert all(reply is replies[0] for reply in replies)
    assert held < 10_000 * 3000
    assert host.subscribers == 0


@pytest.mark.parametrize(("changes", "size"), [(HISTORY_PATCHES + 1, 1), (4, HISTORY_BYTES // 4)])
async def test_a_cursor_older_than_the_history_gets_a_snapshot(host, changes, size):
    cursors = []
    for number in range(changes):
        cursors.append(host.cursor("K"))
        host.update("K", {"a": str(number) * size})
    kinds = [(await ask(host, cursor))["kind"] for cursor in cursors]
    assert kinds == ["snapshot"] + ["delta"] * (changes - 1)


async def test_unpublished_and_removed_keys_leave_nothing_behind(host):
    async def use(keys):
        for key in keys:
            assert (await ask(host, key=key))["value"] == {}
            await ask(host, host.cursor(key), key=key, wait_s=1e-6)
            host.replace(key, {"a": 1})
            host.remove(key)

    tracemalloc.start()
    try:
        await use(f"K{number}" for number in range(300))
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    kept = snapshot.filter_traces([tracemalloc.Filter(True, "*/longpoll/host.py")]).traces
    assert len(kept) < 100


async def test_removal_empties_a_key_and_its_old_cursors_stay_stale(host):
    host.replace("K", {"a": 1})
    old = host.cursor("K")
    [poll] = await parked(host)
    host.remove("K")
    assert json.loads(await poll)["value"] == {}
    host.replace("K", {"b": 1})
    assert (await ask(host, old))["value"] == {"b": 1}


async def test_closing_ends_pending_and_later_polls(host):
    [poll] = await parked(host)
    host.close()
    for ended in (poll, ask(host), ask(host, host.cursor("K"))):
        with pytest.raises(HostClosed):
            await ended


async def test_a_wait_is_capped_and_jittered(host, monkeypatch):
    loop, delays = asyncio.get_running_loop(), []
    monkeypatch.setattr(
        loop, "call_later", lambda delay, *call: delays.append(delay) or loop.call_soon(*call)
    )
    for _ in range(20):
        await ask(host, host.cursor("K"), wait_s=float("inf"))
    assert all(270 <= delay <= 300 for delay in delays)
    assert len(set(delays)) > 1


@seeded
@given(st.lists(st.tuples(st.sampled_from(["update", "replace", "remove"]), documents), max_size=8))
def test_a_subscriber_at_any_cursor_reaches_the_published_document(steps):
    async def run():
        host, expected, seen = Host("cluster", 1), {}, []
        for action, document in steps:
            seen.append(await ask(host, wait_s=0))
            if action == "remove":
                host.remove("K")
                expected = {}
            else:
                getattr(host, action)("K", document)
                expected = without_nulls(expected | document if action == "update" else document)
            for held in seen:
                reply = await ask(host, held["cursor"], wait_s=0)
                value = reduce(apply, reply.get("patches", []), reply.get("value", held["value"]))
                assert text(value) == text(expected)

    asyncio.run(run())


async def test_subscribers_that_stop_reading_or_vanish_delay_nobody():
    async with serving() as server, aiohttp.ClientSession() as session:
        host = server.host
        request = f"GET /v1/watch/K?cursor={host.cursor('K')} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
        with socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(request)
            with socket.create_connection(("127.0.0.1", server.port)) as vanishing:
                vanishing.sendall(request)
                await until(lambda: host.waiters("K") == 2)
            await until(lambda: host.waiters("K") == 1)

            # Far more than the slow subscriber's socket can hold.
            host.update("K", {"big": "x" * 20_000_000})
            for number in range(20):
                query = {"cursor": host.cursor("K"), "delta": 1}
                poll = asyncio.ensure_future(session.get(f"{server.url}/v1/watch/K", params=query))
                await until(lambda: host.waiters("K") == 1)
                host.update("K", {"n": number})
                assert (await (await poll).json())["patches"] == [{"n": number}]
