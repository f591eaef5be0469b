import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.store.contender import until
from towpath.controller.store import StoreError

RECORDS = {f"app/{n}": f"spec number {n} " * 30 for n in range(100)}


@pytest.fixture
async def state_file(stores, tmp_path):
    store = stores()
    await store.lead()
    await store.commit(RECORDS)
    await store.close()
    return tmp_path / "state.db"


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="emptied"),
        pytest.param(lambda data: data[:1], id="one byte left"),
        pytest.param(lambda data: data[:4096], id="one page left"),
        pytest.param(lambda data: data[: len(data) // 2], id="halved"),
        pytest.param(lambda data: bytes(len(data)), id="zeroed"),
        pytest.param(lambda data: data[:4096] + bytes(len(data) - 4096), id="pages zeroed"),
        pytest.param(lambda data: b"not a database\n" * 100, id="overwritten"),
        pytest.param(lambda data: data.replace(b"number 7 ", b"number 8 "), id="value changed"),
        pytest.param(lambda data: data.replace(b"CREATE", b"CRE\xffTE"), id="schema garbled"),
    ],
)
async def test_a_damaged_file_is_refused_and_left_as_it_is(stores, state_file, damage):
    damaged = damage(state_file.read_bytes())
    state_file.write_bytes(damaged)
    store = stores()
    with pytest.raises(StoreError, match=r"state\.db is damaged .*towpath restore"):
        await store.lead()
    assert not store.leading
    await store.close()
    assert state_file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PRAGMA user_version = 2", "has format 2"),
        ("PRAGMA application_id = 0", "not Towpath's"),
        ("DROP TABLE records", "damaged"),
    ],
)
async def test_a_newer_or_foreign_database_is_refused(stores, state_file, change, cause):
    with closing(sqlite3.connect(state_file)) as database:
        database.execute(change)
    with pytest.raises(StoreError, match=cause):
        await stores().lead()


async def test_a_log_without_its_database_is_refused(stores, tmp_path):
    (tmp_path / "state.db-wal").write_bytes(b"commits")
    with pytest.raises(StoreError, match="damaged"):
        await stores().lead()
    assert not (tmp_path / "state.db").exists()


async def test_the_main_file_soon_holds_every_commit(stores, tmp_path):
    await (store := stores()).lead()
    await store.commit({"a": "a marker"})
    await until(lambda: b"a marker" in (tmp_path / "state.db").read_bytes())


async def test_an_erased_value_soon_leaves_every_file(stores, tmp_path):
    await (store := stores()).lead()
    for number in range(10):
        await store.commit({f"filler{number}": "x" * 5000})
    await store.commit({"secret": "a marker"})
    await store.commit({"secret": None})
    await store.commit({"other": "change"})
    await until(lambda: not any(b"a marker" in path.read_bytes() for path in tmp_path.iterdir()))


async def test_the_files_are_private(stores, tmp_path):
    await (store := stores()).lead()
    await store.commit({"token": "secret"})
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"state.db": 0o600, "state.db-wal": 0o600}


def test_a_full_disk_refuses_writes_and_loses_nothing(tmp_path):
    on_small_disk = 'mount -t tmpfs -o size=512k small "$1" && exec "$2" "$3" "$1"'
    arguments = [tmp_path, sys.executable, Path(__file__).with_name("full_disk.py")]
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    seen = json.loads(
        subprocess.check_output([*private_mounts, "sh", "-c", on_small_disk, "-", *arguments])
    )
    assert "No space left on device" in seen["first start"]
    for refusal in (seen["commit"], seen["commit after restart"]):
        assert refusal.startswith("WriteRefused")
        assert "disk is full" in refusal
    assert seen["leading"]
    assert seen["restart"] == {"kept": "1"}
    assert seen["at last"] == {"kept": "1", "later": "2"}
