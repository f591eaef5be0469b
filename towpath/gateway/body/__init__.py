"""Finds `model` in a request's body, and says how to edit the body."""

import re

from towpath.gateway.body.base import Body
from towpath.gateway.body.forms import UrlEncodedBody, parse_multipart
from towpath.gateway.body.json_object import JsonBody
from towpath.gateway.errors import bad_request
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
    raise bad_request(
        "The body is neither a JSON object nor a form; "
        'send one, uncompressed, that names the model, like {"model": "NAME"}.'
    )
