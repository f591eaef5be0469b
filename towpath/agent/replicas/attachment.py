"""The standard streams of a command that a client is attached to.

Output is read only when the client asks, so a slow client slows the command and nothing piles up.
"""

import asyncio
import os
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from towpath.wire.runs import LOST_AFTER_S, POLL_S, Exchange, Exchanged

_PIECE_BYTES = 2**16
_STEP_S = 0.01


class Attachment:
    def __init__(self, *, terminal: bool) -> None:
        self._terminal = terminal
        self._input: int | None = None
        self._outputs: list[int] = []
        self._size: tuple[int, int] | None = None
        self._taken = 0
        self._last: tuple[int, Exchanged] | None = None
        self._reading = asyncio.Lock()
        self._heard_at = time.monotonic()
        self.has_client = asyncio.Event()
        self.command_ended = False
        self.all_read = asyncio.Event()

    @contextmanager
    def streams(self) -> Iterator[list[int]]:
        """The command's ends of them."""
        if self._terminal:
            ours, theirs = os.openpty()
            self._input, self._outputs, given = os.dup(ours), [ours], [theirs] * 3
            self._resize()
        else:
            (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs, given = [out, err], [stdin, stdout, stderr]
        for descriptor in (self._input, *self._outputs):
            os.set_blocking(descriptor, False)
        try:
            yield given
        finally:
            for descriptor in set(given):
                os.close(descriptor)

    async def lost(self) -> None:
        while (left_s := self._heard_at + LOST_AFTER_S - time.monotonic()) > 0:
            await asyncio.sleep(left_s)

    def close(self) -> None:
        self._end_input()
        self.command_ended = True
        while self._outputs:
            os.close(self._outputs.pop())

    async def exchange(self, asked: Exchange) -> Exchanged:
        self._heard_at, self._size = time.monotonic(), asked.size or self._size
        self.has_client.set()
        self._resize()
        if asked.read is None:
            return self._write(asked)
        async with self._reading:
            if self._last is None or self._last[0] != asked.read:
                self._last = asked.read, await self._read()
            return self._last[1]

    def _write(self, asked: Exchange) -> Exchanged:
        end = asked.input_at + len(asked.input)
        if self._input is not None and asked.input_at <= self._taken < end:
            try:
                self._taken += os.write(self._input, asked.input[self._taken - asked.input_at :])
            except BlockingIOError:
                pass
            except OSError:  # The command has closed its input.
                self._taken = end
        is_over = asked.input_ends and self._taken == end and bool(self._outputs)
        if is_over:
            self._end_input()
        return Exchanged(input_at=self._taken, ended=is_over)

    async def _read(self) -> Exchanged:
        deadline = time.monotonic() + POLL_S
        while True:
            stdout, stderr, *_ = *map(_available, self._outputs), b"", b""
            if self.command_ended and not (stdout or stderr):
                self.all_read.set()
            if stdout or stderr or self.command_ended or time.monotonic() > deadline:
                return Exchanged(stdout=stdout, stderr=stderr, ended=self.all_read.is_set())
            await asyncio.sleep(_STEP_S)

    def _resize(self) -> None:
        if self._terminal and self._size and self._outputs:
            with suppress(OSError, OverflowError, termios.error):
                termios.tcsetwinsize(self._outputs[0], self._size)

    def _end_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
        self._input = None


def _available(descriptor: int) -> bytes:
    with suppress(OSError):  # There is nothing yet, or the terminal has been closed.
        return os.read(descriptor, _PIECE_BYTES)
    return b""
