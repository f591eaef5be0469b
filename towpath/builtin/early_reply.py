"""Keeps the reply of a server that answered, as with a 413, and closed during an upload."""

import asyncio
import os
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp.client_proto import ResponseHandler

MAX_REPLY_BYTES = 2**16


class _ReadsAfterReset(ResponseHandler):
    """The event loop gives a connection up when a write fails, although a reply may be unread."""

    def connection_lost(self, exc: BaseException | None) -> None:
        if isinstance(exc, ConnectionError) and self.transport and not self._has_tls():
            # The socket is closed only after this call, and the kernel still has what arrived.
            with suppress(OSError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                if unread := os.read(descriptor, MAX_REPLY_BYTES):
                    self.data_received(unread)
        super().connection_lost(exc)

    def _has_tls(self) -> bool:
        return bool(self.transport and self.transport.get_extra_info("sslcontext"))


def keep_early_replies(connector: aiohttp.BaseConnector) -> None:
    # aiohttp has no public way to choose a connector's protocol.
    protocol: type[ResponseHandler] = _ReadsAfterReset
    connector._factory = partial(protocol, loop=asyncio.get_running_loop())
