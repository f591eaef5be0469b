"""Meters watch a reply's body pass, and say how many tokens it took."""

import re
from collections.abc import Callable

from towpath.gateway.counting.estimates import (
    OutputTally,
    RequestSize,
    tokens_in_data,
    tokens_in_text,
)
from towpath.gateway.counting.reported import Counts, Document, Tokens, parse, tokens_of
from towpath.gateway.spool import Buffer, Spool, SpoolSpace

MAX_KEPT_BYTES = 128 * 2**20
"""The usage of a longer reply or event is estimated."""
MAX_HIDDEN_BYTES = 2**16
"""A longer event is not one that has only usage, so it is not kept from the client."""

USAGE = re.compile(rb'"usage"\s*:\s*\{')
_BLANK_LINE = re.compile(rb"\n\n|[\r\n]\r\n?")
DATA_LINE = re.compile(rb"(?:\A|[\r\n])data:([^\r\n]*)")
_JSON = re.compile(rb"\s*[{\[]")

Sizer = Callable[[], RequestSize]
"""Measures the request. That takes time, and most replies do not need it."""


class Copy:
    """Keeps a reply or an event for reading once it has ended, within the worker's bounds."""

    def __init__(self, space: SpoolSpace) -> None:
        self.size = 0
        self._spool = Spool(space)

    def add(self, data: bytes) -> None:
        complete, self.size = self._spool.size == self.size, self.size + len(data)
        if complete and self.size <= MAX_KEPT_BYTES:
            try:
                self._spool.write(data)
            except OSError:
                self._spool.close()

    def take(self) -> Buffer:
        """As much of its start as there was room for. The copy is then empty."""
        try:
            return self._spool.contents()
        except (OSError, ValueError):
            return b""
        finally:
            self.size = 0
            self._spool.close()


class Meter:
    """This base class counts nothing, as for an error."""

    def feed(self, data: bytes) -> bytes:
        """Returns what to send to the client now."""
        return data

    def rest(self) -> bytes:
        """Returns what is still to be sent once the reply is whole."""
        return b""

    def close(self) -> Tokens | None:
        """Returns the usage, whether the reply was whole or not."""
        return None


class DataMeter(Meter):
    """For a reply that cannot be read, such as a sound or an image."""

    def __init__(self, size: Sizer) -> None:
        self._request_size, self._bytes = size, 0

    def feed(self, data: bytes) -> bytes:
        self._bytes += len(data)
        return data

    def close(self) -> Tokens:
        return Tokens(self._request_size().input, tokens_in_data(self._bytes), estimated=True)


class JsonMeter(Meter):
    """Keeps a copy of a plain reply, since its usage may lie anywhere."""

    def __init__(self, size: Sizer, space: SpoolSpace) -> None:
        self._request_size, self._copy = size, Copy(space)

    def feed(self, data: bytes) -> bytes:
        self._copy.add(data)
        return data

    def close(self) -> Tokens:
        data = self._copy.take()
        reply = parse(data)
        if tokens := tokens_of(reply.counts()):
            return self._with_other_choices(tokens, reply) if reply.timings else tokens
        output = OutputTally()
        output.add(data)
        made = output.tokens if _JSON.match(data) else tokens_in_text(data)
        return Tokens(self._request_size().input, made, estimated=True)

    def _with_other_choices(self, first: Tokens, reply: Document) -> Tokens:
        """A plain reply of llama-server has the usage of its first choice alone."""
        choices = reply.parsed_choices()
        if len(choices) < 2 or not isinstance(reply.timings, dict):
            return first
        if reply.timings.get("predicted_n") != first.output:
            return first
        size, output = self._request_size(), first.output
        for choice in choices[1:]:
            if choice.finish_reason == choices[0].finish_reason == "length":
                output += first.output
            else:
                output += max(tokens_in_text(memoryview(choice.text or choice.message)), 1)
        return Tokens(first.input + sum(size.prompts[1:]), output, first.cached, estimated=True)


