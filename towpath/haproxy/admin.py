"""Talks to HAProxy: to the current worker's admin socket, and to old workers through the master."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from towpath.haproxy.commands import Command
from towpath.haproxy.replies import unexpected
from towpath.system.files import short_socket_path
from towpath.wire.proxy import ProxyError

ADMIN_SOCKET = "admin.sock"
MASTER_SOCKET = "master.sock"
WAKE_SOCKET = "wake.sock"
SILENCE_S = 3.0

T = TypeVar("T")


class Unreachable(ProxyError):
    """HAProxy did not answer, as opposed to refusing a command."""


async def _unless_silent(step: Callable[[], Awaitable[T]]) -> T:
    """Waits in two halves. If this process stalls, as on a busy machine, the first half times out
    even though HAProxy has answered, and the second finds that answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(SILENCE_S / 2):
            return await step()
    async with asyncio.timeout(SILENCE_S / 2):
        return await step()


class Admin:
    """Each call has a connection of its own, since an open one would keep an old worker alive."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    async def ask(self, lines: Sequence[str]) -> list[str]:
        """The current worker's replies to these commands."""
        if not lines:
            return []
        output = await self._exchange(ADMIN_SOCKET, "\n".join(["prompt", *lines, "quit\n"]))
        # Only the prompt reliably ends a reply: some are followed by no blank line.
        replies = output.split("\n> ")[1:-1]
        if len(replies) != len(lines):
            raise Unreachable("HAProxy closed its admin socket early; see haproxy.log.")
        return [reply.strip() for reply in replies]

    async def run(self, commands: Sequence[Command]) -> None:
        replies = await self.ask([command.line for command in commands])
        for command, reply in zip(commands, replies, strict=True):
            if not command.succeeded(reply):
                # The message omits the rest of the line, which may be a secret.
                raise unexpected(" ".join(command.line.split()[:3]), reply)

    async def upload(self, line: str, payload: str) -> str:
        """The reply to a command with a payload, which must have no blank line."""
        return (await self._exchange(ADMIN_SOCKET, f"{line} <<\n{payload.strip()}\n\n")).strip()

    async def ask_master(self, line: str) -> str:
        # Closing our half would end the exchange too. But if the worker that is asked has just
        # exited, the master would then keep the connection for good, and it accepts only ten.
        return (await self._exchange(MASTER_SOCKET, f"{line}; quit\n")).strip()

    async def ask_worker(self, pid: int, lines: Sequence[str]) -> list[str]:
        return [await self.ask_master(f"@!{pid} {line}") for line in lines]

    async def _exchange(self, name: str, text: str) -> str:
        chunks = []
        try:
            with short_socket_path(self._directory, name) as path:
                reader, writer = await _unless_silent(lambda: asyncio.open_unix_connection(path))
            try:
                writer.write(text.encode())
                while chunk := await _unless_silent(lambda: reader.read(2**18)):
                    chunks.append(chunk)
            finally:
                writer.transport.abort()
        except OSError as error:
            cause = error.strerror or f"no answer in {SILENCE_S:g} s"
            raise Unreachable(
                f"Cannot reach HAProxy at {self._directory / name} ({cause}); "
                "see haproxy.log beside it."
            ) from error
        return b"".join(chunks).decode(errors="replace")


class HoldListener:
    """Receives the log line that Lua sends when it begins to hold a group's requests."""

    def __init__(self, directory: Path, notify: Callable[[], None]) -> None:
        self._notify = notify
        (directory / WAKE_SOCKET).unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with short_socket_path(directory, WAKE_SOCKET) as path:
            self._socket.bind(path)
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if self._socket.recv(256).startswith(b"holding"):
                self._notify()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
