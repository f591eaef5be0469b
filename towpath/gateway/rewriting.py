"""Changes to a reply's body as it passes: a provider's key is hidden, and ids are sealed."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from towpath.gateway.connection import Disconnected
from towpath.gateway.counting.meters import DATA_LINE
from towpath.gateway.lenient_json import decode_leniently

MAX_UNREAD_BYTES = 64 * 2**20
"""A reply is kept back until its id is known, and is cut off if that takes more than this."""

_BLANK_LINE = re.compile(rb"\n\n|\r\r|\n\r\n")


class Replacer:
    """Replaces texts, also where one is split between two pieces of the body."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements, self._kept = replacements, b""

    def feed(self, data: bytes) -> bytes:
        data, end = self._kept + data, 0
        for old, new in self._replacements.items():
            data = data.replace(old, new)
        for old in self._replacements:
            sizes = range(min(len(old) - 1, len(data)), end, -1)
            end = next((size for size in sizes if old.startswith(data[-size:])), end)
        data, self._kept = data[: len(data) - end], data[len(data) - end :]
        return data

    def rest(self) -> bytes:
        return self._kept


class _Response(msgspec.Struct):
    id: str | None = None
    previous_response_id: str | None = None


class _Event(msgspec.Struct):
    response: _Response | None = None


_response_decoder, _event_decoder = msgspec.json.Decoder(_Response), msgspec.json.Decoder(_Event)


class IdSealer(Replacer):
    """Seals a response's own id and that of its predecessor. An id that the client has merely made
    the server repeat, as in `metadata`, is not looked for."""

    def __init__(self, seal: Callable[[str], str], *, is_stream: bool) -> None:
        super().__init__({})
        self._seal, self._is_stream = seal, is_stream
        self._unread: bytearray | None = bytearray()

    def feed(self, data: bytes) -> bytes:
        if (unread := self._unread) is None:
            return super().feed(data)
        searched = max(len(unread) - 2, 0)
        unread += data
        if len(unread) > MAX_UNREAD_BYTES:
            raise Disconnected
        passed = b""
        while self._is_stream and (blank := _BLANK_LINE.search(unread, searched)):
            event, searched = bytes(unread[: blank.end()]), 0
            with suppress(ValueError, RecursionError):
                text = b"\n".join(DATA_LINE.findall(event))
                if self._learn(decode_leniently(_event_decoder.decode, text).response):
                    return passed + super().feed(bytes(unread))
            passed += event
            del unread[: len(event)]
        return passed

    def rest(self) -> bytes:
        unread = bytes(self._unread or b"")
        with suppress(ValueError, RecursionError):
            self._learn(decode_leniently(_response_decoder.decode, unread))
        return super().feed(unread) + super().rest()

    def _learn(self, response: _Response | None) -> bool:
        if response and response.id:
            ids, encode = (response.id, response.previous_response_id), msgspec.json.encode
            self._replacements = {encode(each): encode(self._seal(each)) for each in ids if each}
            self._unread = None
        return self._unread is None