class StreamUsage:
    """Works out a stream's usage from its events.

    Most servers report totals so far, and may leave out a count that they have already sent.
    llama-server instead reports each answer's own usage, as that answer ends.
    """

    def __init__(self, size: Sizer) -> None:
        self._request_size = size
        self._output = OutputTally()
        self._latest: Counts = {}
        self._at_ends: list[Tokens] = []
        """The usage in each event that ends an answer or has no choices."""
        self._output_since_usage = False

    def take(self, event: Buffer) -> tuple[bool, bool]:
        """Returns whether the event has output, and whether it has nothing but usage."""
        has_output = self._output.add(event)
        self._output_since_usage |= has_output
        if not USAGE.search(event):
            return has_output, False
        lines = [memoryview(event)[slice(*line.span(1))] for line in DATA_LINE.finditer(event)]
        document = parse(lines[0] if len(lines) == 1 else b"\n".join(lines))
        counts, choices = document.counts(), document.parsed_choices()
        tokens = tokens_of(counts)
        # In place of an input that they have already reported, some servers send zeros.
        self._latest |= (
            counts if tokens and tokens.input else {k: n for k, n in counts.items() if n}
        )
        if tokens:
            self._output_since_usage = False
            if not choices or choices[0].finish_reason:
                self._at_ends.append(tokens)
        return has_output, document.has_only_usage

    def tokens(self, *, whole: bool) -> Tokens:
        reported, ends = tokens_of(self._latest), self._at_ends
        if reported and whole and len(ends) < 2 and not self._output_since_usage:
            return reported
        size = self._request_size()
        if len(ends) == size.answers > 1:
            sent, made, cached = (sum(each[column] for each in ends) for column in range(3))
            return Tokens(sent // size.choices, made, cached // size.choices)
        if reported and (whole or size.answers == 1) and not self._output_since_usage:
            return reported
        sent, made, cached, _ = reported or Tokens(0, 0)
        return Tokens(sent or size.input, max(made, self._output.tokens), cached, estimated=True)


class StreamMeter(Meter):
    """Reads server-sent events.

    With `hide_usage` it drops the events that only the gateway asked for. To do so it keeps back an
    event that has not ended, which no client could have used yet.
    """

    def __init__(
        self, size: Sizer, space: SpoolSpace, hide_usage: bool, on_first_token: Callable[[], None]
    ) -> None:
        self._hide_usage = hide_usage
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._usage = StreamUsage(size)
        self._unended = Copy(space)
        self._kept_back = b""
        self._last_byte = b""
        self._last_was_hidden = self._whole = False

    def feed(self, data: bytes) -> bytes:
        passed, start = [], 0
        if self._last_byte == b"\r" and not self._unended.size and data.startswith(b"\n"):
            # The last event was taken to end at its CR, since the LF might never come.
            passed, start = [b"" if self._last_was_hidden else b"\n"], 1
        before = self._last_byte if self._unended.size else b""
        for blank in _BLANK_LINE.finditer(before + data, start):
            end = blank.end() - len(before)
            passed.append(self._end_event(data[start:end]))
            start = end
        if start < len(data):
            self._unended.add(data[start:])
            self._kept_back += data[start:]
            if not self._hide_usage or self._unended.size > MAX_HIDDEN_BYTES:
                passed.append(self._kept_back)
                self._kept_back = b""
        self._last_byte = data[-1:] or self._last_byte
        return b"".join(passed)

    def rest(self) -> bytes:
        self._whole = True
        return self._end_event(b"")

    def close(self) -> Tokens:
        self._on_first_token = None
        self._end_event(b"")
        return self._usage.tokens(whole=self._whole)

    def _end_event(self, ending: bytes) -> bytes:
        """Read the event that these bytes end. Returns what the client is still to get of it."""
        event: Buffer = ending
        size = self._unended.size + len(ending)
        if self._unended.size:
            self._unended.add(ending)
            event = self._unended.take()
        has_output, only_usage = self._usage.take(event)
        if has_output and self._on_first_token:
            self._on_first_token()
            self._on_first_token = None
        unsent, self._kept_back = self._kept_back + ending, b""
        self._last_was_hidden = only_usage and self._hide_usage and size <= MAX_HIDDEN_BYTES
        return b"" if self._last_was_hidden else unsent
