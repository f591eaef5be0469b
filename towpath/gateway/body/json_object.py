"""JSON bodies. Only the top level is decoded, which is what keeps a long prompt cheap."""

import mmap
import re
import tempfile

import msgspec
from msgspec import Raw

from towpath.gateway.body.affinity import affinity_key
from towpath.gateway.body.base import (
    MAX_FIELDS,
    MAX_MODEL_BYTES,
    Body,
    Span,
    invalid_model,
    only_model,
    too_many_fields,
)
from towpath.gateway.errors import bad_request
from towpath.gateway.spool import PIECE_BYTES, Buffer, Edit

MAX_NAME_LENGTH = 1024
MAX_STREAM_OPTIONS_BYTES = 4096

Members = list[tuple[str, Raw]]

_TRUE = Raw(b"true")
_BEFORE_VALUE = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*"\s*:\s*')
_text_decoder = msgspec.json.Decoder(str)
_options_decoder = msgspec.json.Decoder(dict[str, Raw] | None)


class _Name:
    """A member's name. No two are equal, so a decoded object keeps members that share a name."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class _MemberDecoder:
    """Splits an object into its members, and gives up as soon as there are too many."""

    def __init__(self) -> None:
        self._decoder = msgspec.json.Decoder(dict[_Name, Raw], dec_hook=self._name)
        self._count = 0

    def decode(self, data: memoryview) -> Members:
        self._count = 0
        return [(name.text, value) for name, value in self._decoder.decode(data).items()]

    def _name(self, _: type, text: str) -> _Name:
        self._count += 1
        if self._count > MAX_FIELDS:
            raise too_many_fields()
        if len(text) > MAX_NAME_LENGTH:
            raise bad_request(f"A field's name is over {MAX_NAME_LENGTH} characters; shorten it.")
        return _Name(text)


_member_decoder = _MemberDecoder()


def _members(data: memoryview) -> Members:
    try:
        try:
            return _member_decoder.decode(data)
        except msgspec.DecodeError:
            return _member_decoder.decode(_without_surrogates(data))
    except msgspec.DecodeError as error:
        raise bad_request(f"The body is not valid JSON ({error}); correct it.") from None
    except RecursionError:
        raise bad_request("The body's JSON is nested too deeply; flatten it.") from None


def _without_surrogates(data: memoryview) -> memoryview:
    """A copy with harmless escapes in place of surrogates, in which every byte keeps its place.

    JSON allows half a surrogate pair, as in a prompt that JavaScript has cut short. msgspec refuses
    it, and the libraries that accept it decode the whole body into memory. The copy is a nameless
    file in the gateway's directory, so that a large body takes no memory here either.
    """
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(data)
        file.flush()
        copy = mmap.mmap(file.fileno(), 0)
    for start in range(0, len(copy), PIECE_BYTES):
        piece = slice(start, start + PIECE_BYTES + 2)  # An escape may span two pieces.
        copy[piece] = copy[piece].replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0")
    return memoryview(copy)


def _spans(data: Buffer, begin: int, members: Members) -> dict[str, Span]:
    """Where each member's value starts and ends. The body is known to be valid."""
    spans, end = {}, begin
    for name, value in members:
        before = _BEFORE_VALUE.match(data, end)
        assert before is not None
        end = before.end() + len(value)
        spans[name] = before.end(), end
    return spans


def _model_span(data: Buffer, members: Members, spans: dict[str, Span]) -> Span:
    # The calls that open a Realtime session have the model at `session.model`.
    if "session" in spans and "model" not in map(str.lower, spans):
        start, end = spans["session"]
        members = _members(memoryview(data)[start:end]) if data[start] == ord("{") else []
        spans = _spans(data, start, members)
    # Servers written in Go match names without case, so to them `Model` is a second model.
    name = only_model([name for name, _ in members if name.lower() == "model"])
    if name != "model":
        raise bad_request(f"The body has `{name}`; spell it `model`.")
    return spans[name]


class JsonBody(Body):
    def __init__(self, data: Buffer, begin: int, end: int | None = None) -> None:
        """The JSON object is `data[begin:end]`."""
        self._data, self._begin = data, begin
        members = _members(memoryview(data)[begin:end])
        self._values, self._spans = dict(members), _spans(data, begin, members)
        start, end = self._model_span = _model_span(data, members, self._spans)
        if end - start > MAX_MODEL_BYTES:
            raise invalid_model()
        try:
            self.model = _text_decoder.decode(data[start:end])
        except ValueError:
            raise invalid_model() from None

    def rename(self, model: str) -> Edit:
        return Edit(*self._model_span, msgspec.json.encode(model))

    def ask_for_usage(self) -> Edit | None:
        if self._values.get("stream") != _TRUE:
            return None
        if "stream_options" not in self._spans:
            inside = self._data.find(b"{", self._begin) + 1
            return Edit(inside, inside, b'"stream_options":{"include_usage":true},')
        start, end = self._spans["stream_options"]
        if end - start > MAX_STREAM_OPTIONS_BYTES:
            raise bad_request("`stream_options` is too long; leave out what the server ignores.")
        try:
            options = _options_decoder.decode(self._data[start:end]) or {}
        except (ValueError, RecursionError):
            raise bad_request("`stream_options` is not an object; correct it.") from None
        if options.get("include_usage") == _TRUE:
            return None
        wanted = msgspec.json.encode(options | {"include_usage": _TRUE})
        return Edit(start, end, wanted)

    def affinity(self, path: bytes) -> bytes | None:
        return affinity_key(self._values, path)
