"""Reads the token counts in replies of the Chat Completions, Responses and Messages APIs."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Raw, Struct

from towpath.gateway.spool import Spool

MAX_EVENT_BYTES = 16 * 2**20
MAX_REPLY_BYTES = 128 * 2**20
"""A longer event or plain reply is relayed without being searched for usage."""

# Quotes inside a JSON string are escaped, so a model's own words match neither pattern.
_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_OUTPUT = re.compile(
    rb'"(?:content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json)"'
    rb'\s*:\s*"[^"]'
)
_EVENT_END = re.compile(rb"(\n\r?\n)")
_NO_CHOICES = re.compile(rb"\[\s*\]|null|")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class Tokens(NamedTuple):
    input: int
    """Includes the cached ones."""
    output: int
    cached: int


class _Details(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    total_tokens: Count | None = None

    def updated(self, later: "_Usage") -> "_Usage":
        """Counts in a stream are cumulative, and an event may leave out those already sent."""
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(later), strict=True)
        return _Usage(*(old if new is None else new for old, new in pairs))

    def tokens(self) -> Tokens | None:
        sent = self.input_tokens if self.prompt_tokens is None else self.prompt_tokens
        made = self.output_tokens if self.completion_tokens is None else self.completion_tokens
        if sent is None and made is None:  # Rerankers make no tokens, and give only a total.
            return None if self.total_tokens is None else Tokens(self.total_tokens, 0, 0)
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        cached = details.cached_tokens or self.cache_read_input_tokens or 0
        sent = sent or 0
        if self.prompt_tokens is None:  # The Messages API counts its cache apart from its input.
            sent += (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return Tokens(sent, made or 0, cached)


class _Reply(Struct):
    usage: _Usage | None = None


class _Event(_Reply):
    response: _Reply | None = None
    message: _Reply | None = None
    choices: Raw = Raw()


_reply_decoder = msgspec.json.Decoder(_Reply)
_event_decoder = msgspec.json.Decoder(_Event)


class Meter:
    """Looks for usage in a reply's body. This base class finds none, as for audio or an image."""

    def feed(self, data: bytes) -> bytes:
        """Returns what to send to the client now."""
        return data

    def rest(self) -> bytes:
        """Returns what is still to be sent once the reply is whole."""
        return b""

    def close(self) -> Tokens | None:
        """Returns the usage, if the reply had any, whether it was whole or not."""
        return None


class JsonMeter(Meter):
    """Keeps a copy of a plain reply, since its usage may lie anywhere."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._readable = True

    def feed(self, data: bytes) -> bytes:
        self._readable &= self._spool.size + len(data) <= MAX_REPLY_BYTES
        if self._readable:
            try:
                self._spool.write(data)
            except OSError:
                self._readable = False
        return data

    def close(self) -> Tokens | None:
        usage = None
        if self._readable:
            with suppress(ValueError, RecursionError, OSError):
                usage = _reply_decoder.decode(self._spool.contents()).usage
        self._spool.close()
        return usage.tokens() if usage else None


class StreamMeter(Meter):
    """Reads server-sent events.

    With `hide_usage` it drops the event that only the gateway asked for. To do so it keeps back an
    event that has not ended, which no client could have used yet.
    """

    def __init__(self, hide_usage: bool, on_first_token: Callable[[], None]) -> None:
        self._hide_usage = hide_usage
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._unended = bytearray()
        self._usage = _Usage()

    def feed(self, data: bytes) -> bytes:
        whole = not self._unended and data.endswith(b"\n\n")
        events = data if whole else self._take_events(data)
        if self._on_first_token and _OUTPUT.search(events):
            self._on_first_token()
            self._on_first_token = None
        if _USAGE.search(events):
            events = self._read(events)
        return events if self._hide_usage else data

    def rest(self) -> bytes:
        last = self._read(bytes(self._unended))
        return last if self._hide_usage else b""

    def close(self) -> Tokens | None:
        self._on_first_token = None
        return self._usage.tokens()

    def _take_events(self, data: bytes) -> bytes:
        """Adds `data` to what is kept, and returns the events that have now ended."""
        kept = self._unended
        searched = max(len(kept) - 2, 0)
        kept += data
        end = max((found.end() for found in _EVENT_END.finditer(kept, searched)), default=0)
        if len(kept) - end > MAX_EVENT_BYTES:
            end = len(kept)
        events = bytes(kept[:end])
        del kept[:end]
        return events

    def _read(self, events: bytes) -> bytes:
        """Notes the usage in these events, and returns them without one that has nothing else."""
        parts = [*_EVENT_END.split(events), b""]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return b"".join(event + end for event, end in pairs if not self._note(event))

    def _note(self, text: bytes) -> bool:
        """Returns whether the event has usage and no choices."""
        if not _USAGE.search(text):
            return False
        data = b"\n".join(line[5:] for line in text.splitlines() if line.startswith(b"data:"))
        try:
            event = _event_decoder.decode(data)
        except (ValueError, RecursionError):
            return False
        if usage := (event.response or event.message or event).usage:
            self._usage = self._usage.updated(usage)
        return event.usage is not None and bool(_NO_CHOICES.fullmatch(event.choices))
