"""The controller's sources, on a fake clock."""

import asyncio

import pytest

from towpath.controller.state.refusals import TooLarge
from towpath.controller.store import sources as stored
from towpath.controller.store.blobs import SqliteBlobs
from towpath.wire import sources
from towpath.wire.sources import Entry


def source_of(*contents):
    blobs = {sources.digest(each): each for each in contents}
    name, listing = sources.listing(Entry(d, "file", len(b), [d]) for d, b in blobs.items())
    return name, blobs | listing


async def test_unused_files_go_an_hour_after_they_were_last_asked_about(tmp_path):
    now, blobs = 0, SqliteBlobs(tmp_path / "files.db")
    library = stored.Sources(blobs, lambda: now)
    kept, old, coming = (source_of(b"shared", each) for each in (b"kept", b"old", b"coming"))
    await library.add(kept[1] | old[1] | coming[1])
    now = stored.SPARED_S
    await library.survey(coming[0])
    now += 1
    await library.keep_only([kept[0]])
    assert {key.split("-")[0] for key in await blobs.keys()} == {*kept[1], *coming[1]}

    now *= 2
    await stored.Sources(blobs, lambda: now).keep_only([])  # A new leader cannot know their ages.
    assert not (await library.survey(coming[0], spare=False)).missing
    await library.keep_only([])
    assert await blobs.keys() == []


async def test_only_a_restore_may_exceed_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "MAX_BYTES", 2000)
    library, (name, blobs) = stored.Sources(SqliteBlobs(tmp_path / "db")), source_of(b"x" * 2000)
    with pytest.raises(TooLarge, match="towpathignore"):
        await library.add(blobs)
    await library.add(blobs, unlimited=True)
    await library.check(name, 2000)


async def test_what_an_interrupted_upload_wrote_is_removed_too(tmp_path):
    class SlowToAnswer(SqliteBlobs):
        async def put(self, blobs):
            await super().put(blobs)
            upload.cancel()
            await asyncio.Event().wait()

    now, blobs = 0, SlowToAnswer(tmp_path / "files.db")
    library = stored.Sources(blobs, lambda: now)
    await asyncio.wait([upload := asyncio.create_task(library.add(source_of(b"text")[1]))])
    assert await blobs.keys()
    now = stored.SPARED_S + 1
    await library.keep_only([])
    assert await blobs.keys() == []
