import asyncio

import aiohttp
import pytest

from tests.longpoll.serving import Relay, serving, until
from towpath.longpoll import client
from towpath.longpoll.client import Controllers, Subscription
from towpath.longpoll.publisher import Publisher


@pytest.fixture
async def server():
    async with serving() as server:
        server.publisher.replace("K", {"a": {"x": 1}, "b": {"x": 1}})
        yield server


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


async def following(session, server, controllers=None, key="K", **options):
    """A subscription that has had its snapshot, and the task of its next poll, which waits."""
    subscription = Subscription(session, controllers or Controllers([server.url]), key, **options)
    await subscription.next()
    pending = asyncio.create_task(subscription.next())
    await until(lambda: server.publisher.waiters(key))
    return subscription, pending


async def test_updates_name_what_changed_and_leave_earlier_values_alone(session, server):
    subscription = Subscription(session, Controllers([server.url]), "K")
    first = await anext(aiter(subscription))
    assert (first.changed, first.cluster, first.term) == (None, "cluster", 1)

    server.publisher.update("K", {"a": {"x": 2, "y": None}})
    server.publisher.update("K", {"b": None})
    second = await subscription.next()
    assert (second.value, second.changed) == ({"a": {"x": 2}}, {"a", "b"})
    assert second.cursor == server.publisher.cursor("K")
    assert first.value == {"a": {"x": 1}, "b": {"x": 1}}


async def test_unchanged_replies_are_not_updates(session, server):
    _, pending = await following(session, server, wait_s=0.02)
    await until(lambda: server.polls > 5)
    server.publisher.update("K", {"c": 1})
    assert (await pending).changed == {"c"}


async def test_a_cancelled_wait_loses_nothing(session, server):
    subscription, pending = await following(session, server, key="LOAD/an app?#")
    server.publisher.update("LOAD/an app?#", {"c": 1})
    pending.cancel()
    assert (await subscription.next()).value == {"c": 1}


async def test_a_restarted_publisher_gives_a_snapshot_and_the_next_poll_blocks(session):
    async with serving() as first:
        first.publisher.replace("K", {"a": "newer"})
        subscription, pending = await following(session, first)
    await until(lambda: "Cannot reach" in (subscription.trouble or ""))

    async with serving(first.port) as second:
        second.publisher.replace("K", {"a": "restored"})
        update = await pending
        assert (update.value, update.changed) == ({"a": "restored"}, None)
        assert subscription.trouble is None
        pending = asyncio.create_task(subscription.next())
        await until(lambda: second.publisher.waiters("K"))
        pending.cancel()


async def test_swallowed_traffic_times_out_and_the_subscriber_converges(
    session, server, monkeypatch
):
    monkeypatch.setattr(client, "GRACE_S", 0.5)
    async with Relay(server.port) as relay:
        subscription, pending = await following(
            session, server, Controllers([relay.url]), wait_s=0.1
        )
        relay.swallowing = True
        server.publisher.update("K", {"a": None})
        await until(lambda: subscription.trouble)
        assert subscription.trouble == f"{relay.url} did not answer in time."
        relay.swallowing = False
        assert (await pending).value == {"b": {"x": 1}}


async def test_a_kick_rescues_a_poll_from_a_dead_connection(session, server):
    async with Relay(server.port) as relay:
        controllers = Controllers([relay.url])
        _, pending = await following(session, server, controllers, wait_s=300)
        relay.swallowing = True
        server.publisher.update("K", {"c": 1})
        await until(lambda: relay.swallowed)
        relay.swallowing = False
        controllers.kick()
        assert (await asyncio.wait_for(pending, 30)).changed == {"c"}


async def test_one_failure_moves_every_poll_to_the_next_publisher_once(session, server):
    async with serving() as second:
        second.publisher.replace("K", {"from": "second"})
        controllers = Controllers([server.url, second.url])
        _, one = await following(session, server, controllers)
        _, other = await following(session, server, controllers, key="OTHER")
        controllers.failed(server.url)
        controllers.failed(server.url)
        assert [(await poll).value for poll in (one, other)] == [{"from": "second"}, {}]
        assert controllers.url == second.url


async def test_a_publisher_that_steps_down_is_left(session, server):
    async with serving() as second:
        second.publisher = Publisher("cluster", 2)
        _, pending = await following(session, server, Controllers([server.url, second.url]))
        server.publisher.close()
        assert (await pending).term == 2


async def test_a_refused_publisher_changes_nothing_until_it_is_accepted(session, server):
    clusters = {"cluster"}
    subscription, pending = await following(
        session, server, accept=lambda cluster, _: None if cluster in clusters else "A stranger."
    )
    ours, server.publisher = server.publisher, Publisher("another", 1)
    ours.close()
    await until(lambda: subscription.trouble == "A stranger.")
    assert not pending.done()
    clusters.add("another")
    assert (await pending).cluster == "another"


HEAD = '"cluster": "c", "term": 1, "cursor": "x"'


@pytest.mark.parametrize(
    ("status", "body", "trouble"),
    [
        (401, '{"error": "Wrong token."}', "answered 401: Wrong token."),
        (502, "<html>", "answered 502."),
        (200, "<html>", "check the URL."),
        (200, "[]", "check the URL."),
        (200, f'{{{HEAD}, "kind": "snapshot", "value": 1}}', "check the URL."),
        (200, f'{{{HEAD}, "kind": "delta", "patches": []}}', "check the URL."),
    ],
)
async def test_a_bad_answer_is_explained_and_retried(session, server, status, body, trouble):
    server.answer = (status, body)
    subscription = Subscription(session, Controllers([server.url]), "K")
    pending = asyncio.create_task(subscription.next())
    await until(lambda: subscription.trouble)
    assert subscription.trouble.endswith(trouble)
    assert subscription.status == (None if status == 200 else status)
    server.answer = None
    assert (await pending).value == server.publisher.value("K")
    assert (subscription.trouble, subscription.status) == (None, None)
