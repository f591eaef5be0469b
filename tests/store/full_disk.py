"""Fills the small file system named by its argument under a store. Prints what it saw, as JSON."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path

from towpath.controller.store import StoreError
from towpath.controller.store.sqlite import SqliteStore


def fill(ballast):
    with ballast.open("ab", buffering=0) as file, suppress(OSError):
        for _ in range(1000):
            file.write(bytes(4096))


async def outcome(attempt):
    try:
        return await attempt
    except StoreError as error:
        return f"{type(error).__name__}: {error}"


async def main(disk):
    seen, ballast, store = {}, disk / "ballast", SqliteStore(disk / "state.db")
    fill(ballast)
    seen["first start"] = await outcome(store.lead())
    ballast.unlink()
    await store.lead()
    await store.commit({"kept": "1"})
    fill(ballast)
    seen["commit"] = await outcome(store.commit({"kept": None, "refused": "x" * 100_000}))
    seen["leading"] = store.leading
    await store.close()
    fill(ballast)
    store = SqliteStore(disk / "state.db")
    seen["restart"] = await outcome(store.lead())
    seen["commit after restart"] = await outcome(store.commit({"refused": "x"}))
    ballast.unlink()
    await store.commit({"later": "2"})
    seen["at last"] = await store.lead()
    await store.close()
    print(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
