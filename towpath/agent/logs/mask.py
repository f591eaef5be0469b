"""Hiding secrets, and the values of an `env_file`, in what a replica writes."""

import os
from collections.abc import Iterable, Iterator

MIN_SECRET_BYTES = 6  # Hiding every "1" or "true" would leave nothing to read.


class Mask:
    """Puts as many stars in place of a secret as it has bytes, so that offsets stay valid."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        lines = (line.strip() for value in values for line in os.fsencode(value).splitlines())
        self._secrets = {line for line in lines if len(line) >= MIN_SECRET_BYTES}
        self.longest = max(map(len, self._secrets), default=0)

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """The offset and length of each secret in `data`. They may overlap."""
        for secret in self._secrets:
            offset = data.find(secret)
            while offset >= 0:
                yield offset, len(secret)
                offset = data.find(secret, offset + len(secret))

    def hide(self, data: bytes) -> bytes:
        hidden = bytearray(data)
        for offset, length in self.spans(data):
            hidden[offset : offset + length] = b"*" * length
        return bytes(hidden)
