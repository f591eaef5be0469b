"""Connects this process's standard streams to those of a command on a node."""

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from towpath.cli.waiting import through_outage
from towpath.client.api import Api, path_of
from towpath.system.tasks import first_of, in_daemon_thread
from towpath.wire.runs import LOST_AFTER_S, Exchange, Exchanged

_PIECE_BYTES = 2**16
_PAUSE_S = 0.02


def on_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


class Attached:
    def __init__(self, api: Api, run_id: str) -> None:
        self._api, self._path = api, f"{path_of('run', run_id)}/exchange"

    async def run(self) -> None:
        """Return when the command has ended, and all its output has been written."""
        with _raw_terminal():
            await first_of(self._write_output(), self._send_input(), self._resize())

    async def _exchange(self, asked: Exchange) -> Exchanged:
        if on_terminal():
            asked = asked.model_copy(update={"size": termios.tcgetwinsize(1)})
        ask = partial(self._api.read, "POST", self._path, asked)
        return self._api.parse(Exchanged, await through_outage(ask, LOST_AFTER_S))

    async def _write_output(self) -> None:
        number, reply = 0, Exchanged()
        while not reply.ended:
            reply, number = await self._exchange(Exchange(read=number)), number + 1
            writing = asyncio.ensure_future(in_daemon_thread(partial(_write, reply)))
            # A reader like `less` may pause for long, and the node must not take us for lost.
            while not (await asyncio.wait([writing], timeout=1))[0]:
                await self._exchange(Exchange())
            writing.result()

    async def _send_input(self) -> None:
        taken, ended = 0, False
        while not ended:
            data = await in_daemon_thread(_read)
            is_last = not data
            while data or (is_last and not ended):
                reply = await self._exchange(
                    Exchange(input=data, input_at=taken, input_ends=is_last)
                )
                if (ended := reply.ended) or reply.input_at <= taken:
                    await asyncio.sleep(_PAUSE_S)
                data, taken = b"" if ended else data[reply.input_at - taken :], reply.input_at
        await asyncio.Event().wait()

    async def _resize(self) -> None:
        changed = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, changed.set)
        while await changed.wait():
            changed.clear()
            await self._exchange(Exchange())


def _read() -> bytes:
    with suppress(OSError):
        return os.read(0, _PIECE_BYTES)
    return b""


def _write(reply: Exchanged) -> None:
    for descriptor, data in ((1, reply.stdout), (2, reply.stderr)):
        while data:
            data = data[os.write(descriptor, data) :]


@contextmanager
def _raw_terminal() -> Iterator[None]:
    """Every key then goes to the command's own terminal, Ctrl-C too."""
    if not on_terminal():
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
