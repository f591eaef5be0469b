"""Several controllers on one healthy etcd."""

import asyncio
import json
import signal

import pytest

from tests.store.contender import WRITER_URL, contending, until, writer
from tests.store.relay import Relay
from towpath.controller.store import LeadershipLost, StoreError

A, B, C = "http://a:7400", "http://b:7400", "http://c:7400"


@pytest.fixture
def address(etcd, prefix):
    return etcd.store(prefix)


@pytest.fixture
async def relayed(etcd, prefix, stores, aiohttp_server):
    relay = Relay(etcd.members[0])
    server = await aiohttp_server(relay.app)
    store = stores(f"etcd://127.0.0.1:{server.port}/{prefix}")
    yield relay, store
    await store.close()


async def test_followers_know_the_leader_and_one_succeeds_it_on_a_close(stores, address):
    # So long a lease that neither its end nor a follower's next look could explain the handover.
    a, b, c = (stores(address, url, lease_ttl=600) for url in (A, B, C))
    await a.lead()
    await a.commit({"app": "1"})
    async with contending(b) as b_leads, contending(c) as c_leads:
        await until(lambda: b.leader == c.leader == A)
        assert (b.leading, b.trouble) == (False, None)
        await a.close()
        await until(lambda: b_leads.done() or c_leads.done())
        won, url, other = (b_leads, B, c) if b_leads.done() else (c_leads, C, b)
        assert won.result() == {"app": "1"}
        await until(lambda: other.leader == url)
        assert not other.leading


async def test_prefixes_keep_clusters_apart(stores, etcd, prefix):
    one, other = stores(etcd.store(prefix)), stores(etcd.store(f"{prefix}/inner"))
    await one.lead()
    await one.commit({"a": "1"})
    assert await other.lead() == {}
    assert one.leading


async def test_a_paused_leader_is_replaced_and_writes_nothing_more(stores, address, tmp_path):
    successor = stores(address)
    async with writer(address, tmp_path) as process, contending(successor) as leads:
        await until(lambda: successor.leader == WRITER_URL)
        process.send_signal(signal.SIGSTOP)
        records = await leads
        process.send_signal(signal.SIGCONT)
        *numbers, last = (b"0\n" + await process.stdout.read()).decode().splitlines()
    assert last == "lost leading=False"
    assert int(numbers[-1]) <= int(records["a"])
    assert successor.leading
    assert await successor.lead() == records


async def test_etcd_refuses_the_write_of_a_leader_that_was_deposed_meanwhile(
    relayed, stores, etcd, prefix
):
    relay, old = relayed
    await old.lead()
    relay.keep_next_request = True
    commit = asyncio.create_task(old.commit({"a": "stale"}))
    await until(lambda: relay.kept)
    etcd.ctl("del", f"/{prefix}/leader")
    with pytest.raises(LeadershipLost):
        await commit
    successor = stores(etcd.store(prefix), B)
    await successor.lead()
    await relay.send(*relay.kept)
    assert await successor.lead() == {}


async def test_a_deposed_leader_follows_and_may_lead_again(stores, address, etcd, prefix):
    a, b = stores(address, A), stores(address, B)
    await a.lead()
    await a.commit({"a": "1"})
    etcd.ctl("del", f"/{prefix}/leader")
    await a.deposed()
    assert "no longer this controller's" in a.trouble
    await b.lead()
    await b.commit({"b": "2"})
    async with contending(a) as leads:
        await until(lambda: a.leader == B)
        assert a.trouble is None
        await b.close()
        assert await leads == {"a": "1", "b": "2"}
    await a.commit({"c": "3"})


async def test_a_controller_never_names_its_own_url_as_the_leader(stores, address):
    await stores(address, A).lead()
    twin = stores(address, A)
    async with contending(twin):
        await until(lambda: twin.trouble)
        assert twin.leader is None
        assert "--advertise" in twin.trouble


async def test_lost_replies_cost_neither_an_election_nor_a_commit(relayed):
    relay, store = relayed
    relay.lose_next_reply = True
    await store.lead()
    relay.lose_next_reply = True
    await store.commit({"a": "1"})
    await store.commit({"b": "2"})
    assert not relay.lose_next_reply
    assert await store.lead() == {"a": "1", "b": "2"}


async def test_a_request_that_arrives_late_undoes_nothing(relayed):
    relay, store = relayed
    await store.lead()
    await store.commit({"a": "0"})
    relay.keep_next_request = True
    await store.commit({"a": "1"})
    await store.commit({"a": "2"})
    await relay.send(*relay.kept)
    assert await store.lead() == {"a": "2"}


async def test_an_abandoned_commit_ends_the_lead(relayed):
    relay, store = relayed
    await store.lead()
    relay.keep_next_request = True
    async with asyncio.TaskGroup() as tasks:
        commit = tasks.create_task(store.commit({"a": "1"}))
        await until(lambda: relay.kept)
        commit.cancel()
    assert not store.leading


async def test_old_chunks_are_deleted(stores, address, etcd, prefix):
    await (store := stores(address)).lead()
    for number in range(20):
        await store.commit({"a": str(number % 10) * 100_000})
    assert len(etcd.ctl("get", "--prefix", "--keys-only", f"/{prefix}/chunks/").split()) <= 3


@pytest.mark.parametrize(
    ("verb", "key", "value", "cause"),
    [
        ("del", "head", None, "head is missing"),
        ("put", "head", "", "head is unreadable"),
        ("put", "head", json.dumps({"format": 2}), "has format 2"),
        ("put", "head", json.dumps({"format": 1}), "head is unreadable"),
        ("del", f"chunks/{0:020}", None, "part of it is missing"),
        ("put", f"chunks/{0:020}", '{"a":"2"}\n', "checksum"),
    ],
)
async def test_damaged_or_newer_state_is_refused(
    stores, address, etcd, prefix, verb, key, value, cause
):
    await (store := stores(address)).lead()
    await store.commit({"a": "1"})
    etcd.ctl(verb, f"/{prefix}/{key}", *([] if value is None else [value]))
    with pytest.raises(StoreError, match=cause):
        await store.lead()
    assert not store.leading
    assert etcd.ctl("get", f"/{prefix}/leader") == ""


async def test_a_strangers_leader_key_is_refused(stores, address, etcd, prefix):
    etcd.ctl("put", f"/{prefix}/leader", "postgres-1")
    with pytest.raises(StoreError, match="another prefix"):
        await stores(address).lead()
