"""Looks up the host names in apps' `targets`, when they are applied and from then on."""

import asyncio
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from towpath.config.targets import is_ip
from towpath.controller.loop.leader import Leader
from towpath.controller.serving.static_targets import names_in_use, store_lookups, with_lookups
from towpath.controller.state.records import Lookup
from towpath.controller.state.refusals import TryAgain

INTERVAL_S = 2.0
TIMEOUT_S = 5.0

# A lookup cannot be cancelled. In the event loop's own threads, slow ones would delay the store.
_THREADS = ThreadPoolExecutor(16, thread_name_prefix="resolver")


def _look_up(name: str) -> Lookup:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError as error:
        return Lookup(error=str(error.strerror).lower())
    ips = sorted(filter(is_ip, {str(address[0]) for *_, address in found}))
    # A server with both kinds of address would count as two targets, each with the app's limit.
    return Lookup(ips=[ip for ip in ips if ":" not in ip] or ips)


async def look_up(names: Collection[str]) -> dict[str, Lookup]:
    async def one(name: str) -> Lookup:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.get_running_loop().run_in_executor(_THREADS, _look_up, name)
        except TimeoutError:
            return Lookup(error=f"no answer in {TIMEOUT_S:g}s")

    return dict(zip(names, await asyncio.gather(*map(one, names)), strict=True))


async def follow_addresses(leader: Leader) -> None:
    while True:
        await asyncio.sleep(INTERVAL_S)
        apps = await leader.read(lambda state: [app for app in state.apps.values() if app.lookups])
        lookups = await look_up(set().union(*map(names_in_use, apps)))
        if changed := [app.name for app in apps if with_lookups(app, lookups) != app]:
            with suppress(TryAgain):  # The store is full or away. The next round tries again.
                await leader.command(partial(store_lookups, apps=changed, lookups=lookups))
