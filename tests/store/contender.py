"""Stores in the background, and in processes that a test can kill or pause."""

import asyncio
import sys
from contextlib import asynccontextmanager, suppress

from towpath.config.settings import ControllerSettings
from towpath.controller.store import LeadershipLost, open_store

WRITER_URL = "http://writer:7400"


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def contending(store):
    """The task of `store.lead()`."""
    task = asyncio.create_task(store.lead())
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


@asynccontextmanager
async def writer(store, state_dir, padding=0):
    """A process that leads and commits ever higher numbers, printing each once it is durable."""
    arguments = [__file__, store, str(state_dir), str(padding)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline() == b"0\n"
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def _write(store, state_dir, padding):
    store = open_store(
        ControllerSettings(store=store, state_dir=state_dir, lease_ttl=3), WRITER_URL
    )
    await store.lead()
    try:
        for number in range(100_000):
            await store.commit({"a": str(number), "pad": "x" * int(padding), "z": str(number)})
            print(number, flush=True)
    except LeadershipLost:
        print(f"lost leading={store.leading}", flush=True)
    await store.close()


if __name__ == "__main__":
    asyncio.run(_write(*sys.argv[1:]))
