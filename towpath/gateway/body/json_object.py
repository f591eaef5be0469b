"""JSON bodies. Only the top level is decoded, which is what keeps a long prompt cheap."""

import re
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Raw
from pydantic import PositiveInt, TypeAdapter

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
from towpath.gateway.counting.estimates import USUAL_OUTPUT, RequestSize, tokens_in_text
from towpath.gateway.errors import bad_request
from towpath.gateway.lenient_json import decode_leniently
from towpath.gateway.spool import Buffer, Edit

MAX_NAME_LENGTH = 1024
MAX_STREAM_OPTIONS_BYTES = 4096
MAX_SCALAR_BYTES = 12
MAX_MODEL_DEPTH = 4
MAX_PROMPTS_BYTES = 2**20
"""A longer `prompt` is measured as one, even if it is a list."""

T = TypeVar("T")
Members = list[tuple[str, Raw]]

# The calls that open a Realtime or an agent's session have the model further in. The deepest is
# `session.audio.input.transcription.model`.
_MAY_HAVE_MODEL = (
    "session",
    "agent",
    "input_audio_transcription",
    "audio",
    "input",
    "transcription",
)
_MAX_OUTPUT = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_TRUE = Raw(b"true")
_FLAG, _COUNT = TypeAdapter(bool), TypeAdapter[int](PositiveInt)
_BEFORE_VALUE = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*"\s*:\s*')
_text_decoder = msgspec.json.Decoder(str)
_list_decoder = msgspec.json.Decoder(list[Raw])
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
        return decode_leniently(_member_decoder.decode, data)
    except msgspec.DecodeError as error:
        raise bad_request(f"The body is not valid JSON ({error}); correct it.") from None
    except RecursionError:
        raise bad_request("The body's JSON is nested too deeply; flatten it.") from None


def _spans(data: Buffer, begin: int, members: Members) -> dict[str, Span]:
    """Where each member's value starts and ends. The body is known to be valid."""
    spans, end = {}, begin
    for name, value in members:
        before = _BEFORE_VALUE.match(data, end)
        assert before is not None
        end = before.end() + len(value)
        spans[name] = before.end(), end
    return spans


def _model_span(data: Buffer, members: Members, spans: dict[str, Span], depth: int = 0) -> Span:
    # Servers written in Go match names without case, so to them `Model` is a second model.
    names = [name for name, _ in members if name.lower() == "model"]
    for holder in _MAY_HAVE_MODEL if not names and depth < MAX_MODEL_DEPTH else ():
        if holder in spans and data[spans[holder][0]] == ord("{"):
            start, end = spans[holder]
            inner = _members(memoryview(data)[start:end])
            return _model_span(data, inner, _spans(data, start, inner), depth + 1)
    name = only_model(names)
    if name != "model":
        raise bad_request(f"The body has `{name}`; spell it `model`.")
    return spans[name]


def _lax(reader: TypeAdapter[T], value: Raw | None) -> T | None:
    """A short value as servers that are built on pydantic read it, where 1 and "true" are true."""
    if value is None or len(value) > MAX_SCALAR_BYTES:
        return None
    try:
        return reader.validate_json(bytes(value))
    except ValueError:
        return None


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
        if not _lax(_FLAG, self._values.get("stream")):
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
        if _lax(_FLAG, options.get("include_usage")):
            return None
        wanted = msgspec.json.encode(options | {"include_usage": _TRUE})
        return Edit(start, end, wanted)

    def previous_response(self) -> tuple[str, Span] | None:
        value = self._values.get("previous_response_id")
        if value is None or bytes(value) in (b"null", b'""'):
            return None
        try:
            return _text_decoder.decode(value), self._spans["previous_response_id"]
        except ValueError:
            raise bad_request("`previous_response_id` is not a string; correct it.") from None

    def runs_in_background(self) -> bool:
        return bool(_lax(_FLAG, self._values.get("background")))

    def size(self) -> RequestSize:
        values = self._values
        most = (_lax(_COUNT, values.get(name)) for name in _MAX_OUTPUT)
        choices = _lax(_COUNT, values.get("n")) or 1
        return RequestSize(self._prompts(), choices, next(filter(None, most), USUAL_OUTPUT))

    def _prompts(self) -> tuple[int, ...]:
        texts = {name: memoryview(value) for name, value in self._values.items() if name != "model"}
        if len(prompt := texts.get("prompt", b"")) <= MAX_PROMPTS_BYTES:
            with suppress(ValueError, RecursionError):
                items = [memoryview(item) for item in _list_decoder.decode(prompt)]
                if items and items[0][0] in b'"[':  # A list of numbers is one prompt.
                    return tuple(max(tokens_in_text(item), 1) for item in items)
        return (sum(tokens_in_text(text) for text in texts.values() if text[0] in b'"['),)

    def affinity(self, path: bytes) -> bytes | None:
        return affinity_key(self._values, path)
