"""What holds for every store."""

import asyncio
import random

import pytest

from tests.store.contender import writer
from towpath.controller.store import LeadershipLost, StoreError


@pytest.fixture(params=["sqlite", "etcd"])
def address(request, prefix):
    return "sqlite" if request.param == "sqlite" else request.getfixturevalue("etcd").store(prefix)


@pytest.fixture
def reopen(stores, address):
    async def records_after_restart(store):
        await store.close()
        successor = stores(address)
        return await successor.lead()

    return records_after_restart


async def test_a_new_store_is_empty_and_leads(stores, address):
    store = stores(address)
    assert not store.leading
    assert await store.lead() == {}
    assert (store.leading, store.leader, store.trouble) == (True, None, None)


async def test_puts_and_deletes_outlast_a_restart(stores, address, reopen):
    store = stores(address)
    await store.lead()
    await store.commit({"a": "1", "b": "2", "c": "3"})
    await store.commit({"a": None, "b": "two", "never-there": None})
    await store.commit({})
    assert await reopen(store) == {"b": "two", "c": "3"}


async def test_text_comes_back_as_it_was(stores, address, reopen):
    texts = [
        "",
        "007",
        "1e3",
        "a\nb\r\n",
        "nul\0byte",
        "'); DROP TABLE records; --",
        "日本\u2028🛶",
    ]
    store = stores(address)
    await store.lead()
    await store.commit({text: text for text in texts})
    assert await reopen(store) == {text: text for text in texts}


@pytest.mark.extended
async def test_one_commit_may_be_large_in_count_and_in_size(stores, address, reopen):
    records = {f"replica/{n}": str(n) * 40 for n in range(10_000)} | {"big": "é" * 1_000_000}
    store = stores(address)
    await store.lead()
    await store.commit(records)
    assert await reopen(store) == records


async def test_a_long_history_with_restarts_matches_a_dict(stores, address):
    choices, expected = random.Random(1), {}
    for _ in range(4):
        store = stores(address)
        assert await store.lead() == expected
        for _ in range(50):
            writes = {
                f"k{choices.randrange(30)}": choices.choice([None, "x" * choices.randrange(9000)])
                for _ in range(choices.randrange(4))
            }
            await store.commit(writes)
            expected = {k: v for k, v in (expected | writes).items() if v is not None}
        await store.close()
    assert await stores(address).lead() == expected


async def test_the_caller_owns_the_records_it_gets(stores, address, reopen):
    store = stores(address)
    (await store.lead())["scribble"] = "x"
    await store.commit({"a": "x" * 300_000})
    assert list(await reopen(store)) == ["a"]


@pytest.mark.parametrize("padding", [0, 700_000])
async def test_a_kill_loses_no_acknowledged_commit_and_splits_none(
    stores, address, tmp_path, padding
):
    async with writer(address, tmp_path, padding) as process:
        await process.stdout.readuntil(b"5\n")
        process.kill()
        acknowledged = int((b"5\n" + await process.stdout.read()).split()[-1])
        await process.wait()
    records = await stores(address).lead()
    assert records["a"] == records["z"]
    assert int(records["a"]) - acknowledged in (0, 1)
    assert len(records["pad"]) == padding


async def test_only_a_leader_writes(stores, address):
    store = stores(address)
    with pytest.raises(LeadershipLost):
        await store.commit({"a": "early"})
    assert await store.lead() == {}
    deposed = asyncio.create_task(store.deposed())
    await store.commit({"a": "1"})
    assert not deposed.done()
    await store.close()
    await deposed
    assert not store.leading
    with pytest.raises(LeadershipLost):
        await store.commit({"a": "late"})


async def test_a_leader_may_read_everything_again(stores, address):
    store = stores(address)
    await store.lead()
    await store.commit({"a": "1"})
    assert await store.lead() == {"a": "1"}
    await store.commit({"b": "2"})
    assert await store.lead() == {"a": "1", "b": "2"}


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"store": "postgres://db"}, "--store sqlite or etcd://"),
        ({"store": "etcd://"}, "write it like"),
        ({"store": "etcd://127.0.0.1"}, "write it like"),
        ({"store": "etcd://me:hunter2@127.0.0.1:1"}, "--etcd-user"),
        ({"store": "etcd://127.0.0.1:1", "etcd_user": "me"}, "TOWPATH_ETCD_PASSWORD"),
        ({"store": "etcd://127.0.0.1:1", "etcd_key": "key.pem"}, "--etcd-cert"),
        ({"store": "etcd://127.0.0.1:1", "etcd_ca_file": "absent.pem"}, "absent.pem"),
        ({"store": "etcd://127.0.0.1:1", "etcd_cert": __file__}, "PEM"),
    ],
)
async def test_bad_settings_are_refused_with_a_remedy(stores, settings, remedy):
    with pytest.raises(StoreError, match=remedy) as refusal:
        stores(**settings)
    assert "hunter2" not in str(refusal.value)
