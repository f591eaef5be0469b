"""Forms: multipart ones, as uploads of audio and images are, and URL-encoded ones."""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote_to_bytes

from towpath.gateway.body.base import (
    MAX_FIELDS,
    MAX_MODEL_BYTES,
    Body,
    Span,
    invalid_model,
    only_model,
    too_many_fields,
)
from towpath.gateway.body.json_object import JsonBody
from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.spool import Buffer, Edit

MAX_PART_HEADER_BYTES = 8192

_PARAMETER = re.compile(rb';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s;"]*))')
_DISPOSITION = re.compile(rb"\r\ncontent-disposition\s*:((?:[^\r]|\r\n[ \t])*)", re.IGNORECASE)
_AFTER_DELIMITER = re.compile(rb"--|[ \t]{0,80}\r\n")


def parse_multipart(data: Buffer, content_type: bytes) -> Body:
    boundaries = _parameters(content_type, b"boundary")
    if len(boundaries) != 1 or not boundaries[0]:
        raise _broken("its Content-Type does not name one boundary")
    parts = list(_parts(data, b"--" + boundaries[0]))
    models = [span for names, span in parts if b"model" in names]
    sessions = [span for names, span in parts if b"session" in names and data[span[0]] == ord("{")]
    if sessions and not models:  # A Realtime call has the model in a part that is JSON.
        return JsonBody(data, *only_model(sessions))
    return MultipartBody(data, *only_model(models))


class MultipartBody(Body):
    def __init__(self, data: Buffer, start: int, end: int) -> None:
        """The content of the part named `model` is `data[start:end]`."""
        self._start, self._end = start, end
        self.model = _text(_bounded(data, start, end))

    def rename(self, model: str) -> Edit:
        return Edit(self._start, self._end, model.encode())


class UrlEncodedBody(Body):
    """A form of `name=value` pairs. A query string has the same syntax."""

    def __init__(self, data: Buffer) -> None:
        self._start, self._end = only_model(list(_model_values(data)))
        sent = _bounded(data, self._start, self._end)
        self.model = _text(unquote_to_bytes(sent.replace(b"+", b" ")))

    def rename(self, model: str) -> Edit:
        return Edit(self._start, self._end, quote(model, safe="").encode())


def _parts(data: Buffer, delimiter: bytes) -> Iterator[tuple[list[bytes], Span]]:
    """The names that each part's headers give it, and the place of its content."""
    position = data.find(delimiter, 0)
    if position < 0:
        raise _broken("its boundary never appears")
    position += len(delimiter)
    for _ in range(MAX_FIELDS + 1):
        after = _AFTER_DELIMITER.match(data, position)
        if after is None:
            raise _broken("a boundary is not alone on its line")
        if after[0] == b"--":
            return
        headers = after.end() - 2  # The line's end is kept, since a part may have no header.
        blank = data.find(b"\r\n\r\n", headers, headers + MAX_PART_HEADER_BYTES)
        end = data.find(b"\r\n" + delimiter, headers)
        if blank < 0 or end < blank + 2:
            raise _broken("a part is cut short, or its headers are too long")
        dispositions = _DISPOSITION.findall(data[headers:blank])
        names = [name for value in dispositions for name in _parameters(value, b"name")]
        yield names, (min(blank + 4, end), end)
        position = end + 2 + len(delimiter)
    raise too_many_fields()


def _model_values(data: Buffer) -> Iterator[Span]:
    """Where the value of each field named `model` starts and ends."""
    start = 0
    for _ in range(MAX_FIELDS):
        end = data.find(b"&", start)
        end = len(data) if end < 0 else end
        # The name is 15 bytes long if each of its letters is escaped.
        equals = data.find(b"=", start, min(end, start + 16))
        if equals >= 0 and unquote_to_bytes(data[start:equals]) == b"model":
            yield equals + 1, end
        if end == len(data):
            return
        start = end + 1
    raise too_many_fields()


def _parameters(header: bytes, name: bytes) -> list[bytes]:
    found = _PARAMETER.findall(header)
    return [quoted or bare for key, quoted, bare in found if key.lower() == name]


def _bounded(data: Buffer, start: int, end: int) -> bytes:
    if end - start > MAX_MODEL_BYTES:
        raise invalid_model()
    return data[start:end]


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise invalid_model() from None


def _broken(cause: str) -> ApiError:
    return bad_request(f"The multipart form is broken: {cause}. Let an HTTP library encode it.")
