"""Finds `model` in a request's body, and says how to edit the body."""

import re
from contextlib import suppress

from towpath.gateway.body.base import Body, NoModel
from towpath.gateway.body.forms import UrlEncodedBody, parse_multipart
from towpath.gateway.body.json_object import JsonBody
from towpath.gateway.counting.estimates import RequestSize, tokens_in_data, tokens_in_text
from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.spool import Buffer

# Some Windows tools put a byte order mark before JSON, and servers accept it.
_OBJECT = re.compile(rb"(\xef\xbb\xbf|)\s*\{")


def parse_body(data: Buffer, content_type: bytes) -> Body:
    """Raises `ApiError` unless the body names exactly one model."""
    media_type = content_type.partition(b";")[0].strip().lower()
    # JSON is recognised whatever its Content-Type, because `curl -d` labels it as a form.
    if opening := _OBJECT.match(data):
        return JsonBody(data, opening.end(1))
    if media_type == b"multipart/form-data":
        return parse_multipart(data, content_type)
    if media_type == b"application/x-www-form-urlencoded":
        return UrlEncodedBody(data)
    if not data or media_type == b"application/sdp":
        raise NoModel
    raise bad_request(
        "The body is neither a JSON object nor a form; "
        'send one, uncompressed, that names the model, like {"model": "NAME"}.'
    )


def measure(data: Buffer, content_type: bytes) -> RequestSize:
    with suppress(ApiError):
        if size := parse_body(data, content_type).size():
            return size
    is_upload = content_type.lower().startswith((b"multipart/", b"audio/", b"image/", b"video/"))
    return RequestSize((tokens_in_data(len(data)) if is_upload else tokens_in_text(data),))
