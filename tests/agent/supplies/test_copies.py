"""Unpacking and sealing copies of a source, through cancellations and reboots."""

import asyncio
import math
import threading

from tests.store.contender import until
from towpath.agent.supplies import copies
from towpath.agent.supplies.copies import Copies
from towpath.agent.supplies.downloads import Downloads
from towpath.wire import sources
from towpath.wire.sources import Entry

NAMES = ["a", "b", "c"]
COPY = "0123456789abcdef"


def start(directory):
    """A node that already has the blobs of a source. Returns its copies and that source."""
    content = b"text"
    digest = sources.digest(content)
    source, blobs = sources.listing(Entry(name, "file", len(content), [digest]) for name in NAMES)
    downloads = Downloads(directory / "files.db", ask=None)
    downloads.blobs.put(blobs | {digest: content})
    return Copies(directory / "code", downloads, lambda: None), source


async def test_a_cancelled_unpacking_does_not_spoil_the_next(tmp_path, monkeypatch):
    node, source = start(tmp_path)
    halfway, go_on = ([threading.Event(), threading.Event()] for _ in range(2))
    attempts = iter(range(2))

    def batches(sizes, *_):
        attempt = next(attempts)
        yield NAMES[:1] if attempt == 0 else []
        halfway[attempt].set()
        assert go_on[attempt].wait(30)
        yield NAMES[1:] if attempt == 0 else NAMES

    monkeypatch.setattr(copies.sources, "batches", batches)
    first = asyncio.create_task(node.unpack("copy", source))
    await asyncio.to_thread(halfway[0].wait, 30)
    first.cancel()
    second = asyncio.create_task(node.unpack("copy", source))
    await asyncio.to_thread(halfway[1].wait, 30)

    go_on[0].set()
    await until(node.path("copy").exists)
    found = sorted(path.name for path in node.path("copy").iterdir())
    go_on[1].set()
    await second

    assert found == NAMES


async def test_a_seal_that_a_reboot_has_undone_does_not_count_for_the_next_copy(
    tmp_path, monkeypatch
):
    node, source = start(tmp_path)
    await node.unpack("copy", source)
    node.seal("copy", source)
    monkeypatch.setattr(copies, "boot_id", lambda: "the next boot")

    node, _ = start(tmp_path)

    assert not node.ready and not list((tmp_path / "code").iterdir())


async def test_a_copy_that_was_being_prepared_is_dropped_after_a_reboot_alone(
    tmp_path, monkeypatch
):
    node, source = start(tmp_path)
    await node.unpack(COPY, source)
    assert start(tmp_path)[0].path(COPY).exists()
    monkeypatch.setattr(copies.psutil, "boot_time", lambda: math.inf)
    assert not start(tmp_path)[0].path(COPY).exists()


async def test_a_folder_that_an_app_made_beside_its_copy_stays(tmp_path):
    node, source = start(tmp_path)
    await node.unpack(COPY, source)
    (node.path(COPY) / "../uploads").mkdir()
    await node.tidy(lambda copy: False)
    assert [path.name for path in (tmp_path / "code").iterdir()] == ["uploads"]
