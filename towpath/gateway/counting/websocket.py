"""The meter of a WebSocket, on which one connection carries many responses."""

from collections.abc import Callable

from towpath.gateway.counting.estimates import OutputTally, tokens_in_data
from towpath.gateway.counting.meters import USAGE, Copy, Meter
from towpath.gateway.counting.reported import Tokens, parse, tokens_of
from towpath.gateway.spool import SpoolSpace

_FINAL, _CONTROL, _OPCODE, _BINARY = 0x80, 0x08, 0x0F, 0x02
_LENGTH_BYTES = {126: 2, 127: 8}


class WebSocketMeter(Meter):
    """Reads the server's frames (RFC 6455, section 5.2), which are neither masked nor compressed.

    `on_usage` gets the usage of each response as it is reported. `close` estimates the rest.
    """

    def __init__(self, space: SpoolSpace, on_usage: Callable[[Tokens], None]) -> None:
        self._on_usage = on_usage
        self._message = Copy(space)
        self._header = b""
        self._left = 0
        """The bytes of the current frame's payload that are still to come."""
        self._binary = self._reported = False
        self._output, self._bytes_in, self._bytes_out = OutputTally(), 0, 0

    def count_sent(self, size: int) -> None:
        self._bytes_in += size

    def feed(self, data: bytes) -> bytes:
        position = 0
        while position < len(data):
            if missing := self._missing_header_bytes():
                self._header += data[position : position + missing]
                position += missing
                if self._missing_header_bytes():
                    continue
                self._left = int.from_bytes(self._header[2:] or [self._header[1] & 0x7F])
            payload = data[position : position + self._left]
            position, self._left = position + len(payload), self._left - len(payload)
            self._take(payload)
        return data

    def close(self) -> Tokens | None:
        self._output.add(self._message.take())
        made = self._output.tokens + tokens_in_data(self._bytes_out)
        if self._reported and not made:
            return None
        return Tokens(tokens_in_data(self._bytes_in), made, estimated=True)

    def _missing_header_bytes(self) -> int:
        length_bytes = _LENGTH_BYTES.get(self._header[1] & 0x7F, 0) if self._header[1:] else 0
        return 2 + length_bytes - len(self._header)

    def _take(self, payload: bytes) -> None:
        flags = self._header[0]
        if not self._left:
            self._header = b""
        if flags & _CONTROL:
            return
        if flags & _OPCODE:  # Otherwise the frame continues a message.
            self._binary = flags & _OPCODE == _BINARY
        if self._binary:
            self._bytes_out += len(payload)
            return
        self._message.add(payload)
        if flags & _FINAL and not self._left:
            self._read_message()

    def _read_message(self) -> None:
        message = self._message.take()
        self._output.add(message)
        if USAGE.search(message) and (tokens := tokens_of(parse(message).counts())):
            self._output, self._bytes_in, self._bytes_out = OutputTally(), 0, 0
            self._reported = True
            self._on_usage(tokens)
